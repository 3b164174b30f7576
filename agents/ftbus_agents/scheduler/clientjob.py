"""The handle through which a client asks for containers for its job, and gives them back."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal

import ftbus
from ftbus import catalog
from ftbus.arguments import bad_argument, checked_type
from ftbus_agents.fleet.reading import snapshot
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler import submissions
from ftbus_agents.scheduler.builtin import names
from ftbus_agents.scheduler.builtin.jobs import Gang, JobTableReader, SubmittedJob
from ftbus_agents.scheduler.builtin.lifecycle import EXPIRY_S
from ftbus_agents.scheduler.builtin.reports import Container, containers_of
from ftbus_agents.scheduler.builtin.spread import Spread

scheduling = catalog.scheduling

_HEARTBEAT_S = EXPIRY_S / 10
_START_S = 60.0


@dataclass(slots=True)
class _OpenRequest:
    """One call of `allocate`: the request as last published, and what has come of it."""

    payload: scheduling.ContainerRequest
    containers: Sequence[Container] = ()  # as last seen, and not released
    lost: bool = False
    granted: ftbus.Event | None = None  # its CONTAINERS_GRANTED


def _checked(containers: Iterable[Container]) -> list[Container]:
    rule = "a list of what `allocate` gave"
    if not isinstance(containers, Iterable):
        raise bad_argument("containers", rule, containers)
    return [checked_type(each, Container, "containers", rule) for each in containers]


class Job:
    """A job of the built-in scheduler, as `Client.create_job` gives it to its creator.

    The containers of one `allocate` are a *grant*. They are given, activated and lost together, and
    released one by one. On the bus each grant is one attempt of the job.

    This object holds the open requests and the job's latest state. A task of `create_job` keeps
    that state up to date, and sends the heartbeats without which the scheduler ends the job.
    """

    def __init__(self, bus: ftbus.Bus, submitted: ftbus.Event, priority: int) -> None:
        self.name = submitted.job or ""
        self._bus = bus
        self._submitted = submitted
        self._log_id = bus.log_id  # of the last log that is known to have the job
        self._priority = priority
        self._numbers = itertools.count(1)
        self._requests: dict[str, _OpenRequest] = {}  # by attempt
        self._table_reader = JobTableReader()
        self._record: SubmittedJob | None = None
        self._resubmitted = False  # since the job's state was last read
        self._end_reason: str | None = None  # None until the job is over
        self._changed = asyncio.Event()
        self._losses: asyncio.Queue[list[Container] | None] = asyncio.Queue()

    @property
    def healthy(self) -> bool:
        """Whether the bus is there, and the scheduler has neither ended the job nor begun to."""
        stopping = self._record is not None and self._record.stop is not None
        return self._bus.connected and self._end_reason is None and not stopping

    @property
    def containers(self) -> list[Container]:
        """The containers that have been granted and not released, lost ones included."""
        return [each for request in self._requests.values() for each in request.containers]

    @property
    def failed_containers(self) -> list[Container]:
        """The containers that were lost or whose command failed. They stay until released."""
        return [each for each in self.containers if each.state == "lost" or each.status]

    async def allocate(
        self,
        count: int,
        *,
        chips: int = 1,
        cores: int = 0,
        memory_mb: int = 0,
        priority: int | None = None,
        labels: Mapping[str, str] | None = None,
        hosts: Sequence[str] = (),
        racks: Sequence[str] = (),
        strict: bool = False,
        avoid: Sequence[str] = (),
        spread: str | None = None,
        weights: Mapping[str, int] | None = None,
    ) -> list[Container]:
        """Wait for all `count` containers. Cancelling, as by a time-out, withdraws the request."""
        with submissions.validating():
            each = scheduling.Resources(chips=chips, cores=cores, memory_mb=memory_mb)
            place = {"hosts": hosts, "racks": racks, "strict": strict, "avoid": avoid}
            shape = {"labels": labels or {}, "spread": spread, "weights": weights or {}}
            need = scheduling.Need.model_validate({"count": count, "each": each} | place | shape)
            priority = self._priority if priority is None else priority
            request = _OpenRequest(scheduling.ContainerRequest(need=need, priority=priority))
        submissions.check_sendable(request.payload)
        submissions.check_need(need)
        attempt = names.attempt_name(self._submitted.seq, next(self._numbers), self._bus.log_id)
        self._requests[attempt] = request
        try:
            await self._publish(attempt)
            await self._wait_until(lambda: request.containers or request.lost)
            if not request.containers:
                raise ftbus.BusError("the grant was lost before it reached this client; ask again")
            return list(request.containers)
        except BaseException:
            with contextlib.suppress(ftbus.BusError):
                await self._withdraw(attempt)
            raise

    async def activate(
        self,
        containers: Iterable[Container],
        command: Sequence[str] | None = None,
        *,
        folder: str = "/",
        environment: Mapping[str, str] | None = None,
    ) -> list[Container]:
        """Keep these containers' grants, and start `command` in each container of them.

        Returns those that did not start. A command that fails later shows in `failed_containers`.
        """
        launch = None
        if command is not None:
            with submissions.validating():
                given = {"command": command, "folder": folder, "environment": environment or {}}
                launch = scheduling.Launch.model_validate(given)
            submissions.check_launch(launch)
        attempts = {each.attempt for each in _checked(containers)} & self._requests.keys()
        if any(self._requests[each].payload.launch not in (None, launch) for each in attempts):
            raise ftbus.InvalidInput("these containers already run another command")
        for attempt in attempts:
            request = self._requests[attempt]
            request.payload = request.payload.model_copy(update={"active": True, "launch": launch})
            await self._publish(attempt)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_START_S):
                await self._wait_until(lambda: not any(map(self._not_started, attempts)))
        failed = (each for each in self.failed_containers if each.attempt in attempts)
        return [*failed, *itertools.chain(*map(self._not_started, attempts))]

    def _not_started(self, attempt: str) -> list[Container]:
        """Return the grant's containers whose activation, or command, has not yet shown."""
        gang, request = self._gang(attempt), self._requests.get(attempt)
        if gang is None or request is None or request.lost:
            return []
        acknowledged = gang.active and gang.launch == request.payload.launch
        return [
            each
            for each in request.containers
            if not acknowledged or (gang.launch and each.node not in gang.ranks.reports)
        ]

    async def release(self, containers: Iterable[Container]) -> None:
        """End the containers' commands and give the containers back. A repeat is harmless."""
        gone = {(each.attempt, each.rank) for each in _checked(containers)}
        for attempt in {attempt for attempt, _ in gone} & self._requests.keys():
            request = self._requests[attempt]
            ranks = {*request.payload.released, *(rank for at, rank in gone if at == attempt)}
            request.payload = request.payload.model_copy(update={"released": tuple(sorted(ranks))})
            request.containers = [each for each in request.containers if each.rank not in ranks]
            await (self._publish(attempt) if request.containers else self._withdraw(attempt))

    async def surplus(
        self, count: int, spread: str, weights: Mapping[str, int] | None = None
    ) -> list[Container]:
        """Choose `count` containers to release, so that the rest stay spread over a label."""
        if not isinstance(count, Integral):
            raise bad_argument("count", "a whole number", count)
        checked_type(spread, str, "spread", "a label's name")
        with submissions.validating():
            weights = scheduling.Need.model_validate({"count": 1, "weights": weights or {}}).weights
        fleet = await snapshot(self._bus, "name=NPU_INVENTORY")
        held = [each for each in self.containers if each.state != "lost"]
        values = [fleet.node(each.node).labels.get(spread, "") for each in held]
        weights = weights or dict.fromkeys(sorted(filter(None, values)), 1)
        places = Spread[Container](({spread: value}, weight) for value, weight in weights.items())
        for container, value in zip(held, values, strict=True):
            places.add(container, {spread: value})
        chosen = []
        for _ in range(min(count, len(held))):
            newest = places.members(places.next_remove()[0])[-1]
            places.remove(newest)
            chosen.append(newest)
        return [each for each in held if each in chosen]

    async def losses(self) -> AsyncIterator[list[Container]]:
        """Yield the containers of each grant that is taken back, until the job is over."""
        while (lost := await self._losses.get()) is not None:
            yield lost
        self._losses.put_nowait(None)

    async def finish(
        self, state: Literal["succeeded", "failed", "killed"] = "succeeded", reason: str = ""
    ) -> None:
        """End every container and the job, and wait until that is done."""
        with submissions.validating():
            outcome = scheduling.Outcome(state=state, reason=reason)
        submissions.check_sendable(outcome)
        await self._stop(outcome)
        while self._end_reason is None:
            await self._changed.wait()

    async def _stop(self, outcome: scheduling.Outcome) -> None:
        if self._end_reason is None:
            await submissions.stop(self._bus, self._submitted, outcome)

    async def _publish(self, attempt: str) -> None:
        await self._bus.send(self._request_draft(attempt))

    async def _withdraw(self, attempt: str) -> None:
        """Close the request, which also gives back whatever was granted for it."""
        del self._requests[attempt]
        await self._close_request(attempt)

    async def _close_request(self, attempt: str) -> None:
        draft = scheduling.SCHEDULING_CLOSED.draft(
            catalog.Note(reason="released"),
            job=self.name,
            attempt=attempt,
            condition=names.REQUEST.name(self.name, attempt),
            closes=True,
            cause=self._submitted.id,
        )
        await self._bus.send(draft)

    def _request_draft(self, attempt: str) -> ftbus.Draft:
        request = self._requests[attempt]
        return scheduling.CONTAINERS_REQUESTED.draft(
            request.payload,
            owner=request.granted.owner if request.granted else None,
            job=self.name,
            attempt=attempt,
            condition=names.REQUEST.name(self.name, attempt),
            cause=self._submitted.id,
        )

    def _gang(self, attempt: str) -> Gang | None:
        gangs = self._record.gangs if self._record else ()
        return next((gang for gang in gangs if gang.attempt == attempt), None)

    async def _wait_until_admitted(self) -> None:
        await self._wait_until(lambda: self._record and self._record.started)

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until the condition holds, or raise BusError if the job ends first."""
        while not condition():
            if self._end_reason is not None:
                raise ftbus.BusError(f"the job {self.name!r} is over: {self._end_reason}")
            await self._changed.wait()

    async def _run(self) -> None:
        """Follow the job and send heartbeats until it is over, and then wake all who wait."""
        heartbeats = asyncio.create_task(self._send_heartbeats())
        end = "its client has let go of it"
        try:
            end = await self._follow()
        except ftbus.BusError as error:
            end = str(error)
        finally:
            heartbeats.cancel()
            self._end_reason = end
            self._losses.put_nowait(None)
            self._changed.set()

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            with contextlib.suppress(ftbus.BusError):
                await self._send_heartbeat()

    async def _send_heartbeat(self) -> None:
        heartbeat = scheduling.JOB_HEARTBEAT.draft(
            catalog.Note(),
            job=self.name,
            condition=names.HEARTBEAT.name(self.name),
            cause=self._submitted.id,
        )
        await self._bus.send(heartbeat)

    async def _follow(self) -> str:
        """Keep the job's state up to date from the bus, and return why the job is over."""
        fleet = Fleet()
        async with self._bus.watch(f"job={ftbus.quote(self.name)}") as watch:
            while True:
                end = "it has finished"
                for change in await watch.changes():
                    fleet.apply(change.event, ended=change.ended)
                    if outcome := scheduling.JOB_FINISHED.read(change.event):
                        end = outcome.reason or outcome.state
                record = self._table_reader.read(fleet).jobs.get(self.name)
                if self._log_id != self._bus.log_id:
                    if watch.current and not await self._restate(record):
                        return "its name was taken when the store was restored"
                    continue
                if record is None and self._resubmitted:
                    continue  # the watch has yet to show it
                self._record, self._resubmitted = record, False
                if self._record is None or self._record.origin.id != self._submitted.id:
                    return end
                for gang in self._record.gangs:
                    self._update_containers(gang)
                self._changed.set()
                self._changed = asyncio.Event()

    async def _restate(self, record: SubmittedJob | None) -> bool:
        """Tell a restored or wiped bus of the job and its requests, as this client knows them.

        Return False if another job has the name there.
        """
        self._log_id = self._bus.log_id
        if record is None:
            spec = scheduling.JOB_SUBMITTED.read(self._submitted)
            assert spec is not None
            origin = scheduling.origin_of(self._submitted, spec)
            draft = scheduling.JOB_SUBMITTED.draft(
                spec.model_copy(update={"origin": origin}),
                job=self.name,
                owner=self._submitted.owner,
                condition=self._submitted.condition,
                expect="absent",
            )
            with contextlib.suppress(ftbus.Conflict):  # the scheduler has it from the nodes
                await self._bus.send(draft)
            self._resubmitted = True
        elif record.origin.id != self._submitted.id:
            return False
        for gang in record.gangs if record else ():
            if (request := self._requests.get(gang.attempt)) is None or request.lost:
                await self._close_request(gang.attempt)
        for attempt, request in list(self._requests.items()):
            if attempt in self._requests and not request.lost:
                held = request.granted and scheduling.CONTAINERS_GRANTED.read(request.granted)
                request.payload = request.payload.model_copy(update={"granted": held})
                await self._publish(attempt)
        await self._send_heartbeat()  # also wakes the watch, if nothing else had changed
        return True

    def _update_containers(self, gang: Gang) -> None:
        request = self._requests.get(gang.attempt)
        if request is None or request.lost or gang.record is None:
            return
        if gang.grant:
            request.granted, released = gang.record.event, request.payload.released
            request.containers = [each for each in containers_of(gang) if each.rank not in released]
        elif note := scheduling.CONTAINERS_LOST.read(gang.record.event):
            request.lost = True
            request.containers = [
                replace(each, state="lost", reason=note.reason) for each in request.containers
            ]
            if request.containers:
                self._losses.put_nowait(request.containers)
