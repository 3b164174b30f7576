"""Keeps the driver usable while its workers hang, crash and are replaced.

Each call has a target: a chip's address, or an operation such as "subscribe". When a call costs a
worker, its target is skipped for a wait that grows, and for as long as that worker's process
exists. So one bad chip can neither take all the time nor leave more than one stuck process.
"""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from ftbus.backoff import Backoff
from ftbus_agents.npu.driver.config import DriverConfig
from ftbus_agents.npu.driver.interface import (
    NOT_LISTED,
    ChipAbsent,
    ChipAddress,
    Driver,
    DriverError,
)
from ftbus_agents.npu.driver.inventory import ChipRecord, ChipTable
from ftbus_agents.npu.driver.messages import SUBSCRIBE, Args, CallTarget, DriverCall, T, call_of
from ftbus_agents.npu.driver.reporter import ObservationReporter
from ftbus_agents.npu.driver.supervisor import WorkerLost, WorkerProcess, WorkerSupervisor
from ftbus_agents.npu.observations import Dropped, Observation, Reading

_LONGEST_RETRY_S = 60
_LONGEST_SKIP_S = 300
_STUCK = "an earlier call is stuck in the driver"


class _FailedCall(NamedTuple):
    """A call about some target hung or crashed, and `retry` says when to try that target again."""

    retry: Backoff
    error: DriverError


class DriverSession:
    """Makes driver calls through the current worker, and starts another when that one is lost.

    It owns what must outlast a worker: the table of chips, the reporter, and when to retry whatever
    has failed. The caller holds `lock` around each async method but `close`. Those methods raise
    DriverError.
    """

    def __init__(
        self,
        config: DriverConfig,
        observe: Callable[[Observation], None],
        poll_s: float,
        call_timeout_s: float,
    ) -> None:
        self.lock = asyncio.Lock()
        self.poll_now = asyncio.Event()  # cuts short the monitor's wait for its next poll
        self.table = ChipTable()
        self.reporter = ObservationReporter(self.table, observe)
        self._cross_check = self.reporter.cross_check
        self.supervisor = WorkerSupervisor(config, self.reporter.on_fault_event, self.poll_now.set)
        self._timeout_s = call_timeout_s
        self._worker: WorkerProcess | None = None
        self._closed: DriverError | None = None  # while closed, the error that every call gets
        self._open_error = DriverError("open", "not yet tried")
        self._has_callbacks: bool | None = None  # None until the current worker has subscribed
        self._count: int | None = None  # how many chips the host had at the last poll
        self._failed_calls: dict[CallTarget, _FailedCall] = {}
        self._open_retry = Backoff(poll_s, _LONGEST_RETRY_S)
        self._subscribe_retry = Backoff(poll_s, _LONGEST_RETRY_S)
        self._rescan_retry = Backoff(poll_s, _LONGEST_RETRY_S)
        self._callbacks_broken = False
        self._table_changed = False

    async def close(self, reason: str, timeout_s: float) -> list[int]:
        """End every worker, and start none until `reopen`. Return the pids of any that remain."""
        self._closed, self._worker = DriverError("open", reason), None
        return await self.supervisor.end_all(timeout_s)

    def reopen(self) -> None:
        """Allow workers again after `close`, with all earlier failures forgotten."""
        self._closed = None
        self._failed_calls.clear()
        for backoff in (self._open_retry, self._subscribe_retry, self._rescan_retry):
            backoff.clear()
        self.reporter.start_over()

    async def prepare(self) -> WorkerProcess:
        """Return a worker that has described its chips and subscribed, as far as it could."""
        while True:
            worker = await self._ensure_worker()
            # A call that loses the worker is noted as failed, so the next round skips its target.
            with suppress(WorkerLost):
                stale = [record for record in self.table.records.values() if record.stale]
                for record in [each for each in stale if each.address not in self._failed_calls]:
                    await self._describe(worker, record)
                if self._table_changed:
                    self._report_inventory()
                await self._subscribe(worker)
                self.reporter.report_driver_state()
                return worker

    async def _ensure_worker(self) -> WorkerProcess:
        """Return the current worker, or start one if it has ended and a retry is due."""
        if self._closed:
            raise self._closed.with_traceback(None)
        if (worker := self._worker) and worker.ended_at is None:
            return worker
        self._worker = None
        may_retry = self._open_retry.is_due(monotonic())
        if worker and worker.busy_with is None:  # no call is to blame
            self._note_open_failure(DriverError("worker", "the worker died between calls"))
        if not may_retry:
            raise self._open_error.with_traceback(None)
        try:
            return self._switch_to(await self.supervisor.start(self._timeout_s))
        except DriverError as error:
            self._note_open_failure(error)
            raise

    def _note_open_failure(self, error: DriverError) -> None:
        self._open_error = error
        self._open_retry.failed(monotonic())
        if not self._closed:
            self.reporter.driver_failed("open", error)

    def _switch_to(self, worker: WorkerProcess) -> WorkerProcess:
        """Make this the current worker, and end the one before it."""
        if self._closed:  # the session was closed while this worker was starting
            worker.end()
            raise self._closed.with_traceback(None)
        if self._worker:
            self._worker.end()
        self._worker, self._has_callbacks, self._callbacks_broken = worker, None, False
        self.table.set_addresses(worker.addresses, keep=self.reporter.resetting)
        self._table_changed = True
        self._cross_check.restart()
        self.reporter.driver_recovered("open")
        self.poll_now.set()  # callbacks may have been lost between the two workers
        return worker

    async def replace_worker(self, *, only_for_new_chips: bool = False) -> None:
        """Switch to a new worker, if one starts. Only a new process can list or subscribe again.

        With `only_for_new_chips`, keep the current worker unless the new one lists a chip that it
        lacks.
        """
        current = await self._ensure_worker()
        try:
            fresh = await self.supervisor.start(self._timeout_s)
        except DriverError:
            return
        if only_for_new_chips and set(fresh.addresses) <= set(current.addresses):
            fresh.end()
        else:
            self._switch_to(fresh)
            await self.prepare()

    async def _call(self, worker: WorkerProcess, target: CallTarget, call: DriverCall[T]) -> T:
        """Make a call. If it loses the worker, note its target as one to skip for a while."""
        try:
            return await worker.call(target, self._timeout_s, call)
        except WorkerLost as error:
            earlier = self._failed_calls.get(target)
            retry = earlier.retry if earlier else Backoff(self._timeout_s, _LONGEST_SKIP_S)
            retry.failed(monotonic())
            self._failed_calls[target] = _FailedCall(retry, error)
            if isinstance(target, ChipAddress) and (record := self.table.records.get(target)):
                self._report_unreadable(record, error)
            raise

    def _reason_to_skip(self, target: CallTarget) -> DriverError | None:
        """Return the earlier failure for which this target must not be tried now, if any."""
        failed = self._failed_calls.get(target)
        if self.supervisor.stuck_on(target):
            return failed.error if failed else DriverError("worker", _STUCK)
        return failed.error if failed and not failed.retry.is_due(monotonic()) else None

    def begin_reset(self, group: Collection[int]) -> None:
        """Expect these chips to drop and fail from now on, and forget their earlier failures."""
        self.reporter.resetting.update(group)
        self.reporter.booting.update(group)
        for record in self.table.records.values():
            if record.device is not None and record.device in group:
                self._cross_check.forget(record.device)
                self._failed_calls.pop(record.address, None)

    def end_reset(self, group: Collection[int]) -> None:
        """Treat these chips like any others again, and poll at once."""
        self.reporter.resetting.difference_update(group)
        self.reporter.booting.difference_update(group)
        self.table.remove_unlisted(keep=self.reporter.resetting)
        self._table_changed = True
        self.poll_now.set()

    async def look_for_returning_chips(self) -> None:
        """Try a new worker, since one that started while a chip was away will never see it."""
        self._open_retry.clear()
        await self.replace_worker(only_for_new_chips=True)

    def _report_unreadable(self, record: ChipRecord, error: DriverError) -> None:
        if not self._closed and record.device is not None and record.device in self.reporter.chips:
            self.reporter.chip_failed(record.device, error)

    async def _describe(self, worker: WorkerProcess, record: ChipRecord) -> None:
        """Read a chip's physical id and description. What cannot be read keeps its old value."""
        self._table_changed, address = True, record.address
        try:
            device = await self._call(worker, address, call_of(Driver.physical_id, address))
            self.table.identify(record, device)
            record.info |= await self._call(worker, address, call_of(Driver.describe, address))
            record.error = None
        except DriverError as error:
            record.error = error
            if isinstance(error, WorkerLost):
                raise
        record.stale = False

    def _report_inventory(self) -> None:
        """Report the chips, and report the driver as failed if one of them cannot be described."""
        self._table_changed = False
        self.reporter.report_inventory()
        self.reporter.driver_recovered("inventory")
        for record in self.table.undescribed():
            if error := record.error:
                reason = f"{error.reason}, on card {record.address.card}"
                self.reporter.driver_failed("inventory", DriverError(error.call, reason))
                break

    async def _subscribe(self, worker: WorkerProcess) -> None:
        if self._has_callbacks is not None or self._reason_to_skip("subscribe"):
            return
        try:
            self._has_callbacks = await self._call(worker, "subscribe", SUBSCRIBE)
        except DriverError as error:
            self._has_callbacks = False
            self._mark_callbacks_broken(error)
            if isinstance(error, WorkerLost):
                raise
        else:
            self._cross_check.restart()
            self._failed_calls.pop("subscribe", None)
            self.reporter.driver_recovered("callbacks")

    def _mark_callbacks_broken(self, error: DriverError) -> None:
        self._callbacks_broken = True
        self._subscribe_retry.failed(monotonic())
        self.reporter.driver_failed("callbacks", error)

    async def restore_callbacks(self) -> None:
        """Notice if callbacks have stopped, and subscribe in a new worker when a retry is due."""
        device = self._cross_check.device_with_missed_callback(monotonic())
        if self._has_callbacks and not self._callbacks_broken and device is not None:
            reason = f"callbacks have stopped: none told of a change on device {device}"
            self._mark_callbacks_broken(DriverError("dcmi_subscribe_fault_event", reason))
        if self._callbacks_broken and self._subscribe_retry.is_due(monotonic()):
            await self.replace_worker()
            if self._callbacks_broken and self._subscribe_retry.is_due(monotonic()):
                self._subscribe_retry.failed(monotonic())

    async def look_for_new_chips(self) -> None:
        """Try a new worker if the host's count of chips is not the worker's, or a chip dropped."""
        worker, count = await self.prepare(), None
        if not self._reason_to_skip("count"):
            count = await self._call(worker, "count", call_of(Driver.count))
        if count != self._count:
            self._count = count
            self._rescan_retry.clear()
        # A dropped chip may come back under other ids.
        any_dropped = any(record.dropped for record in self.table.records.values())
        may_have_changed = any_dropped or count != len(worker.addresses)
        if may_have_changed and self._rescan_retry.is_due(monotonic()):
            self._rescan_retry.failed(monotonic())
            await self.replace_worker(only_for_new_chips=True)

    async def _prepare_chip(self, record: ChipRecord) -> WorkerProcess:
        """Return a worker that may be asked about this chip now, or raise the reason why not."""
        worker = await self.prepare()
        if not record.listed:
            raise DriverError("dcmi_get_card_list", NOT_LISTED)
        if reason := self._reason_to_skip(record.address):
            raise reason.with_traceback(None)
        if record.stale or record.device not in self.reporter.chips:
            await self._describe(worker, record)
            self._report_inventory()
        return worker

    async def find(self, device: int) -> tuple[WorkerProcess, ChipRecord]:
        """Return a worker and the chip's record, ready for a call about this physical id."""
        await self.prepare()
        if record := self.table.record_of(device):
            worker = await self._prepare_chip(record)
            if record.device == device:
                return worker, record
        raise DriverError("dcmi_get_card_list", NOT_LISTED)

    async def ask(
        self, method: Callable[[Driver, ChipAddress, *Args], T], device: int, *arguments: *Args
    ) -> T:
        """Call a method of `Driver` on the chip with this physical id."""
        worker, record = await self.find(device)
        return await self._call(worker, record.address, call_of(method, record.address, *arguments))

    async def holding_pids(self, device: int) -> list[int]:
        """Return the pids that use the chip, except the worker that would make the reset call."""
        worker, record = await self.find(device)
        call = call_of(Driver.processes, [record.address])
        [pids] = await self._call(worker, record.address, call)
        if isinstance(pids, DriverError):
            raise pids
        return [pid for pid in pids if pid != worker.pid]

    async def list_holders(self, devices: Collection[int]) -> dict[int, frozenset[int]]:
        """Return the pids that use each of these chips, and leave out those that cannot say.

        The query is a target of its own, so that if it hangs the chips' health is still read.
        """
        worker = await self.prepare()
        if reason := self._reason_to_skip("holders"):
            raise reason.with_traceback(None)
        asked = {
            device: record.address
            for device in devices
            if (record := self.table.record_of(device)) and self._is_answering(record)
        }
        answers = await self._call(worker, "holders", call_of(Driver.processes, [*asked.values()]))
        self._failed_calls.pop("holders", None)
        return {
            device: frozenset(pids) - {worker.pid}
            for device, pids in zip(asked, answers, strict=True)
            if not isinstance(pids, DriverError)
        }

    def active_codes(self) -> dict[int, frozenset[int]]:
        records = () if self._closed else filter(self._is_answering, self.table.records.values())
        return {record.device: record.codes for record in records if record.device is not None}

    def _is_answering(self, record: ChipRecord) -> bool:
        is_away = record.dropped or not record.listed or record.device in self.reporter.resetting
        return not (is_away or record.address in self._failed_calls)

    async def poll(self, record: ChipRecord | None) -> None:
        """Report a chip's health, or that it cannot be read. A chip being reset is skipped."""
        if record and record.device not in self.reporter.resetting:
            try:
                await self.read(record)
            except DriverError as error:
                self._report_unreadable(record, error)

    async def read(self, record: ChipRecord) -> Reading | Dropped | None:
        """Read a chip's health, report it and return it. Return None if it is unidentified."""
        worker = await self._prepare_chip(record)
        if (device := record.device) is None or device not in self.reporter.chips:
            return None
        self._cross_check.begin_poll(device)
        status = await self._call(worker, record.address, call_of(Driver.read, record.address))
        observation: Reading | Dropped
        if isinstance(status, ChipAbsent):
            self._cross_check.forget(device)
            record.dropped, observation = True, Dropped(device, status.reason)
        else:
            # Another die id at the same address means that the card has been replaced.
            if swapped := status.die_id not in (None, record.info.get("die_id")):
                self._cross_check.forget(device)
                record.info["die_id"] = status.die_id
            if swapped or record.dropped or record.error:
                await self._describe(worker, record)
                self._report_inventory()
            polled = Reading(device, status.health, status.codes, status.bonded_ports_down)
            observation = self._cross_check.end_poll(polled, monotonic())
            record.dropped, record.codes = False, frozenset(observation.codes)
        self._failed_calls.pop(record.address, None)
        self.reporter.report_chip(observation)
        return observation
