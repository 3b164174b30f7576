#!/usr/bin/env bash
# sushy-tools, whose emulator is a Redfish service with a system that can be switched on and off.
set -euo pipefail
source .ci/environment.sh
python_environment sushy sushy-tools==2.2.0
