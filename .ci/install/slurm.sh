#!/usr/bin/env bash
# Slurm's daemons and clients. The tests start their own daemons, in a private network.
set -euo pipefail
source .ci/debian.sh
debian_packages slurmctld slurmd slurm-client iproute2 util-linux
