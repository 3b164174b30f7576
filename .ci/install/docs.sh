#!/usr/bin/env bash
# What the manual's examples call, and what their private host is made with.
set -euo pipefail
source .ci/debian.sh
debian_packages bsdutils curl jq mount
