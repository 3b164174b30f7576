"""Works out who would restart a Volcano Job or an AscendJob, which its pods do not show. No I/O.

Huawei's Volcano plugin may do it, and the job is then left to it. Or nothing may: unlike a batch
Job, these two fail for good when a pod fails, unless they are set up for it. The rules follow
`ascend-for-volcano` and `ascend-operator` in Ascend/mind-cluster, and the job controller in
volcano-sh/volcano.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
from lightkube.generic_resource import GenericNamespacedResource, create_namespaced_resource

from ftbus.exits import EVACUATED
from ftbus_agents.scheduler.kubernetes.pods import FAULT_SCHEDULING, RESCHEDULED_BY_HUAWEI, JobPod

PodGroup = create_namespaced_resource("scheduling.volcano.sh", "v1beta1", "PodGroup", "podgroups")
VolcanoJob = create_namespaced_resource("batch.volcano.sh", "v1alpha1", "Job", "jobs")

GroupKey = tuple[str, str]  # a PodGroup's namespace and name

_ASCEND_JOB = "mindxdl.gitee.com/AscendJob"
_FIRST_RETRYABLE_STATUS = 128  # an AscendJob's `restartPolicy: ExitCode` retries none below it
_UNREADABLE = (
    "MindCluster may be moving it, and the scheduler has no right to read its PodGroup"
    " (apply deploy/kubernetes/rbac.yaml again)"
)


class _LifecyclePolicy(msgspec.Struct, frozen=True, rename="camel"):
    """One of the `policies` of a Volcano Job, or of one of its tasks."""

    action: str = ""
    event: str = ""
    events: tuple[str, ...] = ()
    exit_code: int | None = None

    def matches(self, event: str, exit_status: int | None) -> bool:
        by_status = exit_status is not None and exit_status == self.exit_code
        return by_status or not {event, "*"}.isdisjoint((self.event, *self.events))


class _VolcanoTask(msgspec.Struct, frozen=True):
    """One of the `tasks` of a Volcano Job."""

    name: str = ""
    policies: tuple[_LifecyclePolicy, ...] = ()


class VolcanoJobSpec(msgspec.Struct, frozen=True):
    """The part of a Volcano Job's `spec` that says when it restarts."""

    policies: tuple[_LifecyclePolicy, ...] = ()
    tasks: tuple[_VolcanoTask, ...] = ()

    def action_on(self, task: str, event: str, exit_status: int | None = None) -> str:
        """Return the action of the first policy that matches, the task's before the job's."""
        own = (policy for each in self.tasks if each.name == task for policy in each.policies)
        matching = (each for each in (*own, *self.policies) if each.matches(event, exit_status))
        return next((each.action for each in matching), "")


def read_pod_group(group: GenericNamespacedResource) -> tuple[GroupKey, str] | None:
    """Return the PodGroup's `fault-scheduling`, which it has from its job, or None if unset."""
    meta = group.metadata
    if meta and meta.namespace and meta.name and FAULT_SCHEDULING in (meta.labels or {}):
        return (meta.namespace, meta.name), (meta.labels or {})[FAULT_SCHEDULING]
    return None


def read_volcano_job(job: Any) -> tuple[str, VolcanoJobSpec] | None:
    """Return the job's uid and its policies, or None if they are not understood."""
    try:
        return job.metadata.uid, msgspec.convert(job.spec, VolcanoJobSpec)
    except msgspec.ValidationError:
        return None


def leave_to_huawei(pods: Sequence[JobPod], groups: Iterable[tuple[GroupKey, str]]) -> list[JobPod]:
    """Mark as unmanaged exactly those pods of a PodGroup that Huawei's plugin reschedules.

    The plugin joins the label of a PodGroup with those of all its pods. If they disagree, it does
    not know the joined value, and does nothing.
    """
    values = {key: {value} for key, value in groups}
    for pod in pods:
        if pod.pod_group and pod.fault_scheduling is not None:
            values.setdefault((pod.namespace, pod.pod_group), set()).add(pod.fault_scheduling)
    theirs = {
        key for key, each in values.items() if len(each) == 1 and each <= RESCHEDULED_BY_HUAWEI
    }
    return [
        replace(pod, unmanaged=not pod.unmanaged)
        if pod.pod_group and pod.unmanaged != ((pod.namespace, pod.pod_group) in theirs)
        else pod
        for pod in pods
    ]


def mark_unreadable(pods: Iterable[JobPod], mindcluster_nodes: Collection[str]) -> list[JobPod]:
    """Mark as immovable the pods that may be Huawei's to move, while PodGroups cannot be read.

    The plugin learns of a node's faults from its device info ConfigMap. So a pod on a node that has
    none is ours to move, whatever its PodGroup says.
    """
    return [
        replace(pod, immovable=_UNREADABLE)
        if pod.pod_group and pod.node in mindcluster_nodes
        else pod
        for pod in pods
    ]


def mark_fatal_exits(
    pods: Sequence[JobPod], volcano_jobs: Mapping[str, VolcanoJobSpec]
) -> list[JobPod]:
    """Mark the pods whose failure has ended their job for good, or whose evacuation would."""
    with_peers = {pod.owner_uid for pod in pods if pod.state != "failed"}
    marked = []
    for pod in pods:
        job = volcano_jobs.get(pod.owner_uid)
        if pod.exit_status is not None:
            # A Volcano Job may let a failure pass, and restart when we evict the pod's peers.
            if why := _why_no_restart(pod, job, pod.exit_status, pod.owner_uid in with_peers):
                pod = replace(pod, ended=f"{pod.name} exited with {pod.exit_status}, {why}")
        elif pod.fails_on_evacuation and (why := _why_no_restart(pod, job, EVACUATED)):
            pod = replace(pod, no_evacuation=f"its ranks would exit with {EVACUATED}, {why}")
        marked.append(pod)
    return marked


def _why_no_restart(
    pod: JobPod, volcano_job: VolcanoJobSpec | None, exit_status: int, peer_evicted: bool = False
) -> str:
    """Say why the pod's job would not run again after this failure, or return "" if it would."""
    if pod.owner_kind == _ASCEND_JOB and exit_status < _FIRST_RETRYABLE_STATUS:
        return "which fails an AscendJob that lacks restartPolicy OnFailure"
    if volcano_job is None:
        return ""
    action = volcano_job.action_on(pod.task, "PodFailed", exit_status)
    if not action and peer_evicted:
        action = volcano_job.action_on(pod.task, "PodEvicted")
    if action.startswith("Restart"):
        return ""
    return "which fails a Volcano Job that lacks the policy RestartJob on PodFailed"
