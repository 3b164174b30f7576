# The web view. Its pods start once the Secret ftbus-web exists: see docs/kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ftbus-web
  namespace: ftbus
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: web}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: web}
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
            matchLabels: {app.kubernetes.io/component: web}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        runAsGroup: 7420
        fsGroup: 7420
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: web
          image: ftbus
          args:
            - web
            - --url=tcp://ftbus-broker.ftbus.svc:7420
            - --credentials=/etc/ftbus/web.key
            - --token-file=/etc/ftbus/token
            - --listen=0.0.0.0:7440
            - --behind-tls-proxy # your Ingress, whose name you add as --allow-host=NAME
            - --metrics=0.0.0.0:7430
          ports:
            - {name: metrics, containerPort: 7430}
            - {name: http, containerPort: 7440}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe: # not /readyz: with the bus away, browsers must be told so
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            # Enough for 8,192 nodes with a rank on each chip. It holds the fleet as a controller
            # does, so for 65,536 nodes and their ranks, request 1536Mi; the limit allows that.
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
          secret: {secretName: ftbus-web, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: ftbus-web
  namespace: ftbus
spec:
  selector: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: web}
  ports:
    - {name: http, port: 7440, targetPort: http}
