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
chmod 755 "$work"
mkdir -p "$work/lists/partial" "$work/cache"
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Created-By: Packages' | grep -v security | sed -n 1p)
echo "deb $mirror forky main" >"$work/sources.list"
apt=(apt-get -qq -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=-
  -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work/cache" -o APT::Sandbox::User=root)
"${apt[@]}" update
(cd "$work" && "${apt[@]}" download nats-server && dpkg -x nats-server_*.deb unpacked)
install -D "$(find "$work/unpacked" -type f -name nats-server -path '*bin/*')" "$target"
is_sound
