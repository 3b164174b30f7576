#!/usr/bin/env bash
# Debian 12's and 13's nats-server are ones that a broker warns of (ftbus/broker/cluster/safety.py),
# so take Debian 14's from the same mirror.
set -euo pipefail
source .ci/debian.sh
debian_packages nftables openssl # to cut the network, and to make certificates

target=.tools/nats/bin/nats-server
is_sound() { "$target" --version | grep -Eq 'v2\.(1[1-9]|[2-9][0-9])\.'; }
[ -x "$target" ] && is_sound && exit

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
suite_apt forky "$work" download nats-server
dpkg -x "$work"/nats-server_*.deb "$work/unpacked"
install -D "$(find "$work/unpacked" -type f -name nats-server -path '*bin/*')" "$target"
is_sound
