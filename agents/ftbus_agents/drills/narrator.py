"""Prints the demo's events as they happen, with the times that the bus measured."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from datetime import datetime
from typing import Any

import ftbus
from ftbus import Event, catalog
from ftbus.cli.output import SEVERITY_STYLES, plain, print_json, say
from ftbus.cli.text import escape_controls, span
from ftbus.events.catalog import bus, npu, ranks, recovery, resets, scheduling
from ftbus.events.kinds import kind_of, payload_of
from ftbus.health import Problem, read_problem
from ftbus.hostlist import ranges
from ftbus_agents.console.phrases import numbered

_EVENTS_KEPT = 20_000  # far more than any demo waits on, but `--web` may run for weeks


def _job_and_ranks(event: Event) -> str:
    return f"job {event.job}, {numbered('rank', event.ranks)}"


def _chips(event: Event, payload: Any) -> str:
    return f"{event.node} chips {ranges(payload.devices)}"


def _chip(event: Event, payload: Any) -> str:
    return f"{event.node} chip {payload.device}"


def _started(event: Event, grant: scheduling.Grant) -> str:
    hosts = ", ".join(block.hosts for block in grant.placement)
    return f"job {event.job}, attempt {event.attempt}, on {hosts}"


def _resumed(event: Event, checkpoint: ranks.Step) -> str:
    return f"job {event.job} resumes after step {checkpoint.step}"


def _recovering(event: Event, start: recovery.RecoveryStart) -> str:
    how = "at the end of a step" if start.why == "swap" else "at once"
    return f"job {event.job} pauses {how}, to replace {numbered('rank', event.ranks)}"


def _planned(event: Event, plan: recovery.RecoveryPlan) -> str:
    how = f"in place, from step {plan.step}" if plan.mode == "in-place" else plan.mode
    moves = (f"; a standby on {node} takes rank {rank}" for rank, node in plan.nodes.items())
    return how + "".join(moves)


def _recovered(event: Event, resumption: recovery.Resumption) -> str:
    return f"job {event.job}: every rank has finished a step"


def _fault(problem: Problem) -> str:
    event = problem.event
    where = event.node if problem.device is None else _chip(event, problem)
    hit = _job_and_ranks(event) if event.job else "no job"
    return f"{where}: {problem.code} ({problem.level or problem.impact}) hits {hit}"


# The events that are printed, besides faults. Each gets its text from the event and its payload.
_LINES: dict[catalog.Kind[Any] | None, Callable[[Event, Any], str]] = {
    scheduling.JOB_STARTED: _started,
    ranks.FTB_MPI_PROCS_ABORTED: lambda event, _: _job_and_ranks(event),
    recovery.JOB_RECOVERING: _recovering,
    recovery.RECOVERY_PLANNED: _planned,
    recovery.JOB_RECOVERED: _recovered,
    recovery.RECOVERY_ABANDONED: lambda _, end: end.reason,
    recovery.SWAP_REQUESTED: lambda event, _: f"{_job_and_ranks(event)} must leave its chip",
    resets.RESET_REQUESTED: _chips,
    scheduling.JOB_EVACUATE: lambda event, _: f"job {event.job} is asked to checkpoint and leave",
    scheduling.JOB_RESCHEDULED: lambda event, _: f"job {event.job}: every rank has gone",
    scheduling.GROUP_DRAINED: _chips,
    resets.RESET_ORDERED: _chips,
    ranks.FTB_MPI_PROCS_RESTARTED: _resumed,
    npu.NPU_RECOVERED: _chip,
    resets.RESET_DONE: lambda event, result: f"{_chips(event, result)} booted clean",
    resets.RESET_FAILED: lambda event, result: f"{_chips(event, result)}: {result.reason}",
    resets.DEVICE_ISOLATED: _chip,
    bus.OPERATOR_NEEDED: lambda _, page: page.reason,
    scheduling.JOB_FINISHED: lambda event, outcome: f"job {event.job} {outcome.state}",
}


class Narrator:
    """Prints the demo's output, and keeps the latest events so that the demo can wait on them."""

    def __init__(self, as_json: bool) -> None:
        self.events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self._as_json = as_json
        self._first_fault_at: datetime | None = None  # the printed times count from here
        self._faults_told: set[tuple[object, ...]] = set()
        self._new_event = asyncio.Event()

    def tell(self, text: str = "", style: str = "") -> None:
        """Print a line of commentary. With --json it goes to stderr, and stdout has only events."""
        if self._as_json:
            print(escape_controls(text), file=sys.stderr)
        else:
            say(plain(text, style))

    async def follow(self, bus: ftbus.Bus, from_seq: int = 1) -> None:
        async with bus.subscribe(start=from_seq) as events:
            async for event in events:
                self.events.append(event)
                self._print_event(event)
                self._new_event.set()

    def _print_event(self, event: Event) -> None:
        if self._as_json:
            print_json(event.model_dump(mode="json"))
        elif (problem := read_problem(event)) and problem.code:
            self._first_fault_at = self._first_fault_at or event.time  # of the driver's callback
            # A fault is stated anew when its chip's users change, which is no news.
            fault = (event.key, problem.fault and problem.fault.first, problem.level)
            if problem.fault is None or fault not in self._faults_told:
                self._faults_told.add(fault)
                self._print_line(event, _fault(problem))
        elif (line := _LINES.get(kind_of(event))) and (payload := payload_of(event)):
            self._print_line(event, line(event, payload))

    def _print_line(self, event: Event, text: str) -> None:
        origin = self._first_fault_at
        since = f"+{span((event.stored - origin).total_seconds())}" if origin else ""
        say(
            plain(f"{since:>9}", "dim"),
            plain(f"{event.severity:<7}", SEVERITY_STYLES[event.severity]),
            plain(f"{event.name:<23}", "bold"),
            plain(text),
        )

    def seen(self, kind: catalog.Kind[Any]) -> list[Event]:
        return list(filter(kind.matches, self.events))

    async def until(self, happened: Callable[[], object]) -> None:
        """Wait until `happened` is true. It is asked again after each event."""
        while not happened():
            self._new_event.clear()
            await self._new_event.wait()
