#!/usr/bin/env bash
# Installs the servers that the benchmarks compare ftbus with. Needs root on Debian, and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
apt-get update -qq
bash .ci/install/nats.sh
bash .ci/install/mqtt.sh
[ -x .tools/redis/bin/redis-server ] || micromamba create -q -y -p .tools/redis -c conda-forge redis-server
