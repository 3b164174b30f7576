#!/usr/bin/env bash
# Alertmanager. Installing its package would start a server, so only unpack it.
set -euo pipefail
if [ -x .tools/alertmanager/bin/prometheus-alertmanager ]; then exit; fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
(cd "$work" && apt-get -qq -o APT::Sandbox::User=root download prometheus-alertmanager && dpkg -x ./*.deb .)
# Debian's build looks for its templates in this folder, and does not start without them.
install -D -m 644 -t /usr/share/prometheus/alertmanager "$work"/usr/share/prometheus/alertmanager/*.tmpl
install -D -t .tools/alertmanager/bin "$work/usr/bin/prometheus-alertmanager"
