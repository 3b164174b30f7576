# The notifier. Its pods start once the Secret ftbus-notify exists: see docs/kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ftbus-notify
  namespace: ftbus
spec:
  replicas: 2 # one delivers, and one stands by
  selector:
    matchLabels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: notify}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: notify}
    spec:
      enableServiceLinks: false # their names would begin with FTBUS_, like settings
      automountServiceAccountToken: false
      tolerations:
        - {key: ftbus/held, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: notify}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        runAsGroup: 7420
        fsGroup: 7420
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: notify
          image: ftbus
          args:
            - notify
            - --url=tcp://ftbus-broker.ftbus.svc:7420
            - --credentials=/etc/ftbus/notify.key
            - --config=/etc/ftbus/ftbus.toml # its destinations, whose URLs may hold secrets
            - --metrics=0.0.0.0:7430
          ports:
            - {name: metrics, containerPort: 7430}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            # It holds only the open pages, so this does not grow with the number of nodes.
            requests: {cpu: 200m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /etc/ftbus, readOnly: true}
      volumes:
        - name: key
          secret: {secretName: ftbus-notify, defaultMode: 0440}
