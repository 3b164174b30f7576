#!/bin/sh
# Makes the passwords for ../nats/nats.conf and for the brokers, once.
set -eu
cd /var/lib/ftbus-nats
[ -e nats.env ] && exit
secret() { python -c 'import secrets; print(secrets.token_hex(16))'; }
password=$(secret)
route=$(secret)

echo "{\"user\": \"ftbus\", \"password\": \"$password\"}" >nats.json
cat >nats.env.partial <<END
export NATS_PASSWORD='"$password"' NATS_ROUTE_PASSWORD='"$route"'
export NATS_ROUTES='["nats://route:$route@nats1:6222", "nats://route:$route@nats2:6222", "nats://route:$route@nats3:6222"]'
END
mv nats.env.partial nats.env
