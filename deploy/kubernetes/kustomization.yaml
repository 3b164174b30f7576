# kubectl apply -k deploy/kubernetes. docs/kubernetes.md has the steps, keys included.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, broker.yaml, controllers.yaml, agent.yaml, web.yaml, notify.yaml]
images:
  - {name: ftbus, newName: ftbus, newTag: 0.2.0} # where you pushed it
