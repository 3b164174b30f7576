apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ftbus-broker
  namespace: ftbus
spec:
  replicas: 2 # one for each 8,192 nodes, and one more; see docs/performance.md
  minReadySeconds: 10
  podManagementPolicy: Parallel # a broker that cannot start must not hold back the other
  template:
    spec:
      containers:
        - name: broker
          env:
            - name: FTBUS_SERVE_JETSTREAM
              valueFrom: {secretKeyRef: {name: ftbus-nats, key: servers}}
            - {name: FTBUS_SERVE_JETSTREAM_CREDENTIALS, value: /etc/ftbus/nats.json}
          resources:
            # Enough for the conditions of 65,536 nodes and their ranks, which each broker holds,
            # and for 8,192 agents of its own.
            requests: {cpu: "2", memory: 2560Mi}
            limits: {memory: 6Gi}
          volumeMounts:
            - {name: nats, mountPath: /etc/ftbus, readOnly: true}
      volumes:
        - {name: nats, secret: {secretName: ftbus-nats}}
