"""Gets from the broker the summaries of a period's incidents."""

import asyncio
import time
from dataclasses import dataclass

import msgspec

import ftbus
from ftbus.client.bus import connection_of
from ftbus.incidents.periods import Period
from ftbus.incidents.summary import Coverage, IncidentSummary
from ftbus.wire.messages import CoverageReply, CoverageRequest, IncidentsReply, IncidentsRequest
from ftbus_agents.console.broker import ask_broker

_POLL_S, _PAGE_PAUSE_S = 0.05, 0.005
_PATIENCE_S = 90.0  # after an upgrade, the broker may have a month of events to read
_TRIES = 5
_decode_summaries = msgspec.msgpack.Decoder(list[IncidentSummary]).decode


@dataclass(frozen=True, slots=True, repr=False)  # asyncio.run would write its result out, twice
class IncidentHistory:
    """The incidents that may touch a period, and the times for which all of them are known."""

    incidents: list[IncidentSummary]
    coverage: Coverage
    warnings: list[str]


async def fetch_history(bus: ftbus.Bus, period: Period) -> IncidentHistory:
    coverage, warnings = await _caught_up(bus)
    for _ in range(_TRIES):
        if found := await _read_pages(bus, period):
            break
    else:
        raise ftbus.BusError("the summaries of incidents changed while they were read; try again")
    incidents, damaged = found
    if damaged:
        warnings.append(f"The store is damaged, so the figures lack up to {damaged:,} incidents.")
    warnings += filter(None, [(await ask_broker(bus)).blind_spot])
    return IncidentHistory(incidents, coverage, warnings)


async def _caught_up(bus: ftbus.Bus) -> tuple[Coverage, list[str]]:
    """Wait until the summaries reach the present, or say why they do not."""
    wanted, deadline = None, time.monotonic() + _PATIENCE_S
    while True:
        try:
            answer = await connection_of(bus).request(CoverageRequest(wanted))
        except ftbus.InvalidInput:
            raise ftbus.BusError(
                "this broker keeps no summaries of incidents; upgrade it"
            ) from None
        reply = answer.read(CoverageReply)
        coverage = msgspec.msgpack.decode(reply.coverage, type=Coverage)
        wanted = wanted or reply.time
        if coverage.through >= wanted:
            coverage.through = max(coverage.through, bus.now())  # which is only an estimate
            return coverage, []
        if reply.failure:
            return coverage, [f"The broker cannot summarize its latest events: {reply.failure}"]
        if time.monotonic() > deadline:
            return coverage, ["The broker is still summarizing its events. Ask again in a while."]
        await asyncio.sleep(_POLL_S)


async def _read_pages(bus: ftbus.Bus, period: Period) -> tuple[list[IncidentSummary], int] | None:
    """Return the summaries and how many are damaged, or None if they changed between two pages."""
    incidents: list[IncidentSummary] = []
    positions, damaged = set(), 0
    after: int | None = 0
    while after is not None:
        answer = await connection_of(bus).request(IncidentsRequest(*period, after))
        page = answer.read(IncidentsReply)
        positions.add(page.position)
        if len(positions) > 1:
            return None
        if page.next == after:  # the broker spaces its pages out
            await asyncio.sleep(_PAGE_PAUSE_S)
        incidents += _decode_summaries(page.summaries)
        after, damaged = page.next, damaged + page.damaged
    return incidents, damaged
