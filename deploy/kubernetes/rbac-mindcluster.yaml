# Only for `ftbus scheduler --mindcluster VERSION`, on top of rbac.yaml.
# RBAC cannot match a name's prefix, so these rights cover every ConfigMap where they are bound.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ftbus-device-info
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ftbus-device-info
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ftbus-device-info}
subjects:
  - {kind: ServiceAccount, name: ftbus-scheduler, namespace: ftbus}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ftbus-reset-config
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, update]
---
# Repeat this binding for each namespace that runs MindCluster jobs.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ftbus-reset-config
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ftbus-reset-config}
subjects:
  - {kind: ServiceAccount, name: ftbus-scheduler, namespace: ftbus}
