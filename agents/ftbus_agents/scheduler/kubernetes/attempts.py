"""Sorts pods into attempts, which Kubernetes does not have. No I/O and no clock.

An attempt is the pods of one job that run together. It keeps its name while pods only come, or
only go. Once one has been replaced, those that are left begin the next attempt with the newcomer.

An attempt that has been struck takes in nobody, and hands nobody on. So a replacement is never
moved for its predecessor's fault, however long a disruption budget keeps the rest in place.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ftbus import catalog
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.core.cluster import Attempt, Job
from ftbus_agents.scheduler.kubernetes.pods import Member, Seat

Group = tuple[str, str]  # a namespace, and a job's name

_ORDERS: tuple[catalog.Kind[Any], ...] = (
    catalog.scheduling.JOB_EVACUATE,
    catalog.scheduling.JOB_MOVING,
)


class Strike(NamedTuple):
    time: float
    ordered: bool  # a move or an evacuation is open, and not only a fault


def strikes(fleet: Fleet) -> dict[Attempt, Strike]:
    faults = (each for each in fleet.all(catalog.npu.NPU_FAULT) if each.payload.level.aborts_job)
    events = [(each.event, False) for each in faults]
    events += ((each.event, True) for kind in _ORDERS for each in fleet.all(kind))
    found: dict[Attempt, Strike] = {}
    for event, ordered in events:
        if event.job and event.attempt:
            time, key = event.time.timestamp(), (event.job, event.attempt)
            found[key] = Strike(min(time, found[key].time if key in found else time), ordered)
    return found


@dataclass(frozen=True, slots=True)
class Run:
    """An attempt, as the core sees it and as pods."""

    job: Job
    pods: tuple[Member, ...]


@dataclass(frozen=True, slots=True)
class _Roll:
    attempt: str
    uids: frozenset[str]  # all that have ever been in it


class Attempts:
    def __init__(self) -> None:
        self._current: dict[Group, _Roll] = {}
        self._struck: dict[Group, dict[str, _Roll]] = {}
        self._spent: set[Attempt] = set()  # FTBUS_ATTEMPT values that must not name new pods

    def spend(self, attempt: Attempt) -> None:
        """That attempt was moved before this scheduler took over."""
        self._spent.add(attempt)

    def sort(self, pods: Iterable[Member], struck: Mapping[Attempt, Strike]) -> list[Run]:
        """Within a job, the newest attempt comes last."""
        groups: dict[Group, list[Member]] = {}
        for pod in pods:
            groups.setdefault((pod.namespace, pod.job), []).append(pod)
        by_job: dict[str, dict[str, Strike]] = {}
        for (job, attempt), strike in struck.items():
            by_job.setdefault(job, {})[attempt] = strike
        namesakes = Counter(job for _, job in groups)
        self._current = {group: each for group, each in self._current.items() if group in groups}
        self._struck = {
            group: each
            for group, each in self._struck.items()
            if group in groups or group[1] in by_job
        }
        return [
            run
            for group, members in groups.items()
            if any(pod.seats is not None for pod in members) or self._struck.get(group)
            for run in self._runs(group, members, by_job.get(group[1], {}), namesakes[group[1]] > 1)
        ]

    def _runs(
        self, group: Group, pods: list[Member], struck: Mapping[str, Strike], shared_name: bool
    ) -> Iterator[Run]:
        """Where namespaces share a job's name, FTBUS_ATTEMPT cannot tell their attempts apart."""
        for roll in self._close_rolls(group, pods, struck, shared_name):
            members, strike = [pod for pod in pods if pod.uid in roll.uids], struck[roll.attempt]
            if members and (strike.ordered or any(pod.state == "live" for pod in members)):
                yield _struck_run(group[1], roll, members, strike)
                pods = [pod for pod in pods if pod.uid not in roll.uids]
        # Their chips go unreported: a fault that named the job now would abort their successors.
        leaving = [pod for pod in pods if pod.state == "leaving"]
        if nodes := {pod.node for pod in leaving if pod.node and pod.seats is not None}:
            job = Job(group[1], _prefix(group) + "leaving", "leaving", dict.fromkeys(nodes, ()))
            yield Run(job, tuple(leaving))
        if live := [pod for pod in pods if pod.state == "live"]:
            roll = self._current[group] = self._enrol(group, live, shared_name)
            started = any(pod.node for pod in live)
            yield _run(group[1], roll.attempt, "running" if started else "waiting", live)

    def _close_rolls(
        self, group: Group, pods: list[Member], struck: Mapping[str, Strike], shared_name: bool
    ) -> list[_Roll]:
        """The group's struck attempts. Those that were seen have first claim to a pod."""
        before = self._struck.pop(group, {})
        rolls = {attempt: roll for attempt, roll in before.items() if attempt in struck}
        if (current := self._current.get(group)) and current.attempt in struck:
            rolls[current.attempt] = self._current.pop(group)
        for attempt, strike in sorted(struck.items(), key=lambda item: item[1].time):
            made_up = attempt.startswith(_prefix(group))
            if attempt in rolls or (not made_up and (group[1], attempt) in self._spent):
                continue
            # From before a restart: take the pods that were surely there when it was struck.
            older = (pod for pod in pods if pod.created + 1 <= strike.time)
            own = (pod for pod in older if made_up or (pod.attempt == attempt and not shared_name))
            if uids := frozenset(pod.uid for pod in own):
                rolls[attempt] = _Roll(attempt, uids)
        live = {pod.uid for pod in pods if pod.state == "live"}
        for roll in before.values():
            if roll.attempt not in struck and live and live <= roll.uids:
                self._current[group] = roll  # spared, and as it was
        if rolls:
            self._struck[group] = rolls
            self._spent |= {
                (group[1], each) for each in rolls if not each.startswith(_prefix(group))
            }
        return list(rolls.values())

    def _enrol(self, group: Group, live: list[Member], shared_name: bool) -> _Roll:
        uids = frozenset(pod.uid for pod in live)
        roll = self._current.get(group)
        if roll and (uids <= roll.uids or uids >= roll.uids):
            return _Roll(roll.attempt, uids | roll.uids)
        declared, *others = {pod.attempt for pod in live}
        if declared and not (others or shared_name or (group[1], declared) in self._spent):
            return _Roll(declared, uids)
        return _Roll(_prefix(group) + _digest(sorted(uids))[:8], uids)


def _struck_run(name: str, roll: _Roll, pods: list[Member], strike: Strike) -> Run:
    """It counts as running while any pod is left, so that the core sees its move through."""
    if all(pod.state == "failed" for pod in pods):
        return _run(name, roll.attempt, "failed", pods)
    # A fault strikes only an attempt that is on its node, and there the pod may have failed.
    vacated = () if strike.ordered else [pod for pod in pods if pod.state == "failed"]
    left = [pod for pod in pods if pod.state != "failed"]
    run = _run(name, roll.attempt, "running", left, vacated)
    # Once one pod has been evicted, the others cannot be spared.
    broken = strike.ordered and sum(pod.state == "live" for pod in pods) < len(roll.uids)
    return replace(run, job=replace(run.job, faltering=broken))


def _run(
    name: str,
    attempt: str,
    state: Literal["waiting", "running", "failed"],
    pods: list[Member],
    vacated: Collection[Member] = (),
) -> Run:
    by_node: dict[str, list[tuple[Seat, ...]]] = {pod.node: [] for pod in vacated if pod.node}
    for pod in sorted(pods, key=lambda pod: pod.name):
        if pod.node and pod.seats is not None:
            by_node.setdefault(pod.node, []).append(pod.seats)
    job = Job(
        name,
        attempt,
        state,
        {node: sum(each, ()) if all(each) else () for node, each in by_node.items()},
        immovable=next((pod.immovable for pod in pods if pod.immovable), ""),
        unmanaged=any(pod.unmanaged for pod in pods),
    )
    return Run(job, tuple(pods))


def _prefix(group: Group) -> str:
    return _digest(group)[:6] + "-"


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
