"""Runs the ranks that the built-in scheduler orders, ends those that it no longer wants, and
reports how each ended. It does nothing unless the agent has `--run-as`."""

import asyncio
import contextlib
import hashlib
import logging
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

from ftbus.events.catalog import Note
from ftbus.events.catalog.scheduling import (
    RANKS_ORDERED,
    RANKS_REPORTED,
    SCHEDULING_CLOSED,
    RankOrder,
    RankReport,
)
from ftbus.events.event import Draft, Event
from ftbus_agents.node.node import Node
from ftbus_agents.node.rankprocess import RankProcess

log = logging.getLogger(__name__)

_POLL_S = 0.05
_KEEP_LOGS_S = 7 * 86400


def attempt_folder(data: Path, job: str, attempt: str) -> Path:
    """Named by a hash, since a job's name is a user's text."""
    return data / "ranks" / hashlib.sha256(f"{job}\n{attempt}".encode()).hexdigest()[:24]


@dataclass(slots=True)
class _Attempt:
    job: str
    attempt: str
    folder: Path
    ranks: dict[int, RankProcess] = field(default_factory=dict)
    report: Event | None = None
    ordered: bool = True

    def process(self, rank: int) -> RankProcess:
        if rank not in self.ranks:
            self.ranks[rank] = RankProcess(self.folder, rank)
        return self.ranks[rank]


class Launcher:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._attempts: dict[tuple[str, str], _Attempt] = {}
        self._changed = asyncio.Event()
        node.on_bus_change.append(lambda _: self._changed.set())
        node.conditions.close_strays(RANKS_REPORTED, _closing)
        for report in node.conditions.of(RANKS_REPORTED):
            adopted = self._attempt(report)
            adopted.report = report
            for rank in report.ranks:
                adopted.process(rank)

    def _attempt(self, event: Event) -> _Attempt:
        key = event.job or "", event.attempt or ""
        if key not in self._attempts:
            self._attempts[key] = _Attempt(*key, attempt_folder(self._node.settings.data, *key))
        return self._attempts[key]

    async def run(self) -> None:
        while True:
            if self._changed.is_set() and self._node.on_bus.current:
                self._obey()
            self._changed.clear()
            running = [self._watch(attempt) for attempt in list(self._attempts.values())]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S if any(running) else None):
                    await self._changed.wait()

    def _obey(self) -> None:
        for attempt in self._attempts.values():
            attempt.ordered = False
        for event, order in self._node.open(RANKS_ORDERED):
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

    def _start(self, attempt: _Attempt, rank: int, order: RankOrder, owner: str | None) -> None:
        user = self._node.settings.run_as
        if user is None or user != owner:
            log.error("not starting rank %d of %s: it needs --run-as %s", rank, attempt.job, owner)
            attempt.process(rank).stop(time.monotonic())
            return
        try:
            attempt.process(rank).start(order.launch, self._variables(attempt, rank, order), user)
        except OSError as error:
            log.error("cannot start rank %d of %s: %s", rank, attempt.job, error)

    def _variables(self, attempt: _Attempt, rank: int, order: RankOrder) -> dict[str, str]:
        # The runtime counts chips by their logic ids, which skip no number.
        logic_ids = {chip.device: chip.logic_id for chip in self._node.chips.health.chips}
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
            "FTBUS_URL": self._node.socket.url,
            "FTBUS_JOB": attempt.job,
            "FTBUS_ATTEMPT": attempt.attempt,
            "FTBUS_DEVICES": ",".join(map(str, devices)),
        }

    def _watch(self, attempt: _Attempt) -> bool:
        """Returns whether any of its ranks still runs."""
        running = self._report(attempt, None)
        if not running and not attempt.ordered:
            if attempt.report:
                self._node.conditions.publish(_closing(attempt.report))
            del self._attempts[attempt.job, attempt.attempt]
            self._remove_old_logs(attempt.folder)
        return running

    def _report(self, attempt: _Attempt, order: Event | None) -> bool:
        """Reports news, and acknowledges an order that is new."""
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
            attempt.report = self._node.conditions.publish(draft)
        return None in statuses.values()

    def _remove_old_logs(self, just_ended: Path) -> None:
        in_use = {attempt.folder for attempt in self._attempts.values()}
        with contextlib.suppress(OSError):
            os.utime(just_ended)
            for folder in just_ended.parent.iterdir():
                if folder not in in_use and time.time() - folder.stat().st_mtime > _KEEP_LOGS_S:
                    shutil.rmtree(folder)


def _closing(report: Event) -> Draft:
    return SCHEDULING_CLOSED.closing(report, Note(reason="its order is closed"))
