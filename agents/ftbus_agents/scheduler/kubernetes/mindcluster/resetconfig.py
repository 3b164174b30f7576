"""The data of a job's `reset-config` and `fault-config` ConfigMaps."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ftbus import catalog
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.scheduler.core.cluster import Job
from ftbus_agents.scheduler.kubernetes.mindcluster.deviceinfo import faults_by_chip
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import (
    Version,
    check_code,
    go_json,
    hex_code,
)

Level = catalog.npu.Level

_POLICY_ORDER = ("restart_request", "restart", "reset", "isolate")
# FreeRestartNPU and PreSeparateNPU are not here: the job runs on, and nothing must stop it.
_POLICIES = {
    Level.RESTART_REQUEST: "restart_request",
    Level.RESTART_BUSINESS: "restart",
    Level.RESTART_NPU: "reset",
    Level.SEPARATE_NPU: "isolate",
    Level.MANUALLY_SEPARATE_NPU: "isolate",
}
_LATER_FIELDS: dict[Version, dict[str, int]] = {
    Version.V6_RC3: {},
    Version.V6: {"FaultFlushing": False, "GracefulExit": 0},
    Version.MASTER: {"FaultFlushing": False, "GracefulExit": 0, "RestartFaultProcess": False},
}


class Rank(NamedTuple):
    rank: int  # -1 where it is not known
    logic_id: int
    codes: str


class Hit(NamedTuple):
    """A job's chips in the reset groups where it has a fault, and the gravest policy."""

    policy: str
    ranks: tuple[Rank, ...]


@dataclass(frozen=True, slots=True)
class Recovery:
    """One `reset.json`, in which all ranks share a status and a policy."""

    ranks: tuple[Rank, ...] = ()
    status: str = ""
    policy: str = ""
    initial_policy: str = ""
    retries: int = 0


def find_hit(job: Job, fleet: Fleet) -> Hit | None:
    nodes = (fleet.nodes[name] for name in job.seats if name in fleet.nodes)
    hits = [hit for node in nodes if (hit := _hit_on(node, job.seats[node.name]))]
    if not hits:
        return None
    policy = max((hit.policy for hit in hits), key=_POLICY_ORDER.index)
    return Hit(policy, tuple(sorted(rank for hit in hits for rank in hit.ranks)))


def _hit_on(node: NodeState, seats: tuple[catalog.scheduling.Seat, ...]) -> Hit | None:
    faults = faults_by_chip(node)
    if not faults or node.inventory is None:
        return None
    chips = {chip.device: chip for chip in node.inventory.chips}
    seats = tuple(seat for seat in seats if seat.device in chips)
    own = [
        each for seat in seats for each in faults.get(seat.device, ()) if each.level in _POLICIES
    ]
    if not own:
        return None
    ring = {device for fault in own for device in chips[fault.device].reset_group}
    policies = [_POLICIES[fault.level] for fault in own]
    if any(ring & set(each.payload.devices) for each in node.all(catalog.resets.RESET_REQUESTED)):
        policies.append("reset")

    def codes(device: int) -> str:
        numbered = (each for each in faults.get(device, ()) if each.track != "switch")
        return ",".join(hex_code(each.code) for each in numbered)

    ranks = (
        Rank(
            -1 if seat.rank is None else seat.rank, chips[seat.device].logic_id, codes(seat.device)
        )
        for seat in seats
        if seat.device in ring
    )
    return Hit(max(policies, key=_POLICY_ORDER.index), tuple(ranks))


def advance(recovery: Recovery, hit: Hit | None) -> Recovery:
    """The device plugin's transitions, within one attempt. The next starts from `Recovery()`."""
    if recovery.status == "failed":
        return recovery
    if recovery.status != "unrecovered":
        if hit is None or hit.policy == "isolate":
            return recovery
        return Recovery(hit.ranks, "unrecovered", hit.policy, hit.policy, recovery.retries + 1)
    if hit is None:
        return replace(recovery, status="recovered")
    policy = max(recovery.policy, hit.policy, key=_POLICY_ORDER.index)
    status = "failed" if policy == "isolate" else "unrecovered"
    return replace(recovery, ranks=hit.ranks, status=status, policy=policy)


def reset_config(recovery: Recovery, version: Version, now: int) -> dict[str, str]:
    ranks = [
        {
            "RankId": rank.rank,
            "LogicId": rank.logic_id,
            "Status": recovery.status,
            "Policy": recovery.policy,
            "InitialPolicy": recovery.initial_policy,
            "ErrorCode": [],
            "ErrorCodeHex": rank.codes,
        }
        for rank in recovery.ranks
    ]
    fields = {"RankList": ranks, "UpdateTime": now, "RetryTime": recovery.retries}
    text = go_json(fields | _LATER_FIELDS[version])
    restart = "hotReset" if ranks else "podReschedule"
    return {"reset.json": text, "checkCode": check_code(text), "restartType": restart}


def read_reset_config(data: Mapping[str, str]) -> Recovery:
    """Only for what `reset_config` wrote."""
    fields = json.loads(data["reset.json"])
    if not (items := fields["RankList"]):
        return Recovery()
    ranks = tuple(Rank(each["RankId"], each["LogicId"], each["ErrorCodeHex"]) for each in items)
    status, policy, initial = (items[0][key] for key in ("Status", "Policy", "InitialPolicy"))
    if policy not in _POLICY_ORDER:
        raise ValueError(f"unknown policy {policy!r}")
    return Recovery(ranks, status, policy, initial, int(fields["RetryTime"]))


def fault_config(recovery: Recovery, now: int) -> dict[str, str]:
    text = go_json({"FaultRank": [rank.rank for rank in recovery.ranks], "UpdateTime": now})
    return {"fault-npus": text, "checkCode": check_code(text)}
