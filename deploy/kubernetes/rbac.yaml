# All that `ftbus scheduler --backend kubernetes` needs. For --mindcluster, add rbac-mindcluster.yaml.
apiVersion: v1
kind: Namespace
metadata:
  name: ftbus
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ftbus-scheduler
  namespace: ftbus
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ftbus-scheduler
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  # Who restarts a job. A cluster need not have these two.
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [list, watch]
  - apiGroups: [batch.volcano.sh]
    resources: [jobs]
    verbs: [list, watch]
  # The rest is used only with --act.
  - apiGroups: [""]
    resources: [nodes] # the taint
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [nodes/status] # the condition
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/eviction, events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ftbus-scheduler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ftbus-scheduler}
subjects:
  - {kind: ServiceAccount, name: ftbus-scheduler, namespace: ftbus}
---
# To see which chips Huawei's device plugin is resetting.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ftbus-scheduler
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ftbus-scheduler
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ftbus-scheduler}
subjects:
  - {kind: ServiceAccount, name: ftbus-scheduler, namespace: ftbus}
