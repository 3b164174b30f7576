#!/bin/sh
# Makes the keys that are missing. The arguments are the nodes' names.
set -eu
ftbus keys create --out /var/lib/ftbus-keys --role agent "$@"
ftbus keys create --out /var/lib/ftbus-keys --role controller scheduler reset-controller
ftbus keys create --out /var/lib/ftbus-keys --role reader mqtt-bridge notify web
token=/var/lib/ftbus-keys/web.token
[ -s $token ] || (umask 077 && od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >$token)
