#!/usr/bin/env bash
# Installs the servers and libraries that the benchmarks compare ftbus with. Needs root on Debian, and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
apt-get update -qq
bash .ci/install/nats.sh
bash .ci/install/mqtt.sh
[ -x .tools/redis/bin/redis-server ] || micromamba create -q -y -p .tools/redis -c conda-forge redis-server

bash .ci/install/torch.sh
source .ci/environment.sh
# torchft uses the PyTorch above. Its import fails with OpenTelemetry 1.46.
python_environment torchft --no-deps torchft==0.2.0
python_environment torchft opentelemetry-{sdk,exporter-otlp-proto-http}==1.39.1
site='import site; print(site.getsitepackages()[0])'
.tools/environments/torch/bin/python -c "$site" >"$(.tools/environments/torchft/bin/python -c "$site")/torch.pth"
