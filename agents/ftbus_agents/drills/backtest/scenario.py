"""Fills in what a history does not say. Both configurations replay the same scenario."""

import itertools
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ftbus import InvalidInput
from ftbus.events.catalog import npu
from ftbus.events.catalog.node import NodeFault
from ftbus.health import RESET_LEVELS, Impact, Remedy
from ftbus_agents.drills.backtest.history import FaultHistory, RecordedFault
from ftbus_agents.drills.backtest.kinds import NO_SOURCE
from ftbus_agents.npu.policy import load_policy

LOAD_PERCENT = 95
JOB_CHIPS = 64


@dataclass(frozen=True, slots=True)
class Assumptions:
    """The flags of `ftbus backtest`, whose help says what each means."""

    nodes: int | None = None
    chips: int = 8
    jobs: int | None = None
    job_chips: int | None = None
    checkpoint_interval_s: float = 1800.0
    checkpoint_time_s: float = 60.0
    restart_time_s: float = 600.0
    reset_time_s: float = 120.0
    reset_mends_percent: float = 50.0
    reboot_time_s: float = 600.0
    reboot_mends_percent: float = 50.0
    burn_in_time_s: float = 900.0
    recover: bool = False
    spares: int = 1
    recover_time_s: float = 60.0
    step_time_s: float = 10.0
    response_time_s: float = 1800.0
    harmless: frozenset[str] = frozenset()
    seed: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class SimulatedFault:
    """A recorded fault, with what it really does to jobs, whatever a policy makes of it."""

    node: str
    device: int | None
    code: str
    severity: int
    start_s: float  # from the start of the history
    end_s: float  # unless a reset mends it first
    stops_jobs: bool
    mendable: bool  # by a reset
    mended_by_reboot: bool
    finding: NodeFault | None
    sources: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Scenario:
    """Everything that a replay needs but the configuration: the fleet, the jobs and the faults."""

    history: FaultHistory
    assumptions: Assumptions
    inventories: Mapping[str, npu.Inventory]
    faults: list[SimulatedFault]
    jobs: int
    job_chips: int
    spare_chips: int  # that each job keeps idle, to recover on

    @property
    def duration_s(self) -> float:
        return self.history.end_s - self.history.start_s

    @property
    def chips(self) -> int:
        return _chips_of(self.inventories)

    @property
    def seen_by(self) -> dict[str, int]:
        """How many faults each source would have seen, the most first. Two may see one fault."""
        counts = Counter(source for each in self.faults for source in each.sources)
        unseen = counts.pop(NO_SOURCE, 0)
        return {**dict(counts.most_common()), NO_SOURCE: unseen}


def build_scenario(history: FaultHistory, assumptions: Assumptions) -> Scenario:
    names = _names(history, assumptions)
    inventories = _inventories(history, assumptions, names)
    chance = random.Random(assumptions.seed)
    luck = random.Random(f"reboots/{assumptions.seed}")
    faults = [
        _fault(each, names[each.node], history, assumptions, (chance.random(), luck.random()))
        for each in history.faults
    ]
    for fault in faults:
        devices = {chip.device for chip in inventories[fault.node].chips}
        if fault.device is not None and fault.device not in devices:
            raise InvalidInput(
                f"{fault.node} has a fault on device {fault.device}, but has {len(devices)} chips; "
                "export its NPU_INVENTORY too, or raise --chips"
            )
    return Scenario(history, assumptions, inventories, faults, *_jobs(inventories, assumptions))


def _names(history: FaultHistory, assumptions: Assumptions) -> dict[str | int, str]:
    """Return each node's name in the replay, by its name in the history.

    The nodes that `--nodes` adds have a number for a key.
    """
    known = history.nodes
    count = assumptions.nodes or len(known)
    if count < len(known):
        raise InvalidInput(f"--nodes is {count}, but the history has {len(known)} nodes")
    others = range(count - len(known))
    numbered = (f"n{number:0{len(str(count))}}" for number in itertools.count(1))
    if history.format == "ftbus":
        taken = set(known)
        free = (name for name in numbered if name not in taken)
        return {**{name: name for name in known}, **dict(zip(others, free, strict=False))}
    # Placement goes by name, so the nodes that never fail must not all come last.
    shuffled: list[str | int] = [*known, *others]
    random.Random(f"nodes/{assumptions.seed}").shuffle(shuffled)
    return dict(zip(shuffled, numbered, strict=False))


def _inventories(
    history: FaultHistory, assumptions: Assumptions, names: Mapping[str | int, str]
) -> dict[str, npu.Inventory]:
    group = tuple(range(assumptions.chips))
    chips = (
        npu.Chip(device=at, logic_id=at, card=at, family="910B", reset_group=group) for at in group
    )
    usual = npu.Inventory(chips=tuple(chips))
    in_service = {"state": "ready", "runs_jobs_as": "backtest"}
    usual = usual.model_copy(update=in_service)  # shared, so that it is prepared only once
    known = {name: each.model_copy(update=in_service) for name, each in history.inventories.items()}
    return {name: known.get(name, usual) for name in sorted(names.values())}


def _fault(
    recorded: RecordedFault,
    name: str,
    history: FaultHistory,
    assumptions: Assumptions,
    draws: tuple[float, float],
) -> SimulatedFault:
    """Decide what a recorded fault does. The draws, from 0 to 1, are for a reset and a reboot."""
    # The policy on trial must not decide what a fault does, or ignoring them all would win.
    builtin = load_policy(None)
    if not recorded.code:
        level = npu.Level.NOT_HANDLE
    elif recorded.device is None:
        level = builtin.grade_switch(recorded.code).level
    else:
        level = builtin.grade(int(recorded.code, 16), recorded.severity).level
    mendable, end_s = recorded.mended_by_reset, recorded.end_s
    if mendable is None:
        mendable = level in RESET_LEVELS and 100 * draws[0] < assumptions.reset_mends_percent
    elif mendable:  # ftbus ended it. Without ftbus, it would have waited for a person.
        by_hand_s = assumptions.response_time_s + assumptions.reset_time_s
        end_s = max(end_s, recorded.start_s + by_hand_s)
    finding, stops_jobs = recorded.finding, recorded.stops_jobs
    if stops_jobs is None:
        stops_jobs = level.aborts_job or bool(finding and finding.impact is Impact.ABORT)
    may_reboot = level in RESET_LEVELS or bool(finding and finding.remedy is Remedy.REBOOT)
    by_reboot = may_reboot and 100 * draws[1] < assumptions.reboot_mends_percent
    return SimulatedFault(
        name,
        recorded.device,
        recorded.code,
        recorded.severity,
        recorded.start_s - history.start_s,
        end_s - history.start_s,
        stops_jobs=stops_jobs and recorded.code not in assumptions.harmless,
        mendable=mendable,
        mended_by_reboot=mendable or by_reboot,
        finding=finding,
        sources=recorded.sources,
    )


def _jobs(
    inventories: Mapping[str, npu.Inventory], assumptions: Assumptions
) -> tuple[int, int, int]:
    """Return how many jobs there are, how many chips each works on, and how many it keeps idle."""
    chips = _chips_of(inventories)
    quarter = chips // len(inventories) * max(1, len(inventories) // 4)
    size = assumptions.job_chips or min(JOB_CHIPS, quarter)
    spare = assumptions.spares * (chips // len(inventories)) if assumptions.recover else 0
    count = assumptions.jobs or max(1, chips * LOAD_PERCENT // 100 // (size + spare))
    if count * (size + spare) > chips:
        raise InvalidInput(
            f"the jobs need {count} x {size + spare} chips, but the fleet has {chips}; "
            f"lower --jobs{', --spares' * bool(spare)} or --job-chips, or raise --nodes"
        )
    return count, size, spare


def _chips_of(inventories: Mapping[str, npu.Inventory]) -> int:
    return sum(len(each.chips) for each in inventories.values())
