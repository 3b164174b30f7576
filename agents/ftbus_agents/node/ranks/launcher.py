"""Starts and stops the ranks of the built-in scheduler, and reports how each one ended.

The scheduler keeps one RANKS_ORDERED condition open for each attempt that has ranks on this node.
The launcher answers with a RANKS_REPORTED condition, which holds each rank's exit status, and
closes it once the order is closed and the ranks are gone. It starts nothing without `--run-as`.

An order that vanishes with its log, in a restore or a wipe, has not been closed. Its ranks run on,
and `remembered.py` has the scheduler adopt them.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from ftbus import Change
from ftbus.client.spool import Spool
from ftbus.events.catalog import Note, scheduling
from ftbus.events.catalog.scheduling import (
    RANKS_ORDERED,
    RANKS_REPORTED,
    OrderClosed,
    RankOrder,
    RankReport,
    Takeover,
)
from ftbus.events.event import Draft, Event
from ftbus.limits import RANKS, RANKS_PER_NODE
from ftbus_agents.node.bindings import ListChips
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.conditions import OwnConditions
from ftbus_agents.node.ranks.boundrank import BoundRank
from ftbus_agents.node.ranks.process import RankProcess
from ftbus_agents.node.ranks.remembered import OrderSync, SavedOrder, load_order
from ftbus_agents.node.ranks.unwritable import UnwritableWatch
from ftbus_agents.node.settings import AgentSettings

log = logging.getLogger(__name__)

_RANKS = "ranks"
_POLL_S = 0.05
_KEEP_LOGS_S = 7 * 86400


def attempt_folder(data: Path, job: str, attempt: str) -> Path:
    """Return the folder of an attempt's logs. Its name is a hash, as a job's may be any text."""
    return data / _RANKS / hashlib.sha256(f"{job}\n{attempt}".encode()).hexdigest()[:24]


@dataclass(slots=True)
class _NodeAttempt:
    """An attempt's processes on this node, its order, and the last report of them."""

    job: str
    attempt: str
    folder: Path
    saved: SavedOrder | None  # as on disk, unless that is full
    ranks: dict[int, RankProcess] = field(default_factory=dict)
    report: Event | None = None
    order_id: str | None = None  # of the event that `saved` was last updated from
    ordered: bool = True  # its order is open on the bus
    takeovers: dict[int, Takeover] = field(default_factory=dict)  # by the standby's number

    def process(self, rank: int) -> RankProcess:
        if rank not in self.ranks:
            self.ranks[rank] = RankProcess(self.folder, rank)
        return self.ranks[rank]

    def stop(self) -> None:
        for process in self.ranks.values():
            process.stop(time.monotonic())

    def poll(self) -> dict[int, int | None]:
        return {rank: each.poll(time.monotonic()) for rank, each in self.ranks.items()}


@dataclass(eq=False)
class RankLauncher:
    """Owns the attempts that have ranks here. After a restart, its reports say which those are."""

    settings: AgentSettings
    bus: BusView
    spool: Spool
    conditions: OwnConditions
    list_chips: ListChips
    socket_url: str
    on_synced: Callable[[str], None]  # see `OrderSync`

    def __post_init__(self) -> None:
        self._attempts: dict[tuple[str, str], _NodeAttempt] = {}
        self._changed = asyncio.Event()
        folder = self.settings.data / _RANKS
        self._disk = UnwritableWatch(folder, self.conditions)
        self._sync = OrderSync(
            folder, self.bus, self.spool, self.conditions, self._resume, self.on_synced
        )
        for report in self.conditions.of(RANKS_REPORTED):
            # This goes out ahead of any fault, which would else move a job that has finished.
            self._report(self._attempt(report.job, report.attempt, report), None)

    def bus_changed(self, changes: Iterable[Change]) -> None:
        for change in changes:
            attempt = self._attempts.get((change.event.job or "", change.event.attempt or ""))
            was_order = change.previous is not None and RANKS_ORDERED.matches(change.previous)
            if attempt and was_order and scheduling.SCHEDULING_CLOSED.matches(change.event):
                with contextlib.suppress(ValidationError):
                    self._note_end(attempt, OrderClosed.model_validate(change.event.payload).end)
        self._changed.set()
        self._sync.bus_changed()

    def note_takeover(self, standby: BoundRank, rank: int) -> None:
        """Report that a standby has become this rank, so that its exit status counts as such."""
        attempt = self._attempts.get((standby.job, standby.attempt or ""))
        if attempt and standby.rank is not None and standby.rank in attempt.ranks:
            attempt.takeovers[standby.rank] = Takeover(rank=rank, time=self.bus.connection.now())
            self._report(attempt, None)

    def close_stray(self, event: Event) -> Draft | None:
        """Close a report of an attempt that this agent no longer knows, or an outdated page."""
        if RANKS_REPORTED.matches(event):
            return _closing(event)
        return self._disk.close_stray(event)

    def _attempt(
        self, job: str | None, name: str | None, report: Event | None = None
    ) -> _NodeAttempt:
        """Return the attempt. One that is not in memory may have files from an earlier time."""
        key = job or "", name or ""
        if key not in self._attempts:
            folder = attempt_folder(self.settings.data, *key)
            attempt = _NodeAttempt(*key, folder, load_order(folder), report=report)
            order = attempt.saved.order if attempt.saved else None
            finished = report.payload.get("finished", ()) if report else ()
            for rank in report.ranks if report else order.devices if order else ():
                was_stopped = order is not None and bool(order.end or rank in order.stop)
                attempt.process(rank).maybe_signalled = was_stopped and rank not in finished
            if report and (reported := RANKS_REPORTED.read(report)):
                attempt.takeovers = dict(reported.takeovers or {})
            self._attempts[key] = attempt
        return self._attempts[key]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self.settings.run_as is None:
                self._disk.close_page()
            else:
                tasks.create_task(self._disk.run())
                tasks.create_task(self._sync.run())
            while True:
                if self._changed.is_set() and self.bus.watch.current:
                    self._follow_orders()
                self._changed.clear()
                running = [self._poll(attempt) for attempt in list(self._attempts.values())]
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_S if any(running) else None):
                        await self._changed.wait()

    def _follow_orders(self) -> None:
        """Start the ranks that an open order lists, and stop those that none wants any more."""
        for attempt in self._attempts.values():
            attempt.ordered = False
        orders = [
            (self._attempt(e.job, e.attempt), e, o)
            for e, o in self.bus.open(RANKS_ORDERED)
            if _can_be_reported(e, o)
        ]
        for attempt, event, order in orders:
            attempt.ordered = True
            self._save_order(attempt, event, order)
        for attempt, event, order in orders:
            for rank in order.devices:
                if rank in order.stop:
                    attempt.process(rank).stop(time.monotonic())
                elif not attempt.process(rank).started:
                    self._start(attempt, rank, order, event.owner)
            self._report(attempt, event)
        for attempt in self._attempts.values():
            if not attempt.ordered and not self._is_left_behind(attempt):
                if None in attempt.poll().values():  # the node was forgotten
                    self._note_end(attempt, "moved")
                attempt.stop()
            elif attempt.saved and attempt.saved.order.end:  # whatever a restored order says
                attempt.stop()

    def _is_left_behind(self, attempt: _NodeAttempt) -> bool:
        """Whether the attempt's order was lost with an earlier log. Its ranks then run on."""
        return attempt.saved is not None and attempt.saved.log != self.bus.log_id

    def _resume(self, saved: SavedOrder, job_is_over: bool) -> tuple[SavedOrder, bool]:
        """Take up an order that was never closed; see `OrderSync.resume`."""
        attempt = self._attempt(saved.job, saved.attempt)
        if job_is_over:
            self._update(attempt, log=self.bus.log_id)
        self._changed.set()
        return attempt.saved or saved, None in attempt.poll().values()

    def _save_order(self, attempt: _NodeAttempt, event: Event, order: RankOrder) -> None:
        """Save an order before it is obeyed. An older one, from a backup, undoes nothing."""
        if attempt.order_id == event.id and not self._is_left_behind(attempt):
            return
        attempt.order_id = event.id
        if old := attempt.saved:
            stop = tuple(sorted({*old.order.stop, *order.stop}))
            kept = {"job": order.job or old.order.job, "end": _later(old.order.end, order.end)}
            order = order.model_copy(update={"stop": stop, **kept})
        else:
            names = {"job": attempt.job, "attempt": attempt.attempt, "owner": event.owner}
            times = {"ordered_at": event.stored.timestamp(), "log": None}
            attempt.saved = SavedOrder.model_validate({"order": order, **names, **times})
        self._update(attempt, order=order, log=self.bus.log_id)

    def _note_end(self, attempt: _NodeAttempt, end: scheduling.AttemptEnd | None) -> None:
        if (
            attempt.saved
            and (end := _later(attempt.saved.order.end, end)) != attempt.saved.order.end
        ):
            self._update(attempt, order=attempt.saved.order.model_copy(update={"end": end}))

    def _update(self, attempt: _NodeAttempt, **fields: object) -> None:
        if attempt.saved and self.settings.run_as is not None:
            attempt.saved = attempt.saved.model_copy(update=fields)
            try:
                attempt.saved.save(attempt.folder)
            except OSError as error:
                self._disk.failed(error)
        else:
            attempt.saved = None

    def _start(self, attempt: _NodeAttempt, rank: int, order: RankOrder, owner: str | None) -> None:
        user, process = self.settings.run_as, attempt.process(rank)
        if user is None or user != owner:
            log.error("not starting rank %d of %s: it needs --run-as %s", rank, attempt.job, owner)
            process.stop(time.monotonic())
        elif obstacle := self._obstacle(order, rank):
            log.warning("not starting rank %d of %s: %s", rank, attempt.job, obstacle)
            process.decline()
        else:
            try:
                process.start(order.launch, self._environment(attempt, rank, order), user)
            except OSError as error:
                self._disk.failed(error)

    def _obstacle(self, order: RankOrder, rank: int) -> str | None:
        """Say why the rank must not start here, for a reason that the scheduler did not know."""
        if self._disk.page:
            return "its exit status could not be recorded"
        if order.log not in (None, self.bus.log_id):
            return "its order is from before a restore, and may have been carried out"
        for other in self._attempts.values():
            if other.saved and not other.ordered and self._is_left_behind(other):
                devices = other.saved.order.devices
                running = (devices.get(at, ()) for at, end in other.poll().items() if end is None)
                if any(set(chips) & set(order.devices[rank]) for chips in running):
                    return f"{other.job} has had its chips since before a restore"
        return None

    def _environment(self, attempt: _NodeAttempt, rank: int, order: RankOrder) -> dict[str, str]:
        """Return the variables that tell a rank its place in the job, and its chips."""
        # The runtime counts chips by their logic ids, which skip no number.
        logic_ids = {chip.device: chip.logic_id for chip in self.list_chips()}
        devices = order.devices[rank]
        # As under torchrun, a rank sees all that the job has here, and LOCAL_RANK picks its own.
        # Standbys come and go one by one, so each sees only its own chips.
        first = sorted(each for each in order.devices if each < order.world_size)
        local = first if rank in first else [rank]
        visible = [logic_ids.get(each, each) for at in local for each in order.devices[at]]
        place = {
            "RANK": str(rank),
            "WORLD_SIZE": str(order.world_size),
            "LOCAL_RANK": str(local.index(rank)),
        }
        return {
            **place,
            **{f"FTBUS_{name}": value for name, value in place.items()},
            "LOCAL_WORLD_SIZE": str(len(local)),
            "MASTER_ADDR": order.address,
            "MASTER_PORT": str(order.port),
            "ASCEND_RT_VISIBLE_DEVICES": ",".join(map(str, sorted(visible))),
            "FTBUS_URL": self.socket_url,
            "FTBUS_JOB": attempt.job,
            "FTBUS_ATTEMPT": attempt.attempt,
            "FTBUS_DEVICES": ",".join(map(str, devices)),
        }

    def _poll(self, attempt: _NodeAttempt) -> bool:
        """Report on an attempt, and forget it once it is over. Return whether a rank still runs."""
        running = self._report(attempt, None)
        if not running and not attempt.ordered:
            if attempt.report:
                self.conditions.publish(_closing(attempt.report))
            if not self._is_left_behind(attempt):
                self._update(attempt, closed=True)
            del self._attempts[attempt.job, attempt.attempt]
            self._remove_old_logs(attempt.folder)
        return running

    def _report(self, attempt: _NodeAttempt, order: Event | None) -> bool:
        """Publish new statuses, or acknowledge a new order. Return whether a rank still runs."""
        statuses, last = attempt.poll(), attempt.report
        finished = tuple(rank for rank, each in attempt.ranks.items() if each.finished)
        draft = RANKS_REPORTED.draft(
            RankReport(statuses=statuses, finished=finished, takeovers=attempt.takeovers or None),
            job=attempt.job,
            attempt=attempt.attempt,
            ranks=list(statuses),
            owner=order.owner if order else (last.owner if last else None),
            condition=f"ranks/{attempt.job}/{attempt.attempt}",
            cause=order.id if order else (last.cause if last else None),
        )
        if last is None or (last.payload, last.cause) != (draft.payload, draft.cause):
            attempt.report = self.conditions.publish(draft)
        return None in statuses.values()

    def _remove_old_logs(self, just_ended: Path) -> None:
        in_use = {attempt.folder for attempt in self._attempts.values()}
        with contextlib.suppress(OSError):
            os.utime(just_ended)
            for folder in just_ended.parent.iterdir():
                if folder not in in_use and time.time() - folder.stat().st_mtime > _KEEP_LOGS_S:
                    shutil.rmtree(folder)


def _later(
    old: scheduling.AttemptEnd | None, new: scheduling.AttemptEnd | None
) -> scheduling.AttemptEnd | None:
    """Return the end that says more. A job's outcome is final, and may follow a move."""
    return old if isinstance(old, scheduling.Outcome) else new or old


def _can_be_reported(event: Event, order: RankOrder) -> bool:
    """Whether a report on these ranks would be a valid event. No other order is obeyed."""
    ranks = order.devices.keys()
    in_range = len(ranks) <= RANKS_PER_NODE and all(0 <= rank < RANKS for rank in ranks)
    return bool(event.job and event.attempt) and in_range


def _closing(report: Event) -> Draft:
    return scheduling.SCHEDULING_CLOSED.closing(report, Note(reason="its order is closed"))
