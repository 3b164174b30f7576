"""Builds and reads the data of a node's `mindx-dl-deviceinfo` ConfigMap."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from ftbus import catalog
from ftbus.health import Impact
from ftbus_agents.fleet.state import NodeState
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import Version, check_code, go_json

Fault = catalog.npu.Fault
Level = catalog.npu.Level

# What Huawei's device plugin calls the families whose name is not simply "Ascend" and the family.
_PLUGIN_NAMES = {"910B": "Ascend910", "910A3": "Ascend910", "950": "npu", "310B": "Ascend310"}

_UNSUPPORTED = -2
# The plugin reports a chip at these levels as healthy for as long as a job has it.
_HEALTHY_IN_USE = (Level.FREE_RESTART_NPU, Level.PRE_SEPARATE_NPU)
# MindCluster has no level at which jobs checkpoint and leave.
_LEVEL_OF_IMPACT = {
    Impact.AVOID: Level.SUB_HEALTH,
    Impact.HOLD: Level.PRE_SEPARATE_NPU,
    Impact.DRAIN: Level.PRE_SEPARATE_NPU,
    Impact.ABORT: Level.SEPARATE_NPU,
}


class DeviceInfo(msgspec.Struct, rename="pascal"):
    """The part of the `DeviceInfoCfg` entry that its check code covers."""

    device_list: dict[str, str]  # chip names or faults, by resource name
    update_time: int = 0


def faults_by_chip(node: NodeState) -> dict[int, list[Fault]]:
    """Return each chip's faults, each once, though it has a condition for each attempt it hit."""
    faults = [problem.fault for problem in node.problems if problem.fault]
    faults += _as_chip_faults(node)
    by_chip: dict[int, list[Fault]] = {}
    for fault in {(each.device, each.code): each for each in faults}.values():
        by_chip.setdefault(fault.device, []).append(fault)
    return by_chip


def _as_chip_faults(node: NodeState) -> Iterator[Fault]:
    """Give each chip in the scope of a node's fault the like level, mildest first, and no code.

    That is all that makes MindCluster avoid the node, or move the jobs that are left to it.
    """
    chips = node.inventory.chips if node.inventory else ()
    for problem in sorted(node.problems, key=lambda each: each.impact):
        if problem.node_fault and (level := _LEVEL_OF_IMPACT.get(problem.impact)):
            in_scope = (chip for chip in chips if problem.device in (None, chip.device))
            yield from (Fault(device=chip.device, code="", level=level) for chip in in_scope)


def by_hex_code(faults: Iterable[Fault]) -> dict[str, Fault]:
    """Key the faults by their codes as MindCluster writes them, without leading zeros.

    Its readers parse each code as a number, so a switch's codes, which are not, are left out.
    """
    return {each.code.lstrip("0"): each for each in faults if each.code and each.track != "switch"}


def device_info(
    node: NodeState, used: Collection[int], version: Version, now: int
) -> dict[str, str]:
    """Build the ConfigMap's data for a node whose `used` chips have jobs."""
    assert node.inventory and node.inventory.chips
    chip = node.inventory.chips[0]
    model = _PLUGIN_NAMES.get(chip.family, f"Ascend{chip.family}")
    isolated = {
        problem.device
        for problem in node.problems
        if problem.device is not None
        and (problem.kind == "isolation" or problem.level is Level.MANUALLY_SEPARATE_NPU)
    }
    lists = _device_list(node, model, used, isolated, version)
    super_pod = _UNSUPPORTED if chip.super_pod is None else chip.super_pod
    return {
        "DeviceInfoCfg": device_info_cfg(lists, now, super_pod),
        "ManuallySeparateNPU": _names(model, isolated),
    }


def device_info_cfg(lists: Mapping[str, str], now: int, super_pod: int = _UNSUPPORTED) -> str:
    """Encode the `DeviceInfoCfg` entry, with its check code."""
    info = msgspec.to_builtins(DeviceInfo(dict(sorted(lists.items())), now))
    fields = {"DeviceInfo": info, "SuperPodID": super_pod, "ServerIndex": _UNSUPPORTED}
    return go_json(fields | {"CheckCode": check_code(go_json(info))})


def read_device_info(data: Mapping[str, str]) -> DeviceInfo:
    """Decode the `DeviceInfoCfg` entry. One that cannot be read counts as empty."""
    try:
        return msgspec.convert(json.loads(data["DeviceInfoCfg"])["DeviceInfo"], DeviceInfo)
    except (KeyError, RecursionError, TypeError, ValueError, msgspec.ValidationError):
        return DeviceInfo({})


def _device_list(
    node: NodeState, model: str, used: Collection[int], isolated: set[int], version: Version
) -> dict[str, str]:
    """Build the lists of free, faulty, unhealthy and recovering chips, under the plugin's keys."""
    assert node.inventory
    devices = sorted(chip.device for chip in node.inventory.chips)
    orders = node.all(catalog.resets.RESET_ORDERED)
    recovering = {device for order in orders for device in order.payload.devices}
    unhealthy, network_unhealthy, entries = recovering | isolated, set(), []
    faults = faults_by_chip(node)
    for device in devices:
        name = f"{model}-{device}"
        if network := [each for each in faults.get(device, ()) if each.track == "network"]:
            level = max(each.level for each in network)
            entries.append(_fault_entry("CardNetworkUnhealthy", name, level, network, version))
            if level > Level.SUB_HEALTH:
                network_unhealthy.add(device)
        own = [each for each in faults.get(device, ()) if each.track != "network"]
        if own or device in isolated:
            manual = device in isolated
            level = Level.MANUALLY_SEPARATE_NPU if manual else max(each.level for each in own)
            entries.append(_fault_entry("CardUnhealthy", name, level, own, version))
            if any(_makes_unhealthy(each.level, device in used) for each in own):
                unhealthy.add(device)
    lists = {
        "": _names(model, set(devices) - unhealthy - set(used)),
        "-Fault": go_json(entries),
        "-Unhealthy": _names(model, unhealthy),
    }
    if model == "Ascend910":
        lists["-NetworkUnhealthy"] = _names(model, network_unhealthy)
        lists["-Recovering"] = _names(model, recovering)
    return {f"huawei.com/{model}{suffix}": value for suffix, value in lists.items()}


def _makes_unhealthy(level: Level, in_use: bool) -> bool:
    return level > Level.SUB_HEALTH and not (in_use and level in _HEALTHY_IN_USE)


def _fault_entry(
    kind: str, name: str, level: Level, faults: Sequence[Fault], version: Version
) -> dict[str, Any]:
    codes = by_hex_code(faults)
    item: dict[str, Any] = {
        "fault_type": kind,
        "npu_name": name,
        "large_model_fault_level": level.value,
        "fault_level": level.value,
        "fault_handling": level.value,
        "fault_code": ",".join(codes),
    }
    if version is not Version.V6_RC3:
        item["fault_time_and_level_map"] = {
            code: {"fault_time": round((each.first or 0) * 1000), "fault_level": each.level.value}
            for code, each in sorted(codes.items())
        }
    return item


def _names(model: str, devices: Iterable[int]) -> str:
    return ",".join(sorted(f"{model}-{device}" for device in devices))
