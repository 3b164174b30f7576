# ../kubernetes, with two active brokers on NATS servers that you run.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes, budget.yaml]
patches:
  - path: broker.yaml
