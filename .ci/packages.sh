#!/usr/bin/env bash
# A wheel, and an install straight from git, must each run the demo away from the checkout.
# So must the Pythons that hosts with an old system get from conda, whose builds lack some calls.
set -euo pipefail
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$checkout/.venv/bin/pip" wheel --quiet --no-deps --wheel-dir wheels "$checkout"
python3 -m zipfile --list wheels/ftbus-*.whl | grep -c 'web/static/app.js\|web/templates/base.html' | grep -x 2
for package in wheels/ftbus-*.whl "git+file://$checkout"; do
  echo "== $package"
  python3 -m venv --clear environment
  environment/bin/pip install --quiet "$package"
  environment/bin/ftbus demo
  environment/bin/ftbus libftb install --prefix "$work/libftb"
done

for python in python=3.11 python; do # the oldest that we support, and the newest that there is
  prefix=$work/conda-${python#*=}
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "$python" pip
  echo "== conda-forge's $("$prefix/bin/python" --version)"
  "$prefix/bin/python" -m pip install --quiet wheels/ftbus-*.whl \
    hypothesis pytest pytest-asyncio pytest-timeout pytest-xdist
  "$prefix/bin/ftbus" demo
  # The launchers' own environments are tied to the project's Python, and `make test` runs them.
  (cd "$checkout" && "$prefix/bin/python" -m pytest --quiet -n 4 -p no:cacheprovider \
    -m 'not (mindspore or mpi or torch)' \
    tests/test_linux.py tests/workload/test_{run,signals,guard}.py)
done
