#!/usr/bin/env bash
# Debian's Chromium, which Playwright drives in place of a download of its own.
set -euo pipefail
source .ci/debian.sh
debian_packages chromium
