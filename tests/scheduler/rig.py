"""The scheduler's pure cores on the broker's own rules and a virtual clock."""

import asyncio
import contextlib
from dataclasses import replace

from ftbus import Conflict, catalog
from ftbus.broker.memory import MemoryBus
from ftbus.events.event import Role
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.builtin import lifecycle, reports
from ftbus_agents.scheduler.builtin.accounting import ONE_QUEUE
from ftbus_agents.scheduler.builtin.layout import decode_placement
from ftbus_agents.scheduler.builtin.scheduler import BuiltinScheduler
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings

npu, scheduling, Note = catalog.npu, catalog.scheduling, catalog.Note


@contextlib.asynccontextmanager
async def in_background(work):
    running = asyncio.create_task(work)
    try:
        yield
    finally:
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running


def inventory(group=8, super_pod=None, run_as="ml", state="ready", runs_standbys=True, **labels):
    chips = [
        npu.Chip(
            device=device,
            logic_id=device,
            card=device,
            family="910B",
            super_pod=super_pod,
            reset_group=range(device - device % group, device - device % group + group),
        )
        for device in range(8)
    ]
    return npu.Inventory(
        chips=chips,
        labels=labels,
        cores=64,
        memory_mb=1024,
        runs_jobs_as=run_as,
        state=state,
        runs_standbys=runs_standbys,
    )


class World:
    """Subclasses have `core`, and `step`, which decides once and says when to wake."""

    def __init__(self):
        self.bus, self.fleet, self.now, self._told = MemoryBus(), Fleet(), 1_000_000.0, 0

    def publish(self, draft, role=Role.CONTROLLER):
        event = self.bus.publish(draft, self.now, role)
        self.fleet.apply(event)
        return event

    def close(self, opened, kind=scheduling.SCHEDULING_CLOSED):
        closing = replace(kind.closing(opened, Note()), space=opened.space)
        return self.publish(closing, Role.OPERATOR)

    def settle(self, seconds=0.0):
        """Time moves only to the moments that the core asks for, so a missed wake-up shows."""
        end = self.now + seconds
        for _ in range(500):
            for event in self.bus.events[self._told :]:
                self.core.hear(event)
            self._told = len(self.bus.events)
            busy, wake_at = self.step()
            if busy or self._told != len(self.bus.events):
                continue
            if wake_at is None or wake_at > end:
                self.now = end
                return
            self.now = wake_at
        raise AssertionError(f"it never settles: {[e.name for e in self.bus.events[-8:]]}")

    def restart(self):
        self.core, self._told = self.new_core(), 0

    def said(self, name, job=None):
        return [e for e in self.bus.events if e.name == name and job in (None, e.job)]

    def open(self, kind):
        return [each.event for each in self.fleet.all(kind)]

    def node(self, name, **settings):
        draft = npu.NPU_INVENTORY.draft(inventory(**settings), node=name, condition="inventory")
        return self.publish(draft, Role.AGENT)

    def fault(self, node, device=0, level="RestartNPU", code="80E18005", job=None, attempt=None):
        fault = npu.Fault(device=device, code=code, level=level)
        condition = f"fault/{device}/{code}/{job}/{attempt}"
        draft = npu.NPU_FAULT.draft(fault, node=node, job=job, attempt=attempt, condition=condition)
        return self.publish(draft, Role.AGENT)

    def node_fault(self, node, impact="drain", job=None, attempt=None, **fields):
        fields = {"source": "kernel", "component": "disk/nvme0", "code": "io-error", **fields}
        fault = catalog.node.NodeFault(impact=impact, **fields)
        condition = f"fault/{fault.component}/{fault.code}/{job}/{attempt}"
        kind = catalog.node.NODE_FAULT
        draft = kind.draft(fault, node=node, job=job, attempt=attempt, condition=condition)
        return self.publish(draft, Role.AGENT)

    def lose(self, node):
        draft = catalog.bus.CLIENT_LOST.draft(
            catalog.bus.Silence(silent_s=10), node=node, condition="lost"
        )
        return self.publish(draft, Role.BROKER)

    def request_reset(self, node, devices=range(8), evacuate=True):
        request = catalog.resets.ResetRequest(devices=devices, faults=(), evacuate=evacuate)
        condition = f"request/{min(devices)}"
        return self.publish(
            catalog.resets.RESET_REQUESTED.draft(request, node=node, condition=condition)
        )

    def pause(self, condition=catalog.bus.BREAKER_PAUSE):
        pause = catalog.bus.AUTOMATION_PAUSED
        return self.publish(pause.draft(catalog.bus.Pause(), condition=condition))

    def rank_says(self, kind, node, job, attempt, payload=None, **fields):
        draft = kind.draft(payload or Note(), node=node, job=job, attempt=attempt, **fields)
        return self.publish(draft, Role.AGENT)


class Builtin(World):
    """With agents that start and stop ranks at once, unless they are `silent` or `stuck`."""

    def __init__(self, nodes=0, queues=ONE_QUEUE, **settings):
        super().__init__()
        self.queues, self.silent, self.stuck = queues, set(), set()
        self.ranks = {}  # (job, attempt, node) -> rank -> status
        self.takeovers = {}  # likewise, by the standby's number
        self.core = self.new_core()
        for number in range(1, nodes + 1):
            self.node(f"n{number}", **settings)

    def new_core(self):
        return BuiltinScheduler(SchedulerSettings(), self.queues)

    def step(self, most=None):
        decision = self.core.decide(self.fleet, self.now)
        assert not decision.actions
        for draft in decision.drafts[:most]:
            with contextlib.suppress(Conflict):
                self.publish(draft)
        self._run_agents()
        return bool(decision.drafts), decision.wake_at

    def _run_agents(self):
        for order in self.fleet.all(scheduling.RANKS_ORDERED):
            event = order.event
            if event.node in self.silent:
                continue
            ranks = self.ranks.setdefault((event.job, event.attempt, event.node), {})
            for rank in order.payload.devices:
                if ranks.setdefault(rank) is None and rank in order.payload.stop:
                    ranks[rank] = None if event.node in self.stuck else 143
            condition = f"ranks/{event.job}/{event.attempt}"
            told = self.fleet.get(scheduling.RANKS_REPORTED, event.node, condition)
            finished = [rank for rank, status in ranks.items() if status == 0]
            taken = self.takeovers.get((event.job, event.attempt, event.node))
            report = scheduling.RankReport(statuses=ranks, finished=finished, takeovers=taken)
            if told is None or (told.payload, told.event.cause) != (report, event.id):
                where = event.node, event.job, event.attempt
                kind = scheduling.RANKS_REPORTED
                self.rank_says(kind, *where, report, condition=condition, cause=event.id)

    def submit(self, name, count=1, chips=1, cores=0, need=None, recover=None, **settings):
        each = scheduling.Resources(chips=chips, cores=cores)
        need = scheduling.Need(count=count, each=each, **(need or {}))
        launch = scheduling.Launch(command=["train"], recover=recover)
        return self.create(name, need=need, launch=launch, **settings)

    def create(self, name, **settings):
        submission = scheduling.Submission(**settings)
        draft = scheduling.JOB_SUBMITTED.draft(submission, job=name, condition=f"job/{name}")
        return self.publish(draft, Role.OPERATOR)

    def kill(self, submitted):
        self.publish(lifecycle.stop_draft(submitted, scheduling.Outcome(state="killed")))

    def exit(self, job, status=0, on=None):
        for (name, _, node), ranks in self.ranks.items():
            if name == job and on in (None, node) and node not in self.silent:
                ranks.update({rank: status for rank, was in ranks.items() if was is None})

    def job(self, name):
        return next((each for each in reports.job_reports(self.fleet) if each.name == name), None)

    def running(self):
        return [each.name for each in reports.job_reports(self.fleet) if each.state == "running"]

    def chips(self, job):
        started = scheduling.JOB_STARTED.read(self.said("JOB_STARTED", job)[-1])
        return {
            node: sorted(chips) for node, chips in decode_placement(started.placement).chips.items()
        }

    def outcome(self, job):
        return scheduling.JOB_FINISHED.read(self.said("JOB_FINISHED", job)[-1])
