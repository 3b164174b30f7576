#!/usr/bin/env bash
# The Monitoring Plugins, ipmitool, and OpenIPMI's simulator of a BMC.
set -euo pipefail
source .ci/debian.sh
debian_packages monitoring-plugins-basic
PATH=.tools/ipmi/bin:$PATH
if command -v ipmitool >/dev/null && command -v ipmi_sim >/dev/null; then exit; fi

# Both packages bring a service, and one of those loads kernel modules. So install only the
# libraries that they need, and unpack their programs.
mapfile -t libraries < <(apt-cache depends ipmitool openipmi | awk '$1 == "Depends:" && $2 ~ /^lib/ {print $2}' | sort -u)
debian_packages "${libraries[@]}"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
(cd "$work" && apt-get -qq -o APT::Sandbox::User=root download ipmitool openipmi && for each in *.deb; do dpkg -x "$each" .; done)
install -D -t .tools/ipmi/bin "$work/usr/bin/ipmitool" "$work/usr/bin/ipmi_sim"
