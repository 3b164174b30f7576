"""Keeping out of the device plugin's way: whose a ConfigMap is, and what the plugin resets."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from lightkube.resources.core_v1 import ConfigMap

from ftbus_agents.scheduler.core.cluster import Job
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import check_code, go_json
from ftbus_agents.scheduler.kubernetes.pods import read_chips

NAMESPACE = "kube-system"
DEVICE_MAP_PREFIX = "mindx-dl-deviceinfo-"
SEAL = "ftbus/written"


def seal(data: Mapping[str, str]) -> str:
    """Other writers may keep our annotation, but then their data no longer matches it."""
    return check_code(go_json(sorted(data.items())))


def is_ours(config: ConfigMap) -> bool:
    annotations = (config.metadata and config.metadata.annotations) or {}
    return annotations.get(SEAL) == seal(config.data or {})


@dataclass(frozen=True, slots=True)
class DeviceMap:
    node: str
    ours: ConfigMap | None = field(default=None, compare=False)  # None: it is the plugin's
    written: str = ""  # the seal of ours
    resetting: tuple[int, ...] = ()  # by the plugin


def read_device_map(config: ConfigMap) -> DeviceMap | None:
    name = (config.metadata and config.metadata.name) or ""
    if not name.startswith(DEVICE_MAP_PREFIX):
        return None
    node, data = name.removeprefix(DEVICE_MAP_PREFIX), config.data or {}
    if is_ours(config):
        return DeviceMap(node, config, seal(data))
    try:
        lists = json.loads(data["DeviceInfoCfg"])["DeviceInfo"]["DeviceList"]
        names = ",".join(value for key, value in lists.items() if key.endswith("-Recovering"))
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        names = ""
    return DeviceMap(node, resetting=tuple(device for device, _ in read_chips(names)))


def give_way(jobs: Iterable[Job], maps: Iterable[DeviceMap]) -> list[Job]:
    """While the plugin resets chips, their jobs are its own, and their node is never drained."""
    resets = {each.node: each.resetting for each in maps if each.resetting}
    if not resets:
        return list(jobs)
    plugin = Job("device-plugin", "reset", seats=dict.fromkeys(resets, ()), unmanaged=True)
    return [plugin] + [
        replace(job, unmanaged=True)
        if any(job.may_use(node, resets[node]) for node in job.seats.keys() & resets.keys())
        else job
        for job in jobs
    ]
