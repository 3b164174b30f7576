#!/usr/bin/env bash
# What the tests of libftb build with, beyond the C compiler and its sanitizers.
set -euo pipefail
source .ci/debian.sh
debian_packages binutils g++ pkgconf
