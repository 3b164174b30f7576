"""Reads the open conditions, or the log, once."""

import contextlib
from collections.abc import AsyncIterator

import ftbus
from ftbus_agents.fleet.state import Fleet


async def snapshot(bus: ftbus.Bus, filter: str = "") -> Fleet:
    fleet = Fleet()
    async with bus.watch_packed(filter) as watch:
        await catch_up(fleet, watch)
    return fleet


async def catch_up(fleet: Fleet, watch: ftbus.PackedWatch) -> None:
    """Wait for changes, and apply them until the fleet is a true view."""
    fleet.apply_all(await watch.changes())
    while not watch.current:
        fleet.apply_all(await watch.changes())


async def history(bus: ftbus.Bus, filter: str) -> list[ftbus.Event]:
    async with bus.subscribe(filter, start="first", follow=False) as events:
        return [event async for event in over_gaps(events)]


async def over_gaps(events: ftbus.Subscription) -> AsyncIterator[ftbus.Event]:
    """Yield a subscription's events, and carry on where retention has removed some."""
    while True:
        with contextlib.suppress(ftbus.EventsMissed):
            async for event in events:
                yield event
            return
