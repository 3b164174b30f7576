"""The Kubernetes back end. Import nothing here: the command must load without lightkube."""
