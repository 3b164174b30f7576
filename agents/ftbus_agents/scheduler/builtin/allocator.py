"""Decides which waiting gangs start, and tells the others why they wait."""

import bisect
import functools
import itertools
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ftbus import Draft, catalog
from ftbus_agents.scheduler.builtin import names, spares
from ftbus_agents.scheduler.builtin.accounting import ChargeTotals, QueueAccounting, ancestry
from ftbus_agents.scheduler.builtin.amount import Amount
from ftbus_agents.scheduler.builtin.jobs import Gang, JobTable, SubmittedJob
from ftbus_agents.scheduler.builtin.layout import (
    Layout,
    NodeShare,
    decode_placement,
    encode_placement,
)
from ftbus_agents.scheduler.builtin.lifecycle import fail_draft, last_attempt_is_ending, next_record
from ftbus_agents.scheduler.builtin.nodes import NodeTracker
from ftbus_agents.scheduler.builtin.pool import NodePool
from ftbus_agents.scheduler.builtin.preferences import Preferences
from ftbus_agents.scheduler.core.history import AttemptHistory
from ftbus_agents.scheduler.core.reconcile import SchedulerPass

scheduling = catalog.scheduling

_PORTS = range(20000, 30000)  # below the ephemeral ports
_PLACEMENT_BYTES = 60_000


class Allocator:
    """Hands out the free resources during one pass.

    It holds that pass's queue accounting, node pools and used ports. Each grant updates them, so
    that later gangs see only what is left.
    """

    def __init__(
        self,
        run: SchedulerPass,
        table: JobTable,
        queues: Mapping[str, scheduling.Queue],
        tracker: NodeTracker,
        charges: ChargeTotals,
        history: AttemptHistory,
    ) -> None:
        self._history, self._hit = history, history.hit_jobs()
        self._run = run
        self._table = table
        self._nodes = tracker.snapshot(run.fleet, table)
        self._accounting = QueueAccounting(queues, tracker.capacity, table, charges)
        self._pools = {key: NodePool(each) for key, each in tracker.pools.items()}
        self._blocked: set[tuple[str, str]] = set()  # queues whose headroom an earlier gang awaits

    @functools.cached_property
    def _ports(self) -> set[int]:
        return {grant.port for gang in self._table.live.values() if (grant := gang.grant)}

    def admit(self, jobs: list[SubmittedJob]) -> None:
        """Admit clients' jobs. One whose coordinator does not fit waits, and holds up no other."""
        for job in sorted(jobs, key=lambda job: (-job.spec.priority, job.submitted.seq)):
            kind: catalog.Kind[Any] = scheduling.JOB_WAITING
            payload: catalog.Payload = scheduling.Wait(reason="the coordinator limit is reached")
            if self._accounting.admits_coordinator(job):
                self._accounting.charge(job, "coordinator", Amount.of(job.spec.coordinator))
                kind, payload = scheduling.JOB_STARTED, scheduling.Grant()
            elif job.record:
                continue
            draft = kind.draft(
                payload,
                job=job.name,
                attempt=job.attempt_name(0),
                condition=names.ATTEMPT.name(job.name),
                cause=job.submitted.id,
            )
            self._run.put(draft, replacing=job.record)

    def allocate(self, gangs: list[Gang]) -> None:
        """Start each gang that can start, and publish why each of the others waits.

        A gang that runs already is one that lacks standbys. It keeps its place in the queue.
        """
        for gang in self._in_service_order(gangs):
            if gang.grant:
                spares.order_standbys(self._run, gang, self._take_standbys(gang, gang.held))
                continue
            wait = self._try_to_start(gang)
            if wait and (gang.record is None or gang.record.payload != wait):
                self._run.publish(next_record(gang, scheduling.JOB_WAITING, wait))

    def _in_service_order(self, gangs: list[Gang]) -> Iterator[Gang]:
        """Yield the gangs of queues under their guarantee first, then by priority, then by age.

        The order is worked out as it goes, since each grant can bring a queue up to its guarantee.
        """
        queues: dict[tuple[str, str], deque[Gang]] = {}
        for gang in sorted(gangs, key=_queue_order):
            queues.setdefault((gang.job.spec.partition, gang.job.spec.queue), deque()).append(gang)
        under = self._accounting.is_under_guarantee
        while queues:
            key = min(queues, key=lambda key: (not under(*key), _queue_order(queues[key][0])))
            yield queues[key].popleft()
            if not queues[key]:
                del queues[key]

    def _try_to_start(self, gang: Gang) -> scheduling.Wait | None:
        """Start the gang and return None, or return why it waits."""
        reason, reserved = self._queue_obstacle(gang), Amount()
        if reason is None:
            reason, reserved = self._start_or_reserve(gang)
        return (
            None
            if reason is None
            else _wait(reason, gang.failures, gang.restarts, reserved, gang.last_end)
        )

    def _start_or_reserve(self, gang: Gang) -> tuple[str | None, Amount]:
        """Return why the gang waits, or None if it has started, and what is reserved for it."""
        pools = self._pools_for(gang)
        for need, pool in itertools.product(self._needs(gang), pools):
            if shares := pool.take(need, self._spread_so_far(gang), recovers=gang.recovers):
                reason = self._start(gang, shares)
                if gang.job.spec.spares:  # they are ordered in a later pass, and kept until then
                    self._take_standbys(gang, decode_placement(encode_placement(shares)), pool)
                return reason, Amount()
        for pool in pools:
            if (reserved := pool.reserve(gang.need, recovers=gang.recovers)) is not None:
                return "it waits for room", reserved.at_most(gang.demand)
        unusable = self._preferences(gang).why_unusable() if gang.need.strict else ""
        if gang.recovers and any(pool.could_hold(gang.need) for pool in pools):
            unusable = "the agents of some are too old for --recover"
        return ": ".join(filter(None, ["too few healthy nodes suit it", unusable])), Amount()

    def _take_standbys(
        self, gang: Gang, held: Layout, pool: NodePool | None = None
    ) -> list[NodeShare]:
        """Take chips for as many missing standbys as fit now. Nothing is reserved for the rest."""
        job, each = gang.job, gang.need.each
        pool = pool or next(iter(self._pools_for(gang)), None)
        queues = ((job.spec.partition, queue) for queue in ancestry(job.spec.queue))
        if pool is None or not self._blocked.isdisjoint(queues):
            return []
        cover = spares.Cover(self._run.fleet, gang, held)
        allowed = bisect.bisect(
            range(1, cover.missing + 1),
            False,
            key=lambda count: bool(self._accounting.full_queue(job, Amount.of(each, count))),
        )
        shares = cover.place(allowed, pool.for_standbys(gang.need)) if allowed else []
        pool.occupy(shares, gang.need)
        self._accounting.charge(job, "used", Amount.of(each, sum(len(s.devices) for s in shares)))
        return shares

    def _preferences(self, gang: Gang) -> Preferences:
        suspects = self._history.suspect_nodes(gang.job.name) if gang.job.name in self._hit else []
        return Preferences(gang, self._run.fleet, self._nodes, suspects)

    def _needs(self, gang: Gang) -> list[scheduling.Need]:
        """List the needs to try in turn: first one that avoids the nodes of the job's faults.

        Otherwise a job that causes faults itself would use up one node's chips after another.
        """
        need, name = gang.need, gang.job.name
        if name not in self._hit or not (nodes := self._history.suspect_nodes(name)):
            return [need]
        return [need.model_copy(update={"avoid": (*need.avoid, *nodes)}), need]

    def _queue_obstacle(self, gang: Gang) -> str | None:
        """Return why the gang's partition or queues keep it from starting, or None."""
        job, partition = gang.job, gang.job.spec.partition
        if not any(at == partition for at, _ in self._pools):
            return f"no node of the partition {partition!r} is ready, with an agent given --run-as"
        if queue := self._accounting.full_queue(job, gang.demand, when_empty=True):
            return f"it is larger than the ceiling of the queue {queue!r}"
        if any((partition, queue) in self._blocked for queue in ancestry(job.spec.queue)):
            return "an earlier job waits for room in the queue"
        if queue := self._accounting.full_queue(job, gang.demand):
            pools = self._pools_for(gang)
            if any(pool.could_hold(gang.need, recovers=gang.recovers) for pool in pools):
                self._blocked.add((partition, queue))
            return f"the queue {queue!r} is at its ceiling"
        return None

    def _pools_for(self, gang: Gang) -> list[NodePool]:
        """List the pools that the gang may use, first those with the nodes that it prefers.

        All of a job's ranks run as one Unix user.
        """
        pools = [
            pool
            for (partition, user), pool in self._pools.items()
            if partition == gang.job.spec.partition and gang.job.owner in (None, user)
        ]
        if len(pools) > 1 and (gang.need.hosts or gang.need.racks):
            pools.sort(key=lambda pool: pool.count_preferred(gang.need), reverse=True)
        return pools

    def _spread_so_far(self, gang: Gang) -> Iterator[str]:
        """Yield the value of the spread label for each rank that the job already has."""
        for other in gang.job.gangs:
            for node, ranks in other.granted.without(other.released).nodes.items():
                if value := self._run.fleet.node(node).labels.get(gang.need.spread or ""):
                    yield from [value] * len(ranks)

    def _start(self, gang: Gang, shares: list[NodeShare]) -> str | None:
        """Publish the grant, or return why it must wait for the job's last attempt to end.

        The chips stay taken for this pass even then, so that the job keeps its turn.
        """
        job = gang.job
        self._accounting.charge(job, "used", gang.demand)
        if last_attempt_is_ending(self._run, self._table, job):
            return "its last attempt is ending"
        self._run.publish(self._grant(gang, shares))
        return None

    def _grant(self, gang: Gang, shares: list[NodeShare]) -> Draft:
        first = self._nodes[shares[0].node]
        # Simulated nodes have names that no resolver knows.
        address = "127.0.0.1" if first.spec.outline.simulated else first.name
        grant = scheduling.Grant(
            placement=encode_placement(shares),
            failures=gang.failures,
            address=first.spec.labels.get("address", address),
            port=self._port(gang),
            restarts=gang.restarts or None,
            reason=self._preferences(gang).why_passed_over(shares),
        )
        if len(grant.model_dump_json().encode()) > _PLACEMENT_BYTES:
            reason = "its placement is too large for one event; number the nodes in sequence"
            return fail_draft(gang.job, reason)
        kind = scheduling.CONTAINERS_GRANTED if gang.job.has_client else scheduling.JOB_STARTED
        return replace(next_record(gang, kind, grant), owner=first.spec.user)

    def _port(self, gang: Gang) -> int:
        """Choose MASTER_PORT anew for each attempt, so that no rank of the last one can join in."""
        start = zlib.crc32(f"{gang.request.id}/{gang.attempt}".encode())
        ports = (_PORTS[(start + step) % len(_PORTS)] for step in range(len(_PORTS)))
        port = next((p for p in ports if p not in self._ports), _PORTS[start % len(_PORTS)])
        self._ports.add(port)
        return port


@functools.lru_cache(maxsize=256)  # most of a long queue waits for the same reason
def _wait(
    reason: str, failures: int, restarts: int, reserved: Amount, last_end: str | None
) -> scheduling.Wait:
    return scheduling.Wait(
        reason=reason,
        failures=failures,
        restarts=restarts or None,
        reserved=reserved.payload(),
        last_end=last_end,
    )


def _queue_order(gang: Gang) -> tuple[int, float, int]:
    origin = None if gang.job.has_client else gang.job.spec.origin  # an adopted job keeps its age
    since = origin.time if origin else gang.request.stored.timestamp()
    return -gang.priority, since, gang.request.seq
