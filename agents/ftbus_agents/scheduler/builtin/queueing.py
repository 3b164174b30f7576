"""Decides who starts next, and tells the others why they wait."""

import functools
import itertools
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ftbus import Draft, catalog
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.jobs import Books, Gang, Job, attempt_name
from ftbus_agents.scheduler.builtin.layout import Share, fold
from ftbus_agents.scheduler.builtin.ledger import Ledger, lineage
from ftbus_agents.scheduler.builtin.lifecycle import last_attempt_is_ending, record, stopping
from ftbus_agents.scheduler.builtin.machines import Machine, capacities
from ftbus_agents.scheduler.builtin.pool import Pool
from ftbus_agents.scheduler.core.history import AttemptHistory
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling

_PORTS = range(20000, 30000)  # below the ephemeral ports
_PLACEMENT_BYTES = 60_000


class Queueing:
    def __init__(
        self,
        run: SchedulerPass,
        books: Books,
        queues: Mapping[str, scheduling.Queue],
        machines: Mapping[str, Machine],
        history: AttemptHistory,
    ) -> None:
        self._history, self._hit = history, history.hit_jobs()
        self._run = run
        self._books = books
        self._machines = machines
        self._ledger = Ledger(queues, capacities(self._machines.values()), books)
        members: dict[tuple[str, str | None], list[Machine]] = {}  # by partition and Unix user
        for machine in self._machines.values():
            key = machine.spec.partition, machine.spec.user
            members.setdefault(key, []).append(machine)
        self._pools = {key: Pool(each) for key, each in members.items()}
        self._blocked: set[tuple[str, str]] = set()  # queues whose headroom an earlier gang awaits
        self._ports = {gang.grant.port for gang in books.live.values() if gang.grant}

    def admit(self, jobs: list[Job]) -> None:
        """A job whose coordinator does not fit is passed over, and holds up no other."""
        for job in sorted(jobs, key=lambda job: (-job.spec.priority, job.submitted.seq)):
            kind: catalog.Kind[Any] = scheduling.JOB_WAITING
            payload: catalog.Payload = scheduling.Wait(reason="the coordinator limit is reached")
            if self._ledger.admits_coordinator(job):
                self._ledger.charge(job, "coordinator", Amount.of(job.spec.coordinator))
                kind, payload = scheduling.JOB_STARTED, scheduling.Grant()
            elif job.record:
                continue
            self._run.publish(
                kind.draft(
                    payload,
                    job=job.name,
                    attempt=attempt_name(job.submitted, 0),
                    condition=f"attempt/{job.name}",
                    cause=job.submitted.id,
                    expect=job.record.event if job.record else "absent",
                )
            )

    def serve(self, gangs: list[Gang]) -> None:
        for gang in self._in_turn(gangs):
            if (wait := self._try(gang)) and (gang.record is None or gang.record.payload != wait):
                self._run.publish(record(gang, scheduling.JOB_WAITING, wait))

    def _in_turn(self, gangs: list[Gang]) -> Iterator[Gang]:
        """Queues under their guarantee first, then by priority, then by age."""
        lines: dict[tuple[str, str], deque[Gang]] = {}
        for gang in sorted(gangs, key=_urgency):
            lines.setdefault((gang.job.spec.partition, gang.job.spec.queue), deque()).append(gang)
        under = self._ledger.is_under_guarantee
        while lines:
            key = min(lines, key=lambda key: (not under(*key), _urgency(lines[key][0])))
            yield lines[key].popleft()
            if not lines[key]:
                del lines[key]

    def _try(self, gang: Gang) -> scheduling.Wait | None:
        reason, reserved = self._obstacle(gang), Amount()
        if reason is None:
            reason, reserved = self._start_or_reserve(gang)
        if reason is None:
            return None
        return _wait(reason, gang.failures, reserved)

    def _start_or_reserve(self, gang: Gang) -> tuple[str | None, Amount]:
        pools = self._pools_for(gang)
        for need, pool in itertools.product(self._needs(gang), pools):
            if shares := pool.take(need, self._spread_so_far(gang)):
                return self._start(gang, shares), Amount()
        for pool in pools:
            if (reserved := pool.reserve(gang.need)) is not None:
                return "it waits for room", reserved.at_most(gang.demand)
        return "too few healthy nodes suit it", Amount()

    def _needs(self, gang: Gang) -> list[scheduling.Need]:
        """Other nodes first, or a faulty job would use up one node's chips after another."""
        need, name = gang.need, gang.job.name
        if name not in self._hit or not (nodes := self._history.suspect_nodes(name)):
            return [need]
        return [need.model_copy(update={"avoid": (*need.avoid, *nodes)}), need]

    def _obstacle(self, gang: Gang) -> str | None:
        job, partition = gang.job, gang.job.spec.partition
        if not any(at == partition for at, _ in self._pools):
            return f"no node of the partition {partition!r} is ready, with an agent given --run-as"
        if queue := self._ledger.full_queue(job, gang.demand, when_empty=True):
            return f"it is larger than the ceiling of the queue {queue!r}"
        if any((partition, queue) in self._blocked for queue in lineage(job.spec.queue)):
            return "an earlier job waits for room in the queue"
        if queue := self._ledger.full_queue(job, gang.demand):
            if any(pool.could_hold(gang.need) for pool in self._pools_for(gang)):
                self._blocked.add((partition, queue))
            return f"the queue {queue!r} is at its ceiling"
        return None

    def _pools_for(self, gang: Gang) -> list[Pool]:
        """All of a job's ranks run as one Unix user."""
        owner = (gang.job.record and gang.job.record.event.owner) or gang.job.submitted.owner
        return [
            pool
            for (partition, user), pool in self._pools.items()
            if partition == gang.job.spec.partition and owner in (None, user)
        ]

    def _spread_so_far(self, gang: Gang) -> Iterator[str]:
        for other in gang.job.gangs:
            for node, ranks in other.granted.without(other.released).nodes.items():
                state = self._run.fleet.nodes.get(node)
                if state and (value := state.labels.get(gang.need.spread or "")):
                    yield from [value] * len(ranks)

    def _start(self, gang: Gang, shares: list[Share]) -> str | None:
        """A job that is still on the move keeps the chips for this pass, and so its turn."""
        job = gang.job
        self._ledger.charge(job, "used", gang.demand)
        if last_attempt_is_ending(self._run, self._books, job):
            return "its last attempt is ending"
        self._run.publish(self._grant(gang, shares))
        return None

    def _grant(self, gang: Gang, shares: list[Share]) -> Draft:
        first = self._machines[shares[0].node]
        # Simulated nodes have names that no resolver knows.
        address = "127.0.0.1" if first.spec.inventory.simulated else first.name
        grant = scheduling.Grant(
            placement=fold(shares),
            failures=gang.failures,
            address=first.spec.inventory.labels.get("address", address),
            port=self._port(gang),
        )
        if len(grant.model_dump_json().encode()) > _PLACEMENT_BYTES:
            reason = "its placement is too large for one event; number the nodes in sequence"
            return stopping(gang.job.submitted, scheduling.Outcome(state="failed", reason=reason))
        kind = scheduling.CONTAINERS_GRANTED if gang.job.has_client else scheduling.JOB_STARTED
        return replace(record(gang, kind, grant), owner=first.spec.user)

    def _port(self, gang: Gang) -> int:
        """Another for each attempt, so that a rank left over from the last cannot join in."""
        start = zlib.crc32(f"{gang.asked.id}/{gang.attempt}".encode())
        ports = (_PORTS[(start + step) % len(_PORTS)] for step in range(len(_PORTS)))
        port = next(
            (each for each in ports if each not in self._ports), _PORTS[start % len(_PORTS)]
        )
        self._ports.add(port)
        return port


@functools.lru_cache(maxsize=256)  # most of a long queue waits for the same reason
def _wait(reason: str, failures: int, reserved: Amount) -> scheduling.Wait:
    return scheduling.Wait(reason=reason, failures=failures, reserved=reserved.payload())


def _urgency(gang: Gang) -> tuple[int, int]:
    return -gang.priority, gang.asked.seq
