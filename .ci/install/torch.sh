#!/usr/bin/env bash
# PyTorch, and NVIDIA's ft_launcher, which the reaction benchmark is compared with.
set -euo pipefail
source .ci/environment.sh
python_environment torch torch==2.13.0 numpy defusedxml nvidia-ml-py packaging psutil pyyaml
# Its declared dependencies would replace the torch above; 0.5 needs a newer glibc than Debian 12's.
python_environment torch --no-deps nvidia-resiliency-ext==0.4.1
