"""Starts and stops the ranks of the built-in scheduler, and reports how each one ended.

The scheduler keeps one RANKS_ORDERED condition open for each attempt that has ranks on this node.
The launcher answers with a RANKS_REPORTED condition, which holds each rank's exit status, and
closes it once the order is closed and the ranks are gone. It starts nothing without `--run-as`.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

from ftbus.events.catalog import Note, scheduling
from ftbus.events.catalog.scheduling import RANKS_ORDERED, RANKS_REPORTED, RankOrder, RankReport
from ftbus.events.event import Draft, Event
from ftbus_agents.node.bindings import ListChips
from ftbus_agents.node.busview import BusView
from ftbus_agents.node.conditions import OwnConditions
from ftbus_agents.node.ranks.process import RankProcess
from ftbus_agents.node.settings import AgentSettings

log = logging.getLogger(__name__)

_POLL_S = 0.05
_KEEP_LOGS_S = 7 * 86400


def attempt_folder(data: Path, job: str, attempt: str) -> Path:
    """Return the folder of an attempt's logs. Its name is a hash, as a job's may be any text."""
    return data / "ranks" / hashlib.sha256(f"{job}\n{attempt}".encode()).hexdigest()[:24]


@dataclass(slots=True)
class _NodeAttempt:
    """An attempt's processes on this node, and the last report of them."""

    job: str
    attempt: str
    folder: Path
    ranks: dict[int, RankProcess] = field(default_factory=dict)
    report: Event | None = None
    ordered: bool = True  # its order is still open

    def process(self, rank: int) -> RankProcess:
        if rank not in self.ranks:
            self.ranks[rank] = RankProcess(self.folder, rank)
        return self.ranks[rank]


@dataclass(eq=False)
class RankLauncher:
    """Owns the attempts that have ranks here. After a restart, its reports say which those are."""

    settings: AgentSettings
    bus: BusView
    conditions: OwnConditions
    list_chips: ListChips
    socket_url: str

    def __post_init__(self) -> None:
        self._attempts: dict[tuple[str, str], _NodeAttempt] = {}
        self._changed = asyncio.Event()
        for report in self.conditions.of(RANKS_REPORTED):
            adopted = self._attempt(report)
            adopted.report = report
            adopted.ranks = {rank: RankProcess(adopted.folder, rank) for rank in report.ranks}

    def bus_changed(self) -> None:
        self._changed.set()

    def close_stray(self, event: Event) -> Draft | None:
        """Close a report of an attempt that this agent no longer knows."""
        return _closing(event) if RANKS_REPORTED.matches(event) else None

    def _attempt(self, event: Event) -> _NodeAttempt:
        key = event.job or "", event.attempt or ""
        if key not in self._attempts:
            self._attempts[key] = _NodeAttempt(*key, attempt_folder(self.settings.data, *key))
        return self._attempts[key]

    async def run(self) -> None:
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
        for event, order in self.bus.open(RANKS_ORDERED):
            attempt = self._attempt(event)
            attempt.ordered = True
            for rank in order.devices:
                if rank in order.stop:
                    attempt.process(rank).stop(time.monotonic())
                elif not attempt.process(rank).started:
                    self._start(attempt, rank, order, event.owner)
            self._report(attempt, event)
        for attempt in self._attempts.values():
            for process in () if attempt.ordered else attempt.ranks.values():
                process.stop(time.monotonic())

    def _start(self, attempt: _NodeAttempt, rank: int, order: RankOrder, owner: str | None) -> None:
        user = self.settings.run_as
        if user is None or user != owner:
            log.error("not starting rank %d of %s: it needs --run-as %s", rank, attempt.job, owner)
            attempt.process(rank).stop(time.monotonic())
            return
        try:
            attempt.process(rank).start(order.launch, self._environment(attempt, rank, order), user)
        except OSError as error:
            log.error("cannot start rank %d of %s: %s", rank, attempt.job, error)

    def _environment(self, attempt: _NodeAttempt, rank: int, order: RankOrder) -> dict[str, str]:
        """Return the variables that tell a rank its place in the job, and its chips."""
        # The runtime counts chips by their logic ids, which skip no number.
        logic_ids = {chip.device: chip.logic_id for chip in self.list_chips()}
        devices = order.devices[rank]
        # As under torchrun, a rank sees all that the job has here, and LOCAL_RANK picks its own.
        visible = [logic_ids.get(each, each) for chips in order.devices.values() for each in chips]
        place = {
            "RANK": str(rank),
            "WORLD_SIZE": str(order.world_size),
            "LOCAL_RANK": str(sorted(order.devices).index(rank)),
        }
        return {
            **place,
            **{f"FTBUS_{name}": value for name, value in place.items()},
            "LOCAL_WORLD_SIZE": str(len(order.devices)),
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
            del self._attempts[attempt.job, attempt.attempt]
            self._remove_old_logs(attempt.folder)
        return running

    def _report(self, attempt: _NodeAttempt, order: Event | None) -> bool:
        """Publish new statuses, or acknowledge a new order. Return whether a rank still runs."""
        statuses = {rank: each.poll(time.monotonic()) for rank, each in attempt.ranks.items()}
        last = attempt.report
        draft = RANKS_REPORTED.draft(
            RankReport(statuses=statuses),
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


def _closing(report: Event) -> Draft:
    return scheduling.SCHEDULING_CLOSED.closing(report, Note(reason="its order is closed"))
