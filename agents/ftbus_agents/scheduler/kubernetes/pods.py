"""Reads a pod's job, ranks and chips. Users write pods, so no value in one may cause an error."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from lightkube.models.core_v1 import Container, PodSpec
from lightkube.models.meta_v1 import ObjectMeta, OwnerReference
from lightkube.resources.core_v1 import Pod

from ftbus import catalog

Seat = catalog.scheduling.Seat
ChipId = tuple[int, int | None]  # a physical id, and the id of a virtual chip on it

FAULT_SCHEDULING = "fault-scheduling"
RESCHEDULED_BY_HUAWEI = frozenset({"grace", "force", "external-grace", "external-force"})

# Huawei Cloud's CCE spells its resources in lower case, as in huawei.com/ascend-1980.
_CHIP_RESOURCES = ("huawei.com/Ascend", "huawei.com/ascend", "huawei.com/npu")
_MINDCLUSTER_JOB_LABELS = ("volcano.sh/job-name", "training.kubeflow.org/job-name")
_JOB_LABELS = (*_MINDCLUSTER_JOB_LABELS, "jobset.sigs.k8s.io/jobset-name")
_OPERATOR_LABEL = "training.kubeflow.org/operator-name"
_CONFIGURATIONS = (
    "ascend.kubectl.kubernetes.io/ascend-910-configuration",
    "ascend.kubectl.kubernetes.io/ascend-npu-configuration",
    "cce.kubectl.kubernetes.io/ascend-1980-configuration",
)
_SCHEDULER_ANNOTATIONS = tuple(
    f"huawei.com/{name}" for name in ("Ascend910", "Ascend310P", "Ascend310", "npu")
)
_NODE_SOCKET_MOUNT = re.compile(r"(/var)?/run(/?|/ftbus(/.*)?)")  # the socket, or a folder above
_MOST_CHIPS = 64
_LONGEST_VALUE = 1024

_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f]{1,255}")
_NUMBER = re.compile(r"[0-9]{1,6}")
# Ascend910-3, or a share of it, Ascend910-3-12.
_PHYSICAL = re.compile(r"(?:Ascend\w+|npu)(?:-[A-Za-z]+)?-([0-9]{1,4})(?:-[0-9]+)?")
# Ascend910-5c.1cpu.16g-100-3: virtual chip 100, on chip 3.
_VIRTUAL = re.compile(r"Ascend\w+-[0-9]+c[\w.]*-([0-9]{1,6})-([0-9]{1,4})")
_HAMI_ANNOTATION = re.compile(r"hami\.io/Ascend.*-devices-allocated")
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_KEYED_FIELD = re.compile(r"metadata\.(labels|annotations)\['(.+)'\]")


@dataclass(frozen=True, slots=True)
class JobPod:
    """What the scheduler keeps of a pod that has chips, or whose job may have some."""

    uid: str
    namespace: str
    name: str
    created: float  # by the API server's clock, in whole seconds
    job: str
    attempt: str | None = None  # its FTBUS_ATTEMPT
    state: Literal["live", "leaving", "failed"] = "live"
    node: str | None = None
    seats: tuple[Seat, ...] | None = None  # None: it has no chips. Empty: they are not known
    immovable: str = ""  # why an eviction would end it for good
    unmanaged: bool = False  # MindCluster reschedules it
    mindcluster_job: str | None = None  # as in the names of the job's ConfigMaps
    workload: str = ""  # tells apart the unrelated jobs of one namespace that share a name
    die_ids: tuple[str, ...] = ()  # its chips as HAMi names them, for `seated_by_die_id`
    # From these, restarts.py works out who would restart its job.
    owner_kind: str = ""  # its controller's API group, a slash, and its kind
    owner_uid: str = ""
    pod_group: str | None = None  # the name of its Volcano PodGroup
    task: str = ""  # its task in a Volcano Job
    fault_scheduling: str | None = None  # its own label; mostly, only its job has one
    fails_on_evacuation: bool = False  # its ranks can hear the order, and no container restarts
    exit_status: int | None = None  # if it has failed by itself, and is not being deleted
    recovers: bool = False  # it runs `ftbus run --recover`, as far as its manifest shows
    # restarts.py fills in these two.
    ended: str = ""  # why its failure has ended its job for good
    no_evacuation: str = ""  # why an evacuation would end its job for good


def read_pod(pod: Pod) -> JobPod | None:
    """Return what the scheduler needs of a pod, or None if the pod does not concern it."""
    meta, spec, phase = pod.metadata, pod.spec, pod.status and pod.status.phase
    if not (meta and spec and meta.uid and meta.name and meta.namespace) or phase == "Succeeded":
        return None
    labels, annotations = meta.labels or {}, meta.annotations or {}
    # A pod keeps the chips of an init container for as long as it runs.
    containers = (*spec.containers, *(spec.initContainers or ()))
    with_chips = [
        each for each in containers if each.resources and includes_chips(each.resources.limits)
    ]
    seats = read_seats(annotations) or (() if with_chips else None)
    environments = [_environment(each, meta, spec) for each in (*with_chips, *spec.containers)]
    owner = next((each for each in meta.ownerReferences or () if each.controller), None)
    job, workload = _job_and_workload(meta, owner, environments)
    if (job is None and seats is None) or (owner and owner.kind in ("DaemonSet", "Node")):
        return None  # It is no job's, or it belongs to its node and cannot move.
    fault_scheduling = labels.get(FAULT_SCHEDULING, annotations.get(FAULT_SCHEDULING))
    return JobPod(
        uid=meta.uid,
        namespace=meta.namespace,
        name=meta.name,
        created=meta.creationTimestamp.timestamp() if meta.creationTimestamp else 0.0,
        job=(job or f"{meta.namespace}/{meta.name}")[:255],
        attempt=_variable(environments, ("FTBUS_ATTEMPT",)),
        state="failed" if phase == "Failed" else "leaving" if meta.deletionTimestamp else "live",
        node=spec.nodeName or None,
        seats=seats,
        immovable="" if owner or job else f"nothing would create the pod {meta.name} again",
        unmanaged=fault_scheduling in RESCHEDULED_BY_HUAWEI,
        mindcluster_job=_first(labels, _MINDCLUSTER_JOB_LABELS),
        workload=workload,
        die_ids=_die_ids(annotations) if seats == () else (),
        owner_kind=f"{owner.apiVersion.rpartition('/')[0]}/{owner.kind}" if owner else "",
        owner_uid=owner.uid if owner else "",
        pod_group=annotations.get("scheduling.k8s.io/group-name") or None,
        task=annotations.get("volcano.sh/task-spec", ""),
        fault_scheduling=fault_scheduling,
        fails_on_evacuation=spec.restartPolicy == "Never" and _reaches_bus(spec, environments),
        exit_status=_exit_status(pod) if phase == "Failed" and not meta.deletionTimestamp else None,
        recovers=_recovers(spec, environments),
    )


def _recovers(spec: PodSpec, environments: list[dict[str, str | None]]) -> bool:
    texts = (
        text for each in spec.containers for text in (*(each.command or ()), *(each.args or ()))
    )
    given = (_variable(environments, ("FTBUS_RECOVER",)) or "").lower()
    return given in ("1", "true", "yes", "on") or any("--recover" in each.split() for each in texts)


def seated_by_die_id(pod: JobPod, chips: Iterable[catalog.npu.Chip]) -> JobPod:
    """Give the pod the chips that HAMi has named, if its node's inventory has all of them."""
    devices = {chip.die_id: chip.device for chip in chips}
    if not all(each in devices for each in pod.die_ids):
        return pod
    return replace(pod, seats=tuple(Seat(device=devices[each]) for each in pod.die_ids))


def _die_ids(annotations: Mapping[str, str]) -> tuple[str, ...]:
    """Read HAMi's "DIE,TYPE,MEMORY,CORES:" for each chip, with a ";" after each container."""
    text = ";".join(value for key, value in annotations.items() if _HAMI_ANNOTATION.fullmatch(key))
    named = {each.partition(",")[0] for each in re.split("[:;]", text)} - {""}
    return tuple(sorted(named)) if len(named) <= _MOST_CHIPS else ()


def _reaches_bus(spec: PodSpec, environments: list[dict[str, str | None]]) -> bool:
    """Whether the pod mounts its node's socket, or is given the address of the bus."""
    paths = (each.hostPath.path for each in spec.volumes or () if each.hostPath)
    has_url = any("FTBUS_URL" in each for each in environments)
    return has_url or any(map(_NODE_SOCKET_MOUNT.fullmatch, paths))


def _exit_status(pod: Pod) -> int | None:
    states = (each.state for each in (pod.status and pod.status.containerStatuses) or ())
    statuses = (each.terminated.exitCode for each in states if each and each.terminated)
    return next(filter(None, statuses), None)


def _job_and_workload(
    meta: ObjectMeta, owner: OwnerReference | None, environments: list[dict[str, str | None]]
) -> tuple[str | None, str]:
    """Return the name of the pod's job, if it has one, and what sets it apart from namesakes.

    Pods that a user has given one name are one job. But Kubernetes keeps names unique only within
    a kind, so a batch Job, a PyTorchJob and a bare pod may all be called "train".
    """
    labels = meta.labels or {}
    if given := _variable(environments, ("FTBUS_JOB",)):
        return given, ""
    if task := _variable(environments, ("MINDX_TASK_ID",)):
        # It is an AscendJob's uid, except in a MindIE service, whose AscendJobs all share one.
        if not any("APP_TYPE" in each for each in environments) or (owner and owner.uid == task):
            return task, ""
        return task, _first(labels, _JOB_LABELS) or (owner.uid if owner else str(meta.name))
    if label := next(filter(labels.get, _JOB_LABELS), None):
        return f"{meta.namespace}/{labels[label]}", f"{label} {labels.get(_OPERATOR_LABEL, '')}"
    if owner and owner.kind == "Job":
        return f"{meta.namespace}/{owner.name}", ""
    return None, f"pod {meta.name}"


def read_seats(annotations: Mapping[str, str]) -> tuple[Seat, ...]:
    """Return the pod's chips and their ranks, or nothing if its annotations do not show them.

    The chips that the device plugin really gave count before those that the scheduler chose.
    """
    chips = (
        read_chips(annotations.get("huawei.com/AscendReal", ""))
        or _chips_in_configuration(_first(annotations, _CONFIGURATIONS) or "")
        or read_chips(_first(annotations, _SCHEDULER_ANNOTATIONS) or "")
        or _chips_from_ids(annotations.get("huawei.com/npu-core", "").partition("-")[0].split(","))
    )
    if len(chips) > _MOST_CHIPS:
        return ()
    index = annotations.get("hccl/rankIndex", "")
    first_rank = int(index) * len(chips) if _NUMBER.fullmatch(index) else None
    return tuple(
        Seat(device=device, vnpu=vnpu, rank=None if first_rank is None else first_rank + position)
        for position, (device, vnpu) in enumerate(chips)
    )


def read_chips(names: str) -> list[ChipId]:
    """Parse a list of chip names, in order of id. It is empty if any name is not understood."""
    chips: set[ChipId] = set()
    for name in filter(None, map(str.strip, names.split(","))):
        if virtual := _VIRTUAL.fullmatch(name):
            chips.add((int(virtual[2]), int(virtual[1])))
        elif physical := _PHYSICAL.fullmatch(name):
            chips.add((int(physical[1]), None))
        else:
            return []
    return sorted(chips, key=lambda chip: (chip[0], chip[1] or 0))


def _chips_in_configuration(text: str) -> list[ChipId]:
    try:
        return _chips_from_ids([str(each["device_id"]) for each in json.loads(text)["devices"]])
    except (KeyError, RecursionError, TypeError, ValueError):
        return []


def _chips_from_ids(ids: list[str]) -> list[ChipId]:
    if not all(map(_NUMBER.fullmatch, ids)):
        return []
    return [(device, None) for device in sorted(set(map(int, ids)))]


def includes_chips(resources: Mapping[str, str] | None) -> bool:
    """Whether a container's limits, or a node's capacity, have any chip."""
    counts = (resources or {}).items()
    return any(name.startswith(_CHIP_RESOURCES) and count != "0" for name, count in counts)


def _first(values: Mapping[str, str], keys: tuple[str, ...]) -> str | None:
    return next((values[key] for key in keys if values.get(key)), None)


def _variable(environments: list[dict[str, str | None]], names: tuple[str, ...]) -> str | None:
    """Return the first value of these variables that can serve as a name."""
    values = ((each.get(name) or "").strip() for name in names for each in environments)
    return next(filter(_NAME.fullmatch, values), None)


def _environment(container: Container, meta: ObjectMeta, spec: PodSpec) -> dict[str, str | None]:
    """Work out the variables that the kubelet will set. None is a value the pod does not show."""
    variables: dict[str, str | None] = {}
    for each in container.env or ():
        if each.valueFrom is None:
            variables[each.name] = _expand(each.value or "", variables)
        else:
            field = each.valueFrom.fieldRef
            variables[each.name] = _field_ref(field.fieldPath, meta, spec) if field else None
    return variables


def _expand(value: str, variables: Mapping[str, str | None]) -> str | None:
    """Substitute $(NAME) and $$ as the kubelet does, or return None if a reference is unknown."""
    # A value too long for a name counts as unknown, so no chain of references can blow up.
    referenced = (each[1] for each in _REFERENCE.finditer(value) if each[1] is not None)
    if len(value) > _LONGEST_VALUE or any(variables.get(name) is None for name in referenced):
        return None
    text = _REFERENCE.sub(lambda each: "$" if each[1] is None else variables[each[1]] or "", value)
    return text if len(text) <= _LONGEST_VALUE else None


def _field_ref(path: str, meta: ObjectMeta, spec: PodSpec) -> str | None:
    """Return the value that the downward API gives for this field, or None if it is unknown."""
    if keyed := _KEYED_FIELD.fullmatch(path):
        values = meta.labels if keyed[1] == "labels" else meta.annotations
        value = (values or {}).get(keyed[2], "")
        return value if len(value) <= _LONGEST_VALUE else None
    return {
        "metadata.name": meta.name,
        "metadata.namespace": meta.namespace,
        "metadata.uid": meta.uid,
        "spec.nodeName": spec.nodeName,
    }.get(path)
