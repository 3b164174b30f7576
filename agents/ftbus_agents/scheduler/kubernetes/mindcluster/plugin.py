"""Keeps out of the device plugin's way: tells who wrote a ConfigMap, and what the plugin resets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from lightkube.resources.core_v1 import ConfigMap

from ftbus_agents.scheduler.core.cluster import ManagedJob
from ftbus_agents.scheduler.kubernetes.mindcluster.deviceinfo import read_device_info
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import check_code, go_json
from ftbus_agents.scheduler.kubernetes.pods import read_chips

NAMESPACE = "kube-system"
DEVICE_INFO_PREFIX = "mindx-dl-deviceinfo-"
HASH_ANNOTATION = "ftbus/written"


def data_hash(data: Mapping[str, str]) -> str:
    """Hash a ConfigMap's data, for the annotation that marks it as written by us.

    Another writer may keep our annotation, but its data then no longer matches the hash.
    """
    return check_code(go_json(sorted(data.items())))


def is_ours(config: ConfigMap) -> bool:
    annotations = (config.metadata and config.metadata.annotations) or {}
    return annotations.get(HASH_ANNOTATION) == data_hash(config.data or {})


@dataclass(frozen=True, slots=True)
class DeviceInfoMap:
    """What the scheduler keeps of a node's `mindx-dl-deviceinfo` ConfigMap."""

    node: str
    ours: ConfigMap | None = field(default=None, compare=False)  # None: it is the plugin's
    written: str = ""  # the hash of `ours`, so that a change to it counts as news
    resetting: tuple[int, ...] = ()  # the chips that the plugin is resetting


def read_device_map(config: ConfigMap) -> DeviceInfoMap | None:
    name = (config.metadata and config.metadata.name) or ""
    if not name.startswith(DEVICE_INFO_PREFIX):
        return None
    node, data = name.removeprefix(DEVICE_INFO_PREFIX), config.data or {}
    if is_ours(config):
        return DeviceInfoMap(node, config, data_hash(data))
    lists = read_device_info(data).device_list
    names = ",".join(value for key, value in lists.items() if key.endswith("-Recovering"))
    return DeviceInfoMap(node, resetting=tuple(device for device, _ in read_chips(names)))


def defer_to_plugin(jobs: Iterable[ManagedJob], maps: Iterable[DeviceInfoMap]) -> list[ManagedJob]:
    """Mark the jobs on chips that the plugin is resetting as unmanaged, so that none is moved.

    A placeholder job is added on those nodes, so that they never count as drained meanwhile.
    """
    resets = {each.node: each.resetting for each in maps if each.resetting}
    if not resets:
        return list(jobs)
    plugin = ManagedJob("device-plugin", "reset", seats=dict.fromkeys(resets, ()), unmanaged=True)
    return [plugin] + [
        replace(job, unmanaged=True)
        if any(job.may_use(node, resets[node]) for node in job.seats.keys() & resets.keys())
        else job
        for job in jobs
    ]
