"""Tells the demo's story as it happens: the bus's events, with the times that the bus measured."""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable
from datetime import datetime

import ftbus
from ftbus.cli.output import SEVERITY_STYLES, plain, print_json, say
from ftbus.cli.text import inert, span
from ftbus.hostlist import ranges


def _ranks(event: ftbus.Event) -> str:
    return f"rank{'s' * (len(event.ranks) > 1)} {ranges(event.ranks)}"


def _fault(event: ftbus.Event) -> str:
    fault = event.payload
    whom = f"hits job {event.job}, {_ranks(event)}" if event.job else "hits no job"
    return f"{event.node} chip {fault['device']}: {fault['code']} ({fault['level']}) {whom}"


def _chips(event: ftbus.Event) -> str:
    return f"{event.node} chips {ranges(event.payload.get('devices', ()))}"


def _started(event: ftbus.Event) -> str:
    hosts = ", ".join(block["hosts"] for block in event.payload.get("placement", ()))
    return f"job {event.job}, attempt {event.attempt}, on {hosts}"


_LINES: dict[str, Callable[[ftbus.Event], str]] = {
    "JOB_STARTED": _started,
    "NPU_FAULT": _fault,
    "FTB_MPI_PROCS_ABORTED": lambda event: f"job {event.job}, {_ranks(event)}",
    "RESET_REQUESTED": _chips,
    "JOB_EVACUATE": lambda event: f"job {event.job} is asked to checkpoint and leave",
    "JOB_RESCHEDULED": lambda event: f"job {event.job}: every rank has gone",
    "GROUP_DRAINED": _chips,
    "RESET_ORDERED": _chips,
    "FTB_MPI_PROCS_RESTARTED": lambda event: (
        f"job {event.job} resumes after step {event.payload['step']}"
    ),
    "NPU_RECOVERED": lambda event: f"{event.node} chip {event.payload['device']}",
    "RESET_DONE": lambda event: f"{_chips(event)} booted clean",
    "RESET_FAILED": lambda event: f"{_chips(event)}: {event.payload.get('reason')}",
    "DEVICE_ISOLATED": lambda event: f"{event.node} chip {event.payload['device']}",
    "OPERATOR_NEEDED": lambda event: str(event.payload.get("reason")),
    "JOB_FINISHED": lambda event: f"job {event.job} {event.payload['state']}",
}


class Narrator:
    def __init__(self, as_json: bool) -> None:
        self.events: list[ftbus.Event] = []
        self._as_json = as_json
        self._origin: datetime | None = None
        self._grew = asyncio.Event()

    def tell(self, text: str = "", style: str = "") -> None:
        """With --json, standard output is for the events alone."""
        if self._as_json:
            print(inert(text), file=sys.stderr)
        else:
            say(plain(text, style))

    async def follow(self, bus: ftbus.Bus) -> None:
        async with bus.subscribe(start="first") as events:
            async for event in events:
                self.events.append(event)
                self._show(event)
                self._grew.set()

    def _show(self, event: ftbus.Event) -> None:
        if self._as_json:
            print_json(event.model_dump(mode="json"))
        elif line := _LINES.get(event.name):
            if event.name == "NPU_FAULT" and self._origin is None:
                self._origin = event.time  # when the driver's callback ran
            since = (
                f"+{span((event.stored - self._origin).total_seconds())}" if self._origin else ""
            )
            say(
                plain(f"{since:>9}", "dim"),
                plain(f"{event.severity:<7}", SEVERITY_STYLES[event.severity]),
                plain(f"{event.name:<23}", "bold"),
                plain(line(event)),
            )

    @property
    def counts(self) -> Counter[str]:
        return Counter(event.name for event in self.events)

    def named(self, name: str) -> list[ftbus.Event]:
        return [event for event in self.events if event.name == name]

    async def until(self, happened: Callable[[], object]) -> None:
        while not happened():
            self._grew.clear()
            await self._grew.wait()
