"""Builds and reads the data of a job's `reset-config` and `fault-config` ConfigMaps.

Through them, MindCluster tells a job's processes which ranks have a fault, and how to recover.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from ftbus import catalog
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.scheduler.core.cluster import ManagedJob
from ftbus_agents.scheduler.kubernetes.mindcluster.deviceinfo import by_hex_code, faults_by_chip
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import Version, check_code, go_json

Level = catalog.npu.Level

_POLICY_ORDER = ("restart_request", "restart", "reset", "isolate")  # mildest first
# FreeRestartNPU and PreSeparateNPU are not here: the job runs on, and nothing must stop it.
_POLICIES = {
    Level.RESTART_REQUEST: "restart_request",
    Level.RESTART_BUSINESS: "restart",
    Level.RESTART_NPU: "reset",
    Level.SEPARATE_NPU: "isolate",
    Level.MANUALLY_SEPARATE_NPU: "isolate",
}
# The fields that later versions add to `reset.json`. The check code covers them too.
_LATER_FIELDS: dict[Version, dict[str, int]] = {
    Version.V6_RC3: {},
    Version.V6: {"FaultFlushing": False, "GracefulExit": 0},
    Version.MASTER: {"FaultFlushing": False, "GracefulExit": 0, "RestartFaultProcess": False},
}


class RankDevice(NamedTuple):
    """One chip of a job, with its rank and its fault codes."""

    rank: int  # -1 where it is not known
    logic_id: int
    codes: str


class JobFault(NamedTuple):
    """A job's chips in the reset groups where it has a fault, and the gravest recovery policy."""

    policy: str
    ranks: tuple[RankDevice, ...]


@dataclass(frozen=True, slots=True)
class ResetInfo:
    """The content of one `reset.json`, in which all ranks share a status and a policy."""

    ranks: tuple[RankDevice, ...] = ()
    status: str = ""
    policy: str = ""
    initial_policy: str = ""
    retries: int = 0


class _RankJson(msgspec.Struct, rename="pascal"):
    """One entry of `RankList`, with its fields in the order of the plugin's Go struct."""

    rank_id: int
    logic_id: int
    status: str
    policy: str
    initial_policy: str
    error_code: list[int]
    error_code_hex: str


class _ResetJson(msgspec.Struct, rename="pascal"):
    """The fields of `reset.json` that all versions have."""

    rank_list: list[_RankJson]
    update_time: int
    retry_time: int


def find_job_fault(job: ManagedJob, fleet: Fleet) -> JobFault | None:
    """Sum up the faults that the job must recover from, or return None if it has none."""
    on_nodes = (_fault_on(fleet.node(name), seats) for name, seats in job.seats.items())
    if not (found := list(filter(None, on_nodes))):
        return None
    policy = max((each.policy for each in found), key=_POLICY_ORDER.index)
    return JobFault(policy, tuple(sorted(rank for each in found for rank in each.ranks)))


def _fault_on(node: NodeState, seats: tuple[catalog.scheduling.Seat, ...]) -> JobFault | None:
    faults = faults_by_chip(node)
    if not faults or node.inventory is None:
        return None
    chips = {chip.device: chip for chip in node.inventory.chips}
    seats = tuple(seat for seat in seats if seat.device in chips)
    on_seats = (each for seat in seats for each in faults.get(seat.device, ()))
    if not (own := [each for each in on_seats if each.level in _POLICIES]):
        return None
    ring = {device for fault in own for device in chips[fault.device].reset_group}
    policies = [_POLICIES[fault.level] for fault in own]
    if any(ring & set(each.payload.devices) for each in node.all(catalog.resets.RESET_REQUESTED)):
        policies.append("reset")
    ranks = []
    for seat in seats:
        if seat.device in ring:
            rank = -1 if seat.rank is None else seat.rank
            codes = ",".join(by_hex_code(faults.get(seat.device, ())))
            ranks.append(RankDevice(rank, chips[seat.device].logic_id, codes))
    return JobFault(max(policies, key=_POLICY_ORDER.index), tuple(ranks))


def advance(info: ResetInfo, fault: JobFault | None) -> ResetInfo:
    """Return the next state of an attempt's `reset.json`, by the device plugin's transitions.

    A fault makes it "unrecovered". It is then "recovered" once the fault has gone, or "failed" for
    good if the chip must be isolated. The job's next attempt starts again from `ResetInfo()`.
    """
    if info.status == "failed":
        return info
    if info.status != "unrecovered":
        if fault is None or fault.policy == "isolate":
            return info
        return ResetInfo(fault.ranks, "unrecovered", fault.policy, fault.policy, info.retries + 1)
    if fault is None:
        return replace(info, status="recovered")
    policy = max(info.policy, fault.policy, key=_POLICY_ORDER.index)
    status = "failed" if policy == "isolate" else "unrecovered"
    return replace(info, ranks=fault.ranks, status=status, policy=policy)


def reset_config(info: ResetInfo, version: Version, now: int) -> dict[str, str]:
    state = info.status, info.policy, info.initial_policy
    ranks = [_RankJson(each.rank, each.logic_id, *state, [], each.codes) for each in info.ranks]
    fields = msgspec.to_builtins(_ResetJson(ranks, now, info.retries))
    text = go_json(fields | _LATER_FIELDS[version])
    restart = "hotReset" if ranks else "podReschedule"
    return {"reset.json": text, "checkCode": check_code(text), "restartType": restart}


def read_reset_config(data: Mapping[str, str]) -> ResetInfo | None:
    """Decode what `reset_config` wrote, or return None if the data is anything else."""
    try:
        stored = msgspec.json.decode(data["reset.json"], type=_ResetJson)
    except (KeyError, RecursionError, ValueError, msgspec.DecodeError):
        return None
    if not stored.rank_list:
        return ResetInfo()
    ranks = tuple(RankDevice(r.rank_id, r.logic_id, r.error_code_hex) for r in stored.rank_list)
    first = stored.rank_list[0]
    info = ResetInfo(ranks, first.status, first.policy, first.initial_policy, stored.retry_time)
    return info if info.policy in _POLICY_ORDER else None


def fault_config(info: ResetInfo, now: int) -> dict[str, str]:
    text = go_json({"FaultRank": [rank.rank for rank in info.ranks], "UpdateTime": now})
    return {"fault-npus": text, "checkCode": check_code(text)}
