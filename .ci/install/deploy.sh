#!/usr/bin/env bash
# The validators of deploy/ and docker-compose.yml: systemd-analyze, promtool and docker-compose.
set -euo pipefail
source .ci/debian.sh
debian_packages systemd mount wget # the last two play the part of containers

tools=.tools/deploy/bin
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [ ! -x $tools/promtool ]; then
  # Installing the package would start a server, so only unpack it.
  (cd "$work" && apt-get -qq -o APT::Sandbox::User=root download prometheus && dpkg -x prometheus_*.deb .)
  install -D -t $tools "$work/usr/bin/promtool"
fi

if [ ! -x $tools/docker-compose ]; then
  # Debian 12 has only Compose 1, which reads an older format.
  micromamba create --quiet --yes --prefix "$work/compose" --override-channels --channel conda-forge docker-compose
  install -D -t $tools "$work/compose/bin/docker-compose"
fi
