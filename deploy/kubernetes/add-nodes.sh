#!/usr/bin/env bash
# Gives each node its own key as /etc/ftbus/node.key, and labels it to run an agent.
# A key travels in a Secret that only one Job mounts, which is pinned to that node. The Job owns
# the Secret, so both are deleted once the key is in place.
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 IMAGE NODE.key..." >&2; exit 2; }
image=$1
shift

for file; do
  [ -r "$file" ] || { echo "cannot read $file" >&2; exit 2; }
  node=$(kubectl get node -o 'jsonpath={.metadata.name}' -- "$(basename -- "$file" .key)")
  name=ftbus-key-$(od -An -N6 -tx1 /dev/urandom | tr -d ' ')

  uid=$(kubectl create -f - -o 'jsonpath={.metadata.uid}' <<END
apiVersion: batch/v1
kind: Job
metadata: {name: $name, namespace: ftbus}
spec:
  ttlSecondsAfterFinished: 60
  template:
    spec:
      nodeName: "$node"
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      tolerations: [{operator: Exists}]
      containers:
        - name: install
          image: "$image"
          command: [install, -m, "600", /key/node.key, /host/node.key]
          securityContext: {runAsUser: 0}
          volumeMounts: [{name: key, mountPath: /key}, {name: host, mountPath: /host}]
      volumes:
        - {name: key, secret: {secretName: $name}}
        - {name: host, hostPath: {path: /etc/ftbus, type: DirectoryOrCreate}}
END
  )
  kubectl create -f - >/dev/null <<END
apiVersion: v1
kind: Secret
metadata:
  name: $name
  namespace: ftbus
  ownerReferences: [{apiVersion: batch/v1, kind: Job, name: $name, uid: "$uid"}]
data: {node.key: "$(base64 <"$file" | tr -d '\n')"}
END
  kubectl label node "$node" --overwrite ftbus/agent=true
done
