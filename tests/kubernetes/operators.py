"""Plays Huawei's operator and Volcano's job controller, since no package has the real ones.

What they put on a PodGroup and on a pod, and when they give a job up, follows their source:
`ascend-operator/pkg/controllers/v1` in Ascend/mind-cluster (22bb3d9), and `pkg/controllers/job` in
volcano-sh/volcano (ed72c7c). The definitions are our own, and check no field.
"""

import json

import yaml
from lightkube.generic_resource import create_namespaced_resource
from lightkube.resources.core_v1 import Pod

from ftbus_agents.scheduler.kubernetes.restarts import PodGroup, VolcanoJob
from tests.docs.pages import blocks

AscendJob = create_namespaced_resource("mindxdl.gitee.com", "v1", "AscendJob", "ascendjobs")
KINDS = (AscendJob, VolcanoJob, PodGroup)


def definitions():
    """The CustomResourceDefinitions, as input for kubectl."""

    def definition(kind):
        resource, plural = kind._api_info.resource, kind._api_info.plural
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": resource.version, "served": True, "storage": True}
        return {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{resource.group}"},
            "spec": {
                "group": resource.group,
                "scope": "Namespaced",
                "names": {"kind": resource.kind, "plural": plural},
                "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
            },
        }

    return "".join(json.dumps(definition(kind)) for kind in KINDS)


def from_the_manual(file, name="llama", labels=None):
    [text] = (block.text for block in blocks("kubernetes-jobs") if block.file == file)
    manifest = yaml.safe_load(text)
    manifest["metadata"]["name"] = name
    manifest["metadata"].setdefault("labels", {}).update(labels or {})
    return manifest


class SubmittedJob:
    """A job in the API server, with its PodGroup, and the pods that its controller wants."""

    def __init__(self, rig, manifest):
        self._rig, self._admin = rig, rig.admin
        self._is_ascend = manifest["kind"] == "AscendJob"
        created = self._admin.create((AscendJob if self._is_ascend else VolcanoJob)(manifest))
        self.name, self.uid = created.metadata.name, created.metadata.uid
        self._spec, self._labels = created.spec, created.metadata.labels or {}
        owner = {key: created[key] for key in ("apiVersion", "kind")}
        self._owned = [owner | {"name": self.name, "uid": self.uid, "controller": True}]
        self._group = f"{self.name}-{self.uid}"
        # The job's labels go to its PodGroup, and not to its pods.
        group = {"name": self._group, "labels": self._labels, "ownerReferences": self._owned}
        self._admin.create(PodGroup.from_dict({"metadata": group}))

    def start(self, *places):
        """Create all its pods, each on a node and its chips, and return their names."""
        pods = list(self._ascend_pods() if self._is_ascend else self._volcano_pods())
        for index, (pod, (node, chips)) in enumerate(zip(pods, places, strict=True)):
            pod["spec"]["nodeName"] = node
            if not chips:
                del pod["spec"]["containers"][0]["resources"]
            pod["metadata"]["annotations"] |= {
                "scheduling.k8s.io/group-name": self._group,
                "hccl/rankIndex": str(index),
                "huawei.com/AscendReal": ",".join(f"Ascend910-{chip}" for chip in chips),
            }
            self._admin.create(Pod.from_dict(pod))
            self._rig.run_pod(pod["metadata"]["name"])
        return [pod["metadata"]["name"] for pod in pods]

    def _pod(self, template, task, index, labels):
        pod = json.loads(json.dumps(template))  # YAML's anchors share their parts
        metadata = pod.setdefault("metadata", {})
        metadata |= {"name": f"{self.name}-{task}-{index}", "ownerReferences": self._owned}
        metadata.setdefault("labels", {}).update(labels)
        metadata.setdefault("annotations", {})["volcano.sh/task-spec"] = task
        return pod

    def _volcano_pods(self):
        for task in self._spec["tasks"]:
            for index in range(task["replicas"]):
                labels = {"volcano.sh/job-name": self.name}
                yield self._pod(task["template"], task["name"], index, labels)

    def _ascend_pods(self):
        labels = {
            "training.kubeflow.org/job-name": self.name,
            "training.kubeflow.org/operator-name": "ascendjob-controller",
        }
        variables = {"MINDX_TASK_ID": self.uid}
        if {"jobID", "app"} <= self._labels.keys():  # a part of a MindIE service
            variables = {"MINDX_TASK_ID": self._labels["jobID"], "APP_TYPE": self._labels["app"]}
        for role, replicas in self._spec["replicaSpecs"].items():
            for index in range(replicas["replicas"]):
                pod = self._pod(replicas["template"], role.lower(), index, labels)
                policy = replicas.get("restartPolicy", "Never")
                pod["spec"]["restartPolicy"] = "Never" if policy == "ExitCode" else policy
                [container] = (c for c in pod["spec"]["containers"] if c["name"] == "ascend")
                added = [{"name": name, "value": value} for name, value in variables.items()]
                container["env"] = container.get("env", []) + added
                yield pod

    def end_container(self, name, status):
        """As the kubelet: a pod fails only if its container is not to be restarted."""
        spec = self._admin.get(Pod, name).spec
        fails = spec.restartPolicy == "Never"
        container = {"name": spec.containers[0].name, "image": "", "imageID": "", "ready": False}
        container["restartCount"] = 0
        container["state" if fails else "lastState"] = {"terminated": {"exitCode": status}}
        state = {"phase": "Failed" if fails else "Running", "containerStatuses": [container]}
        self._admin.patch(Pod.Status, name, {"status": state})

    def would_run_again(self):
        """Whether its controller would create its pods again, once those that we evicted are gone.

        The operator gives up at the first pod that has failed and is not being deleted. Volcano
        leaves a failed pod where it is, unless a policy restarts the job.
        """
        pods = (p for p in self._admin.list(Pod) if p.metadata.ownerReferences[0].uid == self.uid)
        if not any(p.status.phase == "Failed" and not p.metadata.deletionTimestamp for p in pods):
            return True
        restarting = (p for p in self._spec.get("policies", ()) if p["action"] == "RestartJob")
        return any("PodFailed" in (p.get("event"), *p.get("events", ())) for p in restarting)
