"""A job, as the client that created it holds it."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import ftbus
from ftbus import catalog
from ftbus_agents.fleet.reading import snapshot
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler import submissions
from ftbus_agents.scheduler.builtin.jobs import Bookkeeper, Gang, attempt_name
from ftbus_agents.scheduler.builtin.jobs import Job as JobRecord
from ftbus_agents.scheduler.builtin.lifecycle import EXPIRY_S
from ftbus_agents.scheduler.builtin.reports import Container, containers_of
from ftbus_agents.scheduler.builtin.spread import Spread

scheduling = catalog.scheduling
T = TypeVar("T")

_HEARTBEAT_S = EXPIRY_S / 10
_START_S = 60.0


@dataclass(slots=True)
class _Request:
    asked: scheduling.ContainerRequest
    containers: Sequence[Container] = ()  # as last seen, and not released
    lost: bool = False


class Job:
    """Made by `Client.create_job`. The containers of one `allocate` are a grant: they are given,
    activated and lost together, and released one by one."""

    def __init__(self, bus: ftbus.Bus, submitted: ftbus.Event, priority: int) -> None:
        self.name = submitted.job or ""
        self._bus = bus
        self._submitted = submitted
        self._priority = priority
        self._numbers = itertools.count(1)
        self._requests: dict[str, _Request] = {}  # by attempt
        self._bookkeeper = Bookkeeper()
        self._record: JobRecord | None = None
        self._end: str | None = None  # why the job is over
        self._news = asyncio.Event()
        self._losses: asyncio.Queue[list[Container] | None] = asyncio.Queue()

    @property
    def healthy(self) -> bool:
        """The bus is there, and the scheduler has neither ended the job nor begun to."""
        stopping = self._record is not None and self._record.stop is not None
        return self._bus.connected and self._end is None and not stopping

    @property
    def containers(self) -> list[Container]:
        """All that have been granted and not released, lost ones too."""
        return [each for request in self._requests.values() for each in request.containers]

    @property
    def failed_containers(self) -> list[Container]:
        """Those that were lost, or whose command failed. They stay here until released."""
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
        with submissions.checked():
            each = scheduling.Resources(chips=chips, cores=cores, memory_mb=memory_mb)
            place = {"hosts": hosts, "racks": racks, "strict": strict, "avoid": avoid}
            shape = {"labels": labels or {}, "spread": spread, "weights": weights or {}}
            need = scheduling.Need.model_validate({"count": count, "each": each} | place | shape)
            priority = self._priority if priority is None else priority
            request = _Request(scheduling.ContainerRequest(need=need, priority=priority))
        submissions.check_need(need)
        attempt = attempt_name(self._submitted, next(self._numbers))
        self._requests[attempt] = request
        try:
            await self._send(attempt)
            await self._until(lambda: request.containers or request.lost)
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
            with submissions.checked():
                given = {"command": command, "folder": folder, "environment": environment or {}}
                launch = scheduling.Launch.model_validate(given)
            submissions.check_launch(launch)
        attempts = {each.attempt for each in containers} & self._requests.keys()
        if any(self._requests[each].asked.launch not in (None, launch) for each in attempts):
            raise ftbus.InvalidInput("these containers already run another command")
        for attempt in attempts:
            request = self._requests[attempt]
            request.asked = request.asked.model_copy(update={"active": True, "launch": launch})
            await self._send(attempt)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_START_S):
                await self._until(lambda: not any(map(self._unstarted, attempts)))
        failed = (each for each in self.failed_containers if each.attempt in attempts)
        return [*failed, *itertools.chain(*map(self._unstarted, attempts))]

    def _unstarted(self, attempt: str) -> list[Container]:
        gang, request = self._gang(attempt), self._requests.get(attempt)
        if gang is None or request is None or request.lost:
            return []
        taken_up = gang.active and gang.launch == request.asked.launch
        return [
            each
            for each in request.containers
            if not taken_up or (gang.launch and each.node not in gang.running.reports)
        ]

    async def release(self, containers: Iterable[Container]) -> None:
        """End their commands and give them back. A repeat is harmless."""
        gone = {(each.attempt, each.rank) for each in containers}
        for attempt in {attempt for attempt, _ in gone} & self._requests.keys():
            request = self._requests[attempt]
            ranks = sorted({*request.asked.released, *(rank for at, rank in gone if at == attempt)})
            request.asked = request.asked.model_copy(update={"released": tuple(ranks)})
            request.containers = [each for each in request.containers if each.rank not in ranks]
            await (self._send(attempt) if request.containers else self._withdraw(attempt))

    async def surplus(
        self, count: int, spread: str, weights: Mapping[str, int] | None = None
    ) -> list[Container]:
        """The containers to release, so as to shrink by `count` and stay spread over a label."""
        nodes = (await snapshot(self._bus, "name=NPU_INVENTORY")).nodes
        held = [each for each in self.containers if each.state != "lost"]
        values = [
            nodes[each.node].labels.get(spread) if each.node in nodes else "" for each in held
        ]
        weights = weights or dict.fromkeys(sorted(filter(None, values)), 1)
        places: Spread[Container] = Spread(
            ({spread: value}, weight) for value, weight in weights.items()
        )
        for container, value in zip(held, values, strict=True):
            places.add(container, {spread: value or ""})
        chosen = []
        for _ in range(min(count, len(held))):
            newest = places.members(places.next_remove()[0])[-1]
            places.remove(newest)
            chosen.append(newest)
        return [each for each in held if each in chosen]

    async def losses(self) -> AsyncIterator[list[Container]]:
        """Each grant that is taken back, as it happens, until the job is over."""
        while (lost := await self._losses.get()) is not None:
            yield lost
        self._losses.put_nowait(None)

    async def finish(
        self, state: Literal["succeeded", "failed", "killed"] = "succeeded", reason: str = ""
    ) -> None:
        """End every container and the job, and wait until that is done."""
        with submissions.checked():
            outcome = scheduling.Outcome(state=state, reason=reason)
        await self._stop(outcome)
        while self._end is None:
            await self._news.wait()

    async def _stop(self, outcome: scheduling.Outcome) -> None:
        if self._end is None:
            await submissions.stop(self._bus, self._submitted, outcome)

    async def _send(self, attempt: str) -> None:
        await self._bus.send(self._draft(attempt))

    async def _withdraw(self, attempt: str) -> None:
        asked = self._draft(attempt)
        del self._requests[attempt]
        name = scheduling.SCHEDULING_CLOSED.name
        await self._bus.send(replace(asked, name=name, closes=True, payload={"reason": "released"}))

    def _draft(self, attempt: str) -> ftbus.Draft:
        return scheduling.CONTAINERS_REQUESTED.draft(
            self._requests[attempt].asked,
            job=self.name,
            attempt=attempt,
            condition=f"request/{self.name}/{attempt}",
            cause=self._submitted.id,
        )

    def _gang(self, attempt: str) -> Gang | None:
        gangs = self._record.gangs if self._record else ()
        return next((gang for gang in gangs if gang.attempt == attempt), None)

    async def _admitted(self) -> None:
        await self._until(lambda: self._record and self._record.started)

    async def _until(self, condition: Callable[[], T]) -> T:
        while not (value := condition()):
            if self._end is not None:
                raise ftbus.BusError(f"the job {self.name!r} is over: {self._end}")
            await self._news.wait()
        return value

    async def _run(self) -> None:
        beating = asyncio.create_task(self._beat())
        end = "its client has let go of it"
        try:
            end = await self._follow()
        except ftbus.BusError as error:
            end = str(error)
        finally:
            beating.cancel()
            self._end = end
            self._losses.put_nowait(None)
            self._news.set()

    async def _beat(self) -> None:
        heartbeat = scheduling.JOB_HEARTBEAT.draft(
            catalog.Note(),
            job=self.name,
            condition=f"heartbeat/{self.name}",
            cause=self._submitted.id,
        )
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            with contextlib.suppress(ftbus.BusError):
                await self._bus.send(heartbeat)

    async def _follow(self) -> str:
        """Returns why the job is over."""
        fleet = Fleet()
        async with self._bus.watch(f"job={ftbus.quote(self.name)}") as watch:
            while True:
                end = "it has finished"
                for change in await watch.changes():
                    fleet.apply(change.event, ended=change.ended)
                    if outcome := scheduling.JOB_FINISHED.read(change.event):
                        end = outcome.reason or outcome.state
                self._record = self._bookkeeper.read(fleet).jobs.get(self.name)
                if self._record is None or self._record.submitted.id != self._submitted.id:
                    return end
                for gang in self._record.gangs:
                    self._update(gang)
                self._news.set()
                self._news = asyncio.Event()

    def _update(self, gang: Gang) -> None:
        request = self._requests.get(gang.attempt)
        if request is None or request.lost or gang.record is None:
            return
        if gang.grant:
            released = request.asked.released
            request.containers = [each for each in containers_of(gang) if each.rank not in released]
        elif note := scheduling.CONTAINERS_LOST.read(gang.record.event):
            request.lost = True
            request.containers = [
                replace(each, state="lost", reason=note.reason) for each in request.containers
            ]
            if request.containers:
                self._losses.put_nowait(request.containers)
