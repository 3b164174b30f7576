#!/usr/bin/env bash
# Mosquitto and its clients, and openssl for the tests' certificates.
set -euo pipefail
source .ci/debian.sh
debian_packages mosquitto-clients openssl
if [ -x /usr/sbin/mosquitto ] || [ -x .tools/mqtt/bin/mosquitto ]; then exit; fi

# Installing the server's package would start a daemon, and enable it at boot. So install only
# the libraries that it needs, and unpack its programs.
mapfile -t libraries < <(apt-cache depends mosquitto | awk '$1 == "Depends:" && $2 ~ /^lib/ {print $2}' | sort -u)
debian_packages "${libraries[@]}"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
(cd "$work" && apt-get -qq -o APT::Sandbox::User=root download mosquitto && dpkg -x mosquitto_*.deb .)
install -D -t .tools/mqtt/bin "$work/usr/bin/mosquitto_passwd" "$work/usr/sbin/mosquitto"
