apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ftbus-agent
  namespace: ftbus
spec:
  minReadySeconds: 10
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%} # no surge: a node has one agent
  selector:
    matchLabels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: agent}
    spec:
      enableServiceLinks: false # their names would begin with FTBUS_, like settings
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      nodeSelector: {ftbus/agent: "true"} # set by add-nodes.sh
      tolerations:
        - {key: ftbus/held, operator: Exists, effect: NoSchedule} # or no fault could clear
      terminationGracePeriodSeconds: 400 # it sees a reset through before it stops
      hostPID: true # the driver lists holders, and the agent follows ranks, by the host's pids
      hostNetwork: true # a rank table names a server by its address
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: agent
          image: ftbus
          args:
            - agent
            - --node=$(NODE)
            - --url=tcp://ftbus-broker.ftbus.svc:7420
            - --credentials=/etc/ftbus/node.key
            - --data=/var/lib/ftbus-agent
            # The node's own /etc/ftbus/health.toml. Its place also tells that the root is /host.
            # Until it exists, the faults of the node's other parts are only recorded.
            - --health=/host/etc/ftbus/health.toml
            - --metrics=$(ADDRESS):7430
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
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
            # Idle, it takes 69 MiB and under 1% of a core, whatever the size of the fleet.
            requests: {cpu: 50m, memory: 192Mi}
            limits: {memory: 1Gi}
          securityContext:
            # With less, the driver lets the agent claim the chips, and no job's pod can open them.
            privileged: true
            runAsUser: 0
          volumeMounts:
            - {name: key, mountPath: /etc/ftbus/node.key, readOnly: true}
            - {name: data, mountPath: /var/lib/ftbus-agent}
            - {name: socket, mountPath: /run/ftbus}
            - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
            - {name: devices, mountPath: /dev} # a container's own copy would miss a late chip
            # Writable, since a mount is probed by writing. Later mounts of the host appear too.
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
      volumes:
        # Not a Secret: a DaemonSet has one for all its pods, so each node would have every key.
        - {name: key, hostPath: {path: /etc/ftbus/node.key, type: File}}
        - {name: data, hostPath: {path: /var/lib/ftbus-agent, type: DirectoryOrCreate}}
        - {name: socket, hostPath: {path: /run/ftbus, type: DirectoryOrCreate}}
        - {name: driver, hostPath: {path: /usr/local/Ascend/driver, type: Directory}}
        - {name: devices, hostPath: {path: /dev, type: Directory}}
        - {name: host, hostPath: {path: /, type: Directory}}
