"""A lasting hold on the driver, over workers that come and go.

Each call has a subject: a chip's slot, or a topic such as "subscribe". A subject that cost a
worker is a suspect. It is tried again only after a growing wait, and never while that worker
still exists. So one bad chip takes neither all the time nor more than one stuck process.
"""

import asyncio
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from time import monotonic
from typing import Any

from ftbus.backoff import Backoff
from ftbus_agents.npu.driver.crosscheck import CrossCheck
from ftbus_agents.npu.driver.interface import (
    RESET_CALL_LIMIT_S,
    Absent,
    DriverError,
    Facts,
    Slot,
)
from ftbus_agents.npu.driver.outbox import Callback
from ftbus_agents.npu.driver.reporter import Reporter
from ftbus_agents.npu.driver.roster import Roster, Seat
from ftbus_agents.npu.driver.sources import Source
from ftbus_agents.npu.driver.workers import Worker, WorkerLost, Workers
from ftbus_agents.npu.observations import (
    Alarm,
    Assertion,
    ChipsFound,
    Dropped,
    Observation,
    Reading,
)

_LONGEST_RETRY_S = 60
_LONGEST_SUSPICION_S = 300
_ASSERTIONS = {assertion.value: assertion for assertion in Assertion}


class Session:
    """Hold `turn` around every async method. They raise DriverError."""

    def __init__(
        self,
        source: Source,
        observe: Callable[[Observation], None],
        poll_s: float,
        call_timeout_s: float,
    ) -> None:
        self.turn = asyncio.Lock()
        self.wake = asyncio.Event()  # asks for a poll now
        self.report = Reporter(observe)
        self.roster = Roster()
        self.check = CrossCheck()
        self.workers = Workers(source, self._on_callback, self.wake.set)
        self._timeout_s = call_timeout_s
        self._worker: Worker | None = None
        self._closed: DriverError | None = None
        self._open_error = DriverError("open", "not yet tried")
        self._has_callbacks: bool | None = None  # None: this worker has not asked
        self._count: int | None = None
        self._suspects: dict[Hashable, tuple[Backoff, DriverError]] = {}
        self._reopen = Backoff(poll_s, _LONGEST_RETRY_S)
        self._resubscribe = Backoff(poll_s, _LONGEST_RETRY_S)
        self._rescan = Backoff(poll_s, _LONGEST_RETRY_S)
        self._deaf = False
        self._roster_changed = False

    async def close(self, reason: str, patience_s: float) -> list[int]:
        """End every worker, and start none until `reopen`. Returns the pids of any that remain."""
        self._closed, self._worker = DriverError("open", reason), None
        return await self.workers.end_all(patience_s)

    def reopen(self) -> None:
        self._closed = None
        self._suspects.clear()
        for backoff in (self._reopen, self._resubscribe, self._rescan):
            backoff.clear()
        self.report.start_over()

    async def prepare(self) -> Worker:
        """A worker that knows its chips and listens for callbacks, as far as it can."""
        while True:
            worker = await self._connect()
            with suppress(WorkerLost):  # its subject is now a suspect, so the next turn skips it
                seats = self.roster.seats.values()
                for seat in [s for s in seats if s.stale and s.slot not in self._suspects]:
                    await self._describe(worker, seat)
                if self._roster_changed:
                    self._announce()
                await self._subscribe(worker)
                self.report.driver_state()
                return worker

    async def _connect(self) -> Worker:
        if self._closed:
            raise self._closed.with_traceback(None)
        if (worker := self._worker) and worker.ended_at is None:
            return worker
        self._worker = None
        may_retry = self._reopen.is_due(monotonic())
        if worker and worker.busy_with is None:  # no call is to blame
            self._cannot_open(DriverError("worker", "the worker died between calls"))
        if not may_retry:
            raise self._open_error.with_traceback(None)
        try:
            return self._adopt(await self.workers.start(self._timeout_s))
        except DriverError as error:
            self._cannot_open(error)
            raise

    def _cannot_open(self, error: DriverError) -> None:
        self._open_error = error
        self._reopen.failed(monotonic())
        if not self._closed:
            self.report.trouble("open", error)

    def _adopt(self, worker: Worker) -> Worker:
        if self._closed:  # while it was starting
            worker.end()
            raise self._closed.with_traceback(None)
        if self._worker:
            self._worker.end()
        self._worker, self._has_callbacks, self._deaf = worker, None, False
        self.roster.relist(worker.slots, keep=self.report.resetting)
        self._roster_changed = True
        self.check.restart()
        self.report.mended("open")
        self.wake.set()  # callbacks may have been lost in between
        return worker

    async def renew(self, *, only_for_new_chips: bool = False) -> None:
        """Move to a fresh worker, if one starts. Only a new process can list or subscribe anew."""
        current = await self._connect()
        try:
            fresh = await self.workers.start(self._timeout_s)
        except DriverError:
            return
        if only_for_new_chips and set(fresh.slots) <= set(current.slots):
            fresh.end()
        else:
            self._adopt(fresh)
            await self.prepare()

    async def _call(self, worker: Worker, subject: Hashable, method: str, *arguments: Any) -> Any:
        try:
            return await worker.call(subject, self._timeout_s, method, *arguments)
        except WorkerLost as error:
            backoff = Backoff(self._timeout_s, _LONGEST_SUSPICION_S)
            backoff, _ = self._suspects.get(subject, (backoff, error))
            backoff.failed(monotonic())
            self._suspects[subject] = backoff, error
            if isinstance(subject, Slot) and (seat := self.roster.seats.get(subject)):
                self._blame(seat, error)
            raise

    def _excuse(self, subject: Hashable) -> DriverError | None:
        """Why the subject is not to be tried now."""
        backoff, error = self._suspects.get(subject, (None, None))
        if self.workers.stuck_on(subject):
            return error or DriverError("worker", "an earlier call is stuck in the driver")
        return error if backoff and not backoff.is_due(monotonic()) else None

    def begin_reset(self, group: Collection[int]) -> None:
        """From here on, the group's silence is our own doing, and its past is forgiven."""
        self.report.resetting.update(group)
        self.report.booting.update(group)
        for seat in self.roster.seats.values():
            if seat.device is not None and seat.device in group:
                self.check.forget(seat.device)
                self._suspects.pop(seat.slot, None)

    def end_reset(self, group: Collection[int]) -> None:
        self.report.resetting.difference_update(group)
        self.report.booting.difference_update(group)
        self.roster.remove_unlisted(keep=self.report.resetting)
        self._roster_changed = True
        self.wake.set()

    async def look_for_returning_chips(self) -> None:
        """A worker that started while a chip was away will never see it."""
        self._reopen.clear()
        await self.renew(only_for_new_chips=True)

    def _blame(self, seat: Seat, error: DriverError) -> None:
        if not self._closed and seat.device is not None and seat.device in self.report.chips:
            self.report.chip_failed(seat.device, error)

    async def _describe(self, worker: Worker, seat: Seat) -> None:
        """What cannot be read now stays as it was."""
        self._roster_changed = True
        try:
            device = await self._call(worker, seat.slot, "physical_id", seat.slot)
            self.roster.identify(seat, device)
            seat.facts |= await self._call(worker, seat.slot, "describe", seat.slot)
            seat.error = None
        except DriverError as error:
            seat.error = error
            if isinstance(error, WorkerLost):
                raise
        seat.stale = False

    def _announce(self) -> None:
        self._roster_changed = False
        self.report.inventory(ChipsFound(self.roster.chips(), self.roster.unidentified()))
        self.report.mended("inventory")
        for seat in self.roster.nameless():
            if error := seat.error:
                reason = f"{error.reason}, on card {seat.slot.card}"
                self.report.trouble("inventory", DriverError(error.call, reason))
                break

    async def _subscribe(self, worker: Worker) -> None:
        if self._has_callbacks is not None or self._excuse("subscribe"):
            return
        try:
            self._has_callbacks = await self._call(worker, "subscribe", "subscribe")
        except DriverError as error:
            self._has_callbacks = False
            self._lose_callbacks(error)
            if isinstance(error, WorkerLost):
                raise
        else:
            self.check.restart()
            self._suspects.pop("subscribe", None)
            self.report.mended("callbacks")

    def _lose_callbacks(self, error: DriverError) -> None:
        self._deaf = True
        self._resubscribe.failed(monotonic())
        self.report.trouble("callbacks", error)

    def _on_callback(self, callback: Callback) -> None:
        device = self.roster.device_at(callback.logic_id)
        assertion = _ASSERTIONS.get(callback.assertion)
        if device is None or assertion is None:
            return  # if it matters, a poll will find it
        alarm = Alarm(
            device, callback.code, assertion, callback.severity,
            callback.description, callback.received, callback.count,
        )  # fmt: skip
        self.check.heard(alarm)
        self.report.chip(alarm)

    async def mend_callbacks(self) -> None:
        silent = self.check.silently_changed(monotonic())
        if self._has_callbacks and not self._deaf and silent is not None:
            reason = f"callbacks have stopped: none told of a change on device {silent}"
            self._lose_callbacks(DriverError("dcmi_subscribe_fault_event", reason))
        if self._deaf and self._resubscribe.is_due(monotonic()):
            await self.renew()
            if self._deaf and self._resubscribe.is_due(monotonic()):
                self._resubscribe.failed(monotonic())

    async def look_for_new_chips(self) -> None:
        worker, count = await self.prepare(), None
        if not self._excuse("count"):
            count = await self._call(worker, "count", "count")
        if count != self._count:
            self._count = count
            self._rescan.clear()
        # A dropped chip may come back under other ids.
        in_doubt = count != len(worker.slots) or any(s.dropped for s in self.roster.seats.values())
        if in_doubt and self._rescan.is_due(monotonic()):
            self._rescan.failed(monotonic())
            await self.renew(only_for_new_chips=True)

    async def _reach(self, seat: Seat) -> Worker:
        worker = await self.prepare()
        if not seat.listed:
            raise DriverError("dcmi_get_card_list", "the driver does not list the chip")
        if excuse := self._excuse(seat.slot):
            raise excuse.with_traceback(None)
        if seat.stale or seat.device not in self.report.chips:
            await self._describe(worker, seat)
            self._announce()
        return worker

    async def find(self, device: int) -> tuple[Worker, Seat]:
        await self.prepare()
        if seat := self.roster.seat_of(device):
            worker = await self._reach(seat)
            if seat.device == device:
                return worker, seat
        raise DriverError("dcmi_get_card_list", "the driver does not list the chip")

    async def ask(self, method: str, device: int, *arguments: object) -> Any:
        """Call a method of `interface.Driver` that takes a slot first."""
        worker, seat = await self.find(device)
        return await self._call(worker, seat.slot, method, seat.slot, *arguments)

    async def holding_pids(self, device: int) -> list[int]:
        """Our own worker is left out: it is the one that would make the reset call."""
        worker, seat = await self.find(device)
        pids = await self._call(worker, seat.slot, "processes", seat.slot)
        return [pid for pid in pids if pid != worker.pid]

    async def send_reset(self, worker: Worker, method: str, slot: Slot) -> None:
        await worker.call("reset", RESET_CALL_LIMIT_S, method, slot)

    async def poll(self, seat: Seat | None) -> None:
        """Report what a chip says, or that it cannot be read. One in mid-reset is left alone."""
        if seat and seat.device not in self.report.resetting:
            try:
                await self.read(seat)
            except DriverError as error:
                self._blame(seat, error)

    async def read(self, seat: Seat) -> Reading | Dropped | None:
        """Read one chip and report it. None if it cannot even be named."""
        worker = await self._reach(seat)
        if (device := seat.device) is None or device not in self.report.chips:
            return None
        self.check.begin_poll(device)
        status = await self._call(worker, seat.slot, "read", seat.slot)
        news: Reading | Dropped
        if isinstance(status, Absent):
            self.check.forget(device)
            seat.dropped, news = True, Dropped(device, status.reason)
        else:
            if swapped := status.die_id not in (None, seat.facts.get("die_id")):
                self.check.forget(device)
                seat.facts |= Facts(die_id=status.die_id)
            if swapped or seat.dropped or seat.error:
                await self._describe(worker, seat)
                self._announce()
            news = self.check.end_poll(Reading(device, status.health, status.codes), monotonic())
            seat.dropped, seat.codes = False, frozenset(news.codes)
        self._suspects.pop(seat.slot, None)
        self.report.chip(news)
        return news
