# The whole loop on one machine, with simulated chips. See docs/deployment.md.
#   docker compose up --wait
#   docker compose --profile cluster up --wait    adds a second bus: two brokers on three NATS servers
# For real chips, an agent needs `privileged: true`, `user: root` and `pid: host`. See docs/reference/dcmi.md.
# To watch the rest of a real node, it also needs the volume `/:/host:rslave`. See docs/health.md.
name: ftbus

x-ftbus: &ftbus
  build: .
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-daemon: &daemon
  <<: *ftbus
  restart: unless-stopped
  mem_limit: 1g
  healthcheck:
    test: [CMD, python, -Sc, "import urllib.request as r; r.urlopen('http://127.0.0.1:7430/readyz')"]
    interval: 5s
    start_period: 60s

x-broker: &broker
  <<: *daemon
  environment:
    FTBUS_METRICS: 0.0.0.0:7430
    FTBUS_URL: ipc:///var/lib/ftbus/broker.sock # for docker compose exec

x-keys: &keys
  <<: *ftbus
  entrypoint: [sh, /run/setup/make-keys.sh]
  environment: {FTBUS_URL: "ipc:///var/lib/ftbus/broker.sock"}

x-client: &client
  <<: *daemon
  environment: {FTBUS_METRICS: "0.0.0.0:7430", FTBUS_URL: "tcp://broker:7420"}
  volumes: ["keys:/var/lib/ftbus-keys:ro"]
  depends_on:
    keys: {condition: service_completed_successfully}

x-cluster-client: &cluster-client
  <<: *daemon
  profiles: [cluster]
  environment: {FTBUS_METRICS: "0.0.0.0:7430", FTBUS_URL: "tcp://broker1:7420,tcp://broker2:7420"}
  volumes: ["cluster-keys:/var/lib/ftbus-keys:ro"]
  depends_on:
    cluster-keys: {condition: service_completed_successfully}

x-cluster-broker: &cluster-broker
  <<: *broker
  profiles: [cluster]
  command: >-
    serve --listen tcp://0.0.0.0:7420 --data /var/lib/ftbus
    --jetstream nats://nats1:4222,nats://nats2:4222,nats://nats3:4222
    --jetstream-credentials /var/lib/ftbus-nats/nats.json
  depends_on:
    nats1: {condition: service_healthy}
    nats2: {condition: service_healthy}
    nats3: {condition: service_healthy}

x-nats: &nats
  image: nats:2.15.1-alpine
  profiles: [cluster]
  restart: unless-stopped
  command: [sh, -c, ". /var/lib/ftbus-nats/nats.env && exec nats-server -c /run/setup/nats.conf"]
  healthcheck:
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
    interval: 5s
    start_period: 60s
  depends_on:
    nats-passwords: {condition: service_completed_successfully}

x-nats-settings: &nats-settings
  NATS_DATA: '"/var/lib/nats"'
  NATS_LISTEN: '"0.0.0.0:4222"'
  NATS_CLUSTER_LISTEN: '"0.0.0.0:6222"'
  NATS_MONITOR: '"127.0.0.1:8222"'

x-mounts:
  - &setup ./deploy/compose:/run/setup:ro
  - &nats-setup ./deploy/nats:/run/setup:ro
  - &passwords nats-passwords:/var/lib/ftbus-nats:ro

services:
  broker:
    <<: *broker
    command: serve --listen tcp://0.0.0.0:7420 --data /var/lib/ftbus
    ports: ["127.0.0.1:7420:7420", "127.0.0.1:7430:7430"]
    volumes: ["broker:/var/lib/ftbus"]

  keys:
    <<: *keys
    command: [n1, n2]
    volumes: [*setup, "broker:/var/lib/ftbus", "keys:/var/lib/ftbus-keys"]
    depends_on:
      broker: {condition: service_healthy}

  n1:
    <<: *client
    command: agent --node n1 --simulate 910B --run-as ftbus --credentials /var/lib/ftbus-keys/n1.key --data /var/lib/ftbus --health /run/setup/health.toml
    volumes: [*setup, "keys:/var/lib/ftbus-keys:ro", "n1:/var/lib/ftbus"]

  n2:
    <<: *client
    command: agent --node n2 --simulate 910B --run-as ftbus --credentials /var/lib/ftbus-keys/n2.key --data /var/lib/ftbus --health /run/setup/health.toml
    volumes: [*setup, "keys:/var/lib/ftbus-keys:ro", "n2:/var/lib/ftbus"]

  scheduler:
    <<: *client
    command: scheduler --credentials /var/lib/ftbus-keys/scheduler.key

  reset-controller:
    <<: *client
    command: reset-controller --act --credentials /var/lib/ftbus-keys/reset-controller.key

  mqtt-bridge:
    <<: *client
    command: mqtt-bridge --mqtt mqtt://mosquitto --credentials /var/lib/ftbus-keys/mqtt-bridge.key

  notify: # put your own destination here: see docs/notify.md
    <<: *client
    command: notify --apprise mqtt://mosquitto/pages --credentials /var/lib/ftbus-keys/notify.key

  web: # its token: docker compose exec web cat /var/lib/ftbus-keys/web.token
    <<: *client
    # No TLS is needed while the port is published on loopback alone.
    command: >-
      web --listen 0.0.0.0:7440 --behind-tls-proxy --token-file /var/lib/ftbus-keys/web.token
      --credentials /var/lib/ftbus-keys/web.key
    ports: ["127.0.0.1:7440:7440"]

  mosquitto:
    image: eclipse-mosquitto:2.0
    restart: unless-stopped
    # The image's own entry point gives only /mosquitto to the server's user.
    entrypoint: [sh, -c, "chown -R mosquitto /var/lib/mosquitto && exec mosquitto -c /run/setup/mosquitto.conf"]
    ports: ["127.0.0.1:1883:1883"]
    volumes: [*setup, "mosquitto:/var/lib/mosquitto"]
    healthcheck:
      test: [CMD, mosquitto_sub, -h, 127.0.0.1, -t, health, -E]
      interval: 5s

  nats-passwords:
    <<: *ftbus
    profiles: [cluster]
    entrypoint: [sh, /run/setup/make-nats-passwords.sh]
    volumes: [*setup, "nats-passwords:/var/lib/ftbus-nats"]

  nats1:
    <<: *nats
    environment: {<<: *nats-settings, NATS_NAME: nats1}
    volumes: [*nats-setup, *passwords, "nats1:/var/lib/nats"]

  nats2:
    <<: *nats
    environment: {<<: *nats-settings, NATS_NAME: nats2}
    volumes: [*nats-setup, *passwords, "nats2:/var/lib/nats"]

  nats3:
    <<: *nats
    environment: {<<: *nats-settings, NATS_NAME: nats3}
    volumes: [*nats-setup, *passwords, "nats3:/var/lib/nats"]

  broker1:
    <<: *cluster-broker
    volumes: [*passwords, "broker1:/var/lib/ftbus"]

  broker2:
    <<: *cluster-broker
    volumes: [*passwords, "broker2:/var/lib/ftbus"]

  cluster-keys:
    <<: *keys
    profiles: [cluster]
    command: [c1, c2]
    volumes: [*setup, "broker1:/var/lib/ftbus", "cluster-keys:/var/lib/ftbus-keys"]
    depends_on:
      broker1: {condition: service_healthy}

  c1:
    <<: *cluster-client
    command: agent --node c1 --simulate 910B --run-as ftbus --credentials /var/lib/ftbus-keys/c1.key --data /var/lib/ftbus --health /run/setup/health.toml
    volumes: [*setup, "cluster-keys:/var/lib/ftbus-keys:ro", "c1:/var/lib/ftbus"]

  c2:
    <<: *cluster-client
    command: agent --node c2 --simulate 910B --run-as ftbus --credentials /var/lib/ftbus-keys/c2.key --data /var/lib/ftbus --health /run/setup/health.toml
    volumes: [*setup, "cluster-keys:/var/lib/ftbus-keys:ro", "c2:/var/lib/ftbus"]

  cluster-scheduler:
    <<: *cluster-client
    command: scheduler --credentials /var/lib/ftbus-keys/scheduler.key

  cluster-reset-controller:
    <<: *cluster-client
    command: reset-controller --act --credentials /var/lib/ftbus-keys/reset-controller.key

  cluster-mqtt-bridge:
    <<: *cluster-client
    command: mqtt-bridge --name cluster --mqtt mqtt://mosquitto --credentials /var/lib/ftbus-keys/mqtt-bridge.key

volumes:
  broker:
  keys:
  n1:
  n2:
  mosquitto:
  nats-passwords:
  nats1:
  nats2:
  nats3:
  broker1:
  broker2:
  cluster-keys:
  c1:
  c2:
