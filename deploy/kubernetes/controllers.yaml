apiVersion: apps/v1
kind: Deployment
metadata:
  name: ftbus-scheduler
  namespace: ftbus
spec:
  replicas: 2 # one leads, and one stands by
  strategy: {type: Recreate} # copies with different --only refuse to run side by side
  selector:
    matchLabels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: scheduler}
    spec:
      enableServiceLinks: false # their names would begin with FTBUS_, like settings
      serviceAccountName: ftbus-scheduler
      priorityClassName: system-cluster-critical
      tolerations:
        - {key: ftbus/held, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: scheduler}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        runAsGroup: 7420
        fsGroup: 7420
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: ftbus
          args: # it only plans, until you add --act
            - scheduler
            - --backend=kubernetes
            - --url=tcp://ftbus-broker.ftbus.svc:7420
            - --credentials=/etc/ftbus/scheduler.key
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
            # Enough for 16,384 nodes with a rank on each chip, or 65,536 with none, and 10,000 faults.
            # For 65,536 nodes and their ranks, request 1536Mi; the limit allows for that.
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /etc/ftbus, readOnly: true}
      volumes:
        - name: key
          secret:
            secretName: ftbus-controllers
            defaultMode: 0440
            items: [{key: scheduler.key, path: scheduler.key}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ftbus-reset-controller
  namespace: ftbus
spec:
  replicas: 2 # one leads, and one stands by
  strategy: {type: Recreate} # copies with different --only refuse to run side by side
  selector:
    matchLabels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: reset-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: reset-controller}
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
            matchLabels: {app.kubernetes.io/component: reset-controller}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        runAsGroup: 7420
        fsGroup: 7420
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: reset-controller
          image: ftbus
          args: # it only plans, until you add --act
            - reset-controller
            - --url=tcp://ftbus-broker.ftbus.svc:7420
            - --credentials=/etc/ftbus/reset-controller.key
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
            # Enough for 16,384 nodes with a rank on each chip, or 65,536 with none, and 10,000 faults.
            # For 65,536 nodes and their ranks, request 1536Mi; the limit allows for that.
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /etc/ftbus, readOnly: true}
      volumes:
        - name: key
          secret:
            secretName: ftbus-controllers
            defaultMode: 0440
            items: [{key: reset-controller.key, path: reset-controller.key}]
