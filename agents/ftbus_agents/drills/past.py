"""Makes up a fleet's past, so that the demo's report has something to show from the start."""

import contextlib
import heapq
import itertools
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ftbus import Event
from ftbus.broker.memory import MemoryBus
from ftbus.broker.server import begin_record
from ftbus.broker.state import StoredEvent
from ftbus.broker.store import FILE_NAME, Store
from ftbus.events.catalog import Note, bus, node, npu, ranks, resets, scheduling
from ftbus.events.event import Draft, Role
from ftbus.health import Impact, Remedy
from ftbus.wire.events import encode, read

_CHIPS = tuple(range(8))
_JOBS = ("pretrain", "finetune", "eval", "distill", "reward-model")
_RESET_CODES = ("80E18005", "80E18005", "80E01801", "80C98001")
_HOUR, _MADE_UP = 3600.0, "made up for the demo"
Story = Iterator[float]  # publishes events, and yields the seconds that pass between them


class MadeUpPast:
    """Plays seeded incidents on a bus in memory. It holds the clock, and what the stories use."""

    def __init__(self, racks: Mapping[str, str], start: float) -> None:
        self.bus, self._now = MemoryBus(), start
        self._racks, self._random = racks, random.Random(1)
        self._busy: set[str] = set()  # the nodes and jobs of the stories under way
        self._inventories = {name: self._list_chips(name) for name in racks}

    def play(self, incidents: int, end: float) -> None:
        """Play about that many incidents, all of which are over by `end`, and forget the nodes."""
        stories = [self._reset] * 9 + [self._mild] * 4 + [self._crash] * 3 + [self._disk] * 2
        last, order = end - 16 * _HOUR, itertools.count()
        due: list[tuple[float, int, Story | None]] = sorted(
            (self._random.uniform(self._now, last), next(order), None) for _ in range(incidents)
        )
        names = list(self._racks)
        while due:
            self._now, _, story = heapq.heappop(due)
            if story is None:
                name = names[int(len(names) * self._random.random() ** 1.7)]  # some fail more
                story = self._on_idle_node(name, self._random.choice(stories)(name))
            if (wait_s := next(story, None)) is not None:
                heapq.heappush(due, (self._now + wait_s, next(order), story))
        self._now = end
        for listed in self._inventories.values():
            forgotten = replace(bus.NODE_FORGOTTEN.closing(listed, Note()), space=listed.space)
            self._say(forgotten, Role.OPERATOR)

    def _say(self, draft: Draft, role: Role = Role.CONTROLLER) -> Event:
        return self.bus.publish(draft, self._now, role)

    def _list_chips(self, name: str) -> Event:
        chips = tuple(
            npu.Chip(
                device=at, logic_id=at, card=at, family="910B", reset_group=_CHIPS,
                die_id=self._random.randbytes(20).hex("-", 4).upper(),
            )
            for at in _CHIPS
        )  # fmt: skip
        inventory = npu.Inventory(chips=chips, labels={"rack": self._racks[name]}, simulated=True)
        draft = npu.NPU_INVENTORY.draft(inventory, node=name, condition="inventory")
        return self._say(draft, Role.AGENT)

    def _on_idle_node(self, name: str, story: Story) -> Story:
        if name not in self._busy:
            self._busy.add(name)
            yield from story
            self._busy.remove(name)

    @contextlib.contextmanager
    def _job(self, name: str) -> Iterator[Event]:
        """Run a job on the node. On leaving, its next attempt starts, and ends at once."""
        kind = _JOBS[int(len(_JOBS) * self._random.random() ** 2)]
        job = next(e for n in itertools.count(1) if (e := f"{kind}-{n}") not in self._busy)
        seats = scheduling.Allocation(seats=tuple(scheduling.Seat(device=at) for at in _CHIPS))

        def allocate() -> Event:
            attempt = str(len(self.bus.events))
            draft = scheduling.CHIPS_ALLOCATED.draft(
                seats, node=name, job=job, attempt=attempt, condition=f"chips/{job}/{attempt}"
            )
            return self._say(draft)

        self._busy.add(job)
        yield allocate()
        self._say(scheduling.CHIPS_FREED.closing(allocate(), Note()))
        self._busy.remove(job)

    def _chip_fault(self, name: str, code: str, level: npu.Level, hit: Event | None) -> Event:
        device, first = int(8 * self._random.random() ** 2), self._now - self._random.random() / 9
        draft = npu.NPU_FAULT.draft(
            npu.Fault(device=device, code=code, level=level, first=first, description=_MADE_UP),
            severity=level.severity, node=name, condition=f"fault/{device}/{code}",
            job=hit.job if hit else None, attempt=hit.attempt if hit else None,
        )  # fmt: skip
        return self._say(draft, Role.AGENT)

    def _clear(self, fault: Event) -> None:
        gone = npu.Recovery.model_validate(fault.payload)
        self._say(npu.NPU_RECOVERED.closing(fault, gone), Role.AGENT)

    def _reset(self, name: str) -> Story:
        with self._job(name) as job:
            code = self._random.choice(_RESET_CODES)
            fault = self._chip_fault(name, code, npu.Level.RESTART_NPU, job)
            targets = (resets.Target.model_validate(fault.payload),)
            asked = resets.ResetRequest(devices=_CHIPS, faults=targets)
            request = self._say(
                resets.RESET_REQUESTED.draft(
                    asked, node=name, condition="request/0", cause=fault.id
                )
            )
            self._say(scheduling.CHIPS_FREED.closing(job, Note()))
            yield self._random.uniform(90, 420)
            done = resets.ResetResult(order=request.id, devices=_CHIPS)
            self._say(resets.RESET_DONE.draft(done, node=name, cause=request.id), Role.AGENT)
            self._clear(fault)
            self._say(resets.RESET_CLOSED.closing(request, Note()))
            yield self._random.uniform(5, 60)

    def _mild(self, name: str) -> Story:
        fault = self._chip_fault(name, "80E18405", npu.Level.SUB_HEALTH, None)
        yield self._random.uniform(60, _HOUR)
        self._clear(fault)

    def _crash(self, name: str) -> Story:
        with self._job(name) as job:
            note = Note(reason="exit status 1")
            death = ranks.FTB_MPI_PROCS_DEAD.draft(
                note, node=name, job=job.job, attempt=job.attempt
            )
            self._say(death, Role.AGENT)
            self._say(scheduling.CHIPS_FREED.closing(job, Note()))
            yield self._random.uniform(30, 600)

    def _disk(self, name: str) -> Story:
        broken = node.NodeFault(
            source="kernel", component="disk/nvme0", code="disk/io-error", impact=Impact.DRAIN,
            remedy=Remedy.REPAIR, first=self._now - self._random.random(), description=_MADE_UP,
        )  # fmt: skip
        draft = node.NODE_FAULT.draft(broken, node=name, condition="kernel/disk/nvme0")
        fault = self._say(draft, Role.AGENT)
        yield self._random.uniform(1, 6) * _HOUR
        mended = node.NodeRecovery.model_validate(fault.payload)
        self._say(node.NODE_RECOVERED.closing(fault, mended), Role.AGENT)


def write_store(past: MemoryBus, data: Path) -> None:
    """Add to the store in a broker's data folder those events of the bus that it lacks."""
    data.mkdir(0o700, exist_ok=True)
    header, new = past.state.header, begin_record()
    header.public_key, header.secret_key = new.public_key, new.secret_key
    with contextlib.closing(Store(data / FILE_NAME)) as store:
        bodies = map(encode, past.events[store.load().header.head :])
        store.commit(past.state, [StoredEvent(read(each), each) for each in bodies])
