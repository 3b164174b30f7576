apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ftbus-broker
  namespace: ftbus
spec:
  replicas: 2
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
          volumeMounts:
            - {name: nats, mountPath: /etc/ftbus, readOnly: true}
      volumes:
        - {name: nats, secret: {secretName: ftbus-nats}}
