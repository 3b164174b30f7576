#!/usr/bin/env bash
# MindSpore, for its launcher msrun, which runs on CPUs too.
set -euo pipefail
source .ci/environment.sh
python_environment mindspore mindspore==2.10.0
