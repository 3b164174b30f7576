"""Groups pods into job attempts, which Kubernetes itself does not have. No I/O and no clock.

An attempt is the pods of one job that run together. It keeps its name while pods only come, or only
go. Once a pod has been replaced, those that are left begin the next attempt with the new one. The
name is the pods' FTBUS_ATTEMPT if they agree on an unused one, and is generated otherwise.

An attempt is *disrupted* while an evacuation, a move or a problem that aborts jobs names it. Its
membership is then frozen: no pod joins it, and none passes on to the next attempt. So a replacement
pod is never moved for its predecessor's fault, however long a PodDisruptionBudget keeps the rest in
place.

A job that recovers in place outlives its pods. A pod with its FTBUS_ATTEMPT joins that attempt for
as long as an earlier member runs, unless a move or an evacuation has been ordered.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from ftbus import catalog
from ftbus.health import Impact
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.core.cluster import Attempt, EvictLeftovers, ManagedJob
from ftbus_agents.scheduler.kubernetes.pods import JobPod, Seat


class JobKey(NamedTuple):
    """Identifies a job in the cluster. The bus knows only `job`, which others may share."""

    namespace: str
    job: str
    workload: str

    def attempt_name(self, suffix: str) -> str:
        """Generate an attempt's name, with a prefix that no other job of this name has."""
        return f"{_digest(filter(None, self))[:6]}-{suffix}"

    def generated(self, attempt: str) -> bool:
        """Whether the name came from `attempt_name`, and not from FTBUS_ATTEMPT."""
        return attempt.startswith(self.attempt_name(""))


class Disruption(NamedTuple):
    """Says that a problem, an evacuation or a move is open against an attempt."""

    time: float  # of the earliest such event
    ordered: bool  # whether a move or an evacuation is open, and not only a problem


def disruptions(fleet: Fleet) -> dict[Attempt, Disruption]:
    events = [(each.event, False) for each in fleet.problems if each.impact is Impact.ABORT]
    events += ((each.event, True) for each in fleet.all(catalog.scheduling.JOB_EVACUATE))
    events += ((each.event, True) for each in fleet.all(catalog.scheduling.JOB_MOVING))
    found: dict[Attempt, Disruption] = {}
    for event, ordered in events:
        if event.job and event.attempt:
            time, key = event.time.timestamp(), (event.job, event.attempt)
            found[key] = Disruption(min(time, found[key].time if key in found else time), ordered)
    return found


class PodAttempt(NamedTuple):
    """An attempt as the scheduler's core sees it, with the pods that make it up."""

    job: ManagedJob
    pods: tuple[JobPod, ...]


class _Membership(NamedTuple):
    """An attempt's name, and the pods that belong to it."""

    attempt: str
    uids: frozenset[str]  # of all pods that have ever been in it


class AttemptTracker:
    """Remembers which pods belong to which attempt, from one look at the cluster to the next.

    Each job has at most one current attempt, and any number of frozen ones that are disrupted.
    Nothing is stored: after a restart, the pods' creation times tell who was in a disrupted
    attempt.
    """

    def __init__(self) -> None:
        self._current: dict[JobKey, _Membership] = {}
        self._frozen: dict[JobKey, dict[str, _Membership]] = {}
        self._retired: set[Attempt] = set()  # FTBUS_ATTEMPT values that must not name new pods

    def retire(self, attempt: Attempt) -> None:
        """Never give this name to new pods, because an earlier scheduler has moved the attempt."""
        self._retired.add(attempt)

    def assign(
        self,
        pods: Iterable[JobPod],
        disrupted: Mapping[Attempt, Disruption],
        with_agents: Container[str] = (),
    ) -> list[PodAttempt]:
        """Group the pods into attempts. Within a job, the newest attempt comes last.

        A job that has no chips is left out, unless it is on one of the nodes `with_agents`.
        """
        by_key: dict[JobKey, list[JobPod]] = {}
        for pod in pods:
            by_key.setdefault(JobKey(pod.namespace, pod.job, pod.workload), []).append(pod)
        by_job: dict[str, dict[str, Disruption]] = {}
        for (job, attempt), disruption in disrupted.items():
            by_job.setdefault(job, {})[attempt] = disruption
        name_counts = Counter(key.job for key in by_key)
        self._current = {key: each for key, each in self._current.items() if key in by_key}
        self._frozen = {k: v for k, v in self._frozen.items() if k in by_key or k.job in by_job}
        attempts: list[PodAttempt] = []
        for key, members in by_key.items():
            matters = any(pod.seats is not None or pod.node in with_agents for pod in members)
            if matters or self._frozen.get(key):
                shared_name = name_counts[key.job] > 1
                attempts += self._attempts_of(key, members, by_job.get(key.job, {}), shared_name)
        return attempts

    def _attempts_of(
        self,
        key: JobKey,
        pods: list[JobPod],
        disrupted: Mapping[str, Disruption],
        shared_name: bool,
    ) -> Iterator[PodAttempt]:
        """Yield one job's disrupted attempts, then its terminating pods, then its current attempt.

        `shared_name` says that the cluster has another job of this name. FTBUS_ATTEMPT cannot tell
        their attempts apart, and so is not used.
        """
        self._admit_to_recovering(key, pods, disrupted)
        for membership in self._freeze_disrupted(key, pods, disrupted, shared_name):
            members = [pod for pod in pods if pod.uid in membership.uids]
            disruption = disrupted[membership.attempt]
            if members and (disruption.ordered or any(pod.state == "live" for pod in members)):
                yield _disrupted_attempt(key.job, membership, members, disruption)
                pods = [pod for pod in pods if pod.uid not in membership.uids]
        # Terminating pods report no chips: a fault that named the job would abort their successors.
        leaving = [pod for pod in pods if pod.state == "leaving"]
        if any(pod.node for pod in leaving):
            seats = {pod.node: () for pod in leaving if pod.node and pod.seats is not None}
            name, chipless = key.attempt_name("leaving"), _other_nodes(leaving, seats)
            job = ManagedJob(key.job, name, "leaving", seats, chipless=chipless)
            yield PodAttempt(job, tuple(leaving))
        if live := [pod for pod in pods if pod.state == "live"]:
            membership = self._current[key] = self._enroll(key, live, shared_name)
            started = any(pod.node for pod in live)
            yield _attempt(key.job, membership.attempt, "running" if started else "waiting", live)

    def _admit_to_recovering(
        self, key: JobKey, pods: list[JobPod], disrupted: Mapping[str, Disruption]
    ) -> None:
        """Add new pods, such as standbys, to the running attempt that they name."""

        def grown(membership: _Membership) -> _Membership:
            name, disruption = membership.attempt, disrupted.get(membership.attempt)
            live = {p.uid for p in pods if p.recovers and (p.attempt, p.state) == (name, "live")}
            if live.isdisjoint(membership.uids) or (disruption and disruption.ordered):
                return membership
            return _Membership(name, membership.uids | live)

        if key in self._current:
            self._current[key] = grown(self._current[key])
        if key in self._frozen:
            self._frozen[key] = {name: grown(each) for name, each in self._frozen[key].items()}

    def _freeze_disrupted(
        self,
        key: JobKey,
        pods: list[JobPod],
        disrupted: Mapping[str, Disruption],
        shared_name: bool,
    ) -> list[_Membership]:
        """Return the job's disrupted attempts, and unfreeze one whose disruption is over.

        Attempts that this scheduler has seen running come first, and so have first claim to a pod.
        """
        before = self._frozen.pop(key, {})
        frozen = {attempt: each for attempt, each in before.items() if attempt in disrupted}
        if (current := self._current.get(key)) and current.attempt in disrupted:
            frozen[current.attempt] = self._current.pop(key)
        for attempt, disruption in sorted(disrupted.items(), key=lambda item: item[1].time):
            generated = key.generated(attempt)
            if attempt in frozen or (not generated and (key.job, attempt) in self._retired):
                continue
            # This scheduler never saw the attempt: take the pods that surely predate the event.
            own = [pod for pod in pods if pod.created + 1 <= disruption.time]
            if not generated:
                own = [pod for pod in own if pod.attempt == attempt and not shared_name]
            if uids := frozenset(pod.uid for pod in own):
                frozen[attempt] = _Membership(attempt, uids)
        live = {pod.uid for pod in pods if pod.state == "live"}
        for membership in before.values():
            if membership.attempt not in disrupted and live and live <= membership.uids:
                self._current[key] = membership  # the disruption is over, and no pod was replaced
        if frozen:
            self._frozen[key] = frozen
            self._retired |= {(key.job, each) for each in frozen if not key.generated(each)}
        return list(frozen.values())

    def _enroll(self, key: JobKey, live: list[JobPod], shared_name: bool) -> _Membership:
        """Put the live pods into the current attempt, or into a new one if a pod was replaced."""
        uids = frozenset(pod.uid for pod in live)
        membership = self._current.get(key)
        if membership and (uids <= membership.uids or uids >= membership.uids):
            return _Membership(membership.attempt, uids | membership.uids)
        declared, *others = {pod.attempt for pod in live}
        if declared and not (others or shared_name or (key.job, declared) in self._retired):
            return _Membership(declared, uids)
        return _Membership(key.attempt_name(_digest(sorted(uids))[:8]), uids)


def _disrupted_attempt(
    name: str, membership: _Membership, pods: list[JobPod], disruption: Disruption
) -> PodAttempt:
    """Report the attempt as running while any pod is left, so that the core finishes its move."""
    if all(pod.state == "failed" for pod in pods):
        failed = _attempt(name, membership.attempt, "failed", pods)
        return failed._replace(job=_cancel_if_ended(failed.job, pods))
    # The core moves an attempt for a fault only if it is on that node, where its pod may have
    # failed. So the nodes of failed pods stay listed until the move is ordered.
    vacated = () if disruption.ordered else [pod for pod in pods if pod.state == "failed"]
    left = [pod for pod in pods if pod.state != "failed"]
    job = _attempt(name, membership.attempt, "running", left, vacated).job
    # Once one pod has been evicted, the move can no longer be called off.
    broken = disruption.ordered and sum(pod.state == "live" for pod in pods) < len(membership.uids)
    return PodAttempt(_cancel_if_ended(replace(job, faltering=broken), pods), tuple(left))


def _cancel_if_ended(job: ManagedJob, pods: list[JobPod]) -> ManagedJob:
    """If a failed pod has ended the job for good, have the rest evicted, and an operator told."""
    why = next((pod.ended for pod in pods if pod.ended), "")
    return replace(job, immovable=why, cancel=True) if why and not job.immovable else job


def _attempt(
    name: str,
    attempt: str,
    state: Literal["waiting", "running", "failed"],
    pods: list[JobPod],
    vacated: Collection[JobPod] = (),
) -> PodAttempt:
    """Build an attempt from its pods. The nodes of `vacated` pods are listed with no chips."""
    by_node: dict[str, list[tuple[Seat, ...]]] = {pod.node: [] for pod in vacated if pod.node}
    for pod in sorted(pods, key=lambda pod: pod.name):
        if pod.node and pod.seats is not None:
            by_node.setdefault(pod.node, []).append(pod.seats)
    job = ManagedJob(
        name,
        attempt,
        state,
        {node: sum(each, ()) if all(each) else () for node, each in by_node.items()},
        immovable=next((pod.immovable for pod in pods if pod.immovable), ""),
        no_evacuation=next((pod.no_evacuation for pod in pods if pod.no_evacuation), ""),
        unmanaged=any(pod.unmanaged for pod in pods),
        chipless=_other_nodes(pods, by_node),
        frees_chips="evict",
    )
    return PodAttempt(job, tuple(pods))


def is_leftover(pod: JobPod, order: EvictLeftovers) -> bool:
    """Whether the pod is on the chips that are to be freed, and surely on none that is in use."""
    if (pod.node, pod.state) != (order.node, "live") or pod.seats is None:
        return False
    if not (devices := {seat.device for seat in pod.seats}):
        return not order.in_use
    wanted = order.devices is None or not devices.isdisjoint(order.devices)
    return wanted and devices.isdisjoint(order.in_use)


def _other_nodes(pods: Iterable[JobPod], with_chips: Collection[str]) -> frozenset[str]:
    return frozenset(pod.node for pod in pods if pod.node and pod.node not in with_chips)


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
