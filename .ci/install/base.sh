#!/usr/bin/env bash
# A C compiler for the test libraries, and the tools for private networks and mounts.
set -euo pipefail
source .ci/debian.sh
debian_packages gcc libc6-dev iproute2 util-linux
