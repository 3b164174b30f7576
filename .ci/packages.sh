#!/usr/bin/env bash
# A wheel, and an install straight from git, must each run the demo away from the checkout.
set -euo pipefail
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$checkout/.venv/bin/pip" wheel --quiet --no-deps --wheel-dir wheels "$checkout"
for package in wheels/ftbus-*.whl "git+file://$checkout"; do
  echo "== $package"
  python3 -m venv --clear environment
  environment/bin/pip install --quiet "$package"
  environment/bin/ftbus demo
  environment/bin/ftbus libftb install --prefix "$work/libftb"
done
