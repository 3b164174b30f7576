apiVersion: v1
kind: Service
metadata:
  name: ftbus-broker
  namespace: ftbus
spec:
  selector: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: broker}
  ports:
    - {name: bus, port: 7420, targetPort: bus}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ftbus-broker
  namespace: ftbus
spec:
  replicas: 1 # a second would be another bus; for more, use ../kubernetes-cluster
  serviceName: ftbus-broker
  selector:
    matchLabels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: broker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: broker}
    spec:
      enableServiceLinks: false # their names would begin with FTBUS_, like settings
      automountServiceAccountToken: false
      priorityClassName: system-cluster-critical
      tolerations:
        - {key: ftbus/held, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: broker}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        runAsGroup: 7420
        fsGroup: 7420
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: broker
          image: ftbus
          args:
            - serve
            - --listen=tcp://0.0.0.0:7420
            - --data=/var/lib/ftbus
            - --metrics=0.0.0.0:7430
          env:
            - {name: FTBUS_URL, value: "ipc:///var/lib/ftbus/broker.sock"} # for kubectl exec
          ports:
            - {name: bus, containerPort: 7420}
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
            # Enough for 8,192 nodes with a rank on each chip; see docs/performance.md.
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/ftbus}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 25Gi} # the default --retain-size, and a backup or a snapshot
