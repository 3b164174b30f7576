"""`ftbus monitor`: prints events or open conditions, live or from the past."""

import asyncio
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ftbus.cli.daemon import run_until_signalled
from ftbus.cli.eventline import event_line
from ftbus.cli.options import AsJson, CredentialsFile, Url, option, time_option
from ftbus.cli.output import print_json, say
from ftbus.cli.text import escape_controls
from ftbus.client.bus import Bus, broker_status, connect
from ftbus.client.subscription import Start, Subscription
from ftbus.errors import EventsMissed, InvalidInput
from ftbus.events.event import Event
from ftbus.events.filters import parse_filter
from ftbus.wire.events import moment

Show = Callable[[Event], None]


def monitor(
    filter: Annotated[
        str, typer.Argument(metavar="FILTER", help="Such as 'severity>=error'.")
    ] = "",
    start: Annotated[
        str | None, option("now|first|SEQ", "Default: now, or first with --no-follow.")
    ] = None,
    since: Annotated[float | None, time_option("Start this long ago: 1h.")] = None,
    no_follow: Annotated[bool, typer.Option("--no-follow", help="Stop at the present.")] = False,
    open_only: Annotated[
        bool, typer.Option("--open", help="Show the open conditions, and then changes to them.")
    ] = False,
    durable: Annotated[
        str | None, option("NAME", "Keep your place in the log under this name.")
    ] = None,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Show events as they happen, or past ones.

    Example: ftbus monitor 'severity>=error,job=llama' --since 1h
    """
    parse_filter(filter)
    if start is not None and since is not None:
        raise InvalidInput("give --start or --since, not both")
    if open_only and (start, since, durable) != (None, None, None):
        raise InvalidInput("--open shows the present, so it takes no --start, --since or --durable")
    origin = _parse_start(start or ("first" if no_follow else "now"))

    def show(event: Event) -> None:
        print_json(event.model_dump(mode="json")) if as_json else say(event_line(event))

    async def main() -> None:
        async with connect(url, credentials=credentials, name="monitor") as bus:
            notices = asyncio.create_task(_report_outages(bus))
            try:
                if open_only:
                    await _show_open(bus, filter, not no_follow, show)
                    return
                begin = origin if since is None else moment(max(0, bus.now() - since))
                if durable is not None:
                    await _check_durable(bus, durable, filter)
                events = bus.subscribe(filter, start=begin, durable=durable, follow=not no_follow)
                await _show_events(events, show)
            finally:
                notices.cancel()

    run_until_signalled(main())


def _parse_start(text: str) -> Start:
    if text.isascii() and text.isdigit() and len(text) < 19:
        return int(text)
    if text not in ("now", "first"):
        raise InvalidInput(f"--start takes now, first or a seq, not {text!r}")
    return "now" if text == "now" else "first"


async def _check_durable(bus: Bus, name: str, filter: str) -> None:
    """Refuse another filter than the subscriber's own, which would skip events that it wants."""
    status, _ = await broker_status(bus)
    for known in status.subscribers:
        if (known.name, known.scope) == (name, status.scope):
            if parse_filter(known.filter) != parse_filter(filter):
                raise InvalidInput(f"{name!r} reads {known.filter!r}; give that, or a new name")
            if known.connected:
                _notice(f"standing by while another copy of {name!r} is reading")


async def _show_events(events: Subscription, show: Show) -> None:
    async with events:
        while True:
            try:
                async for event in events:
                    show(event)
                    await events.ack(event)
                return
            except EventsMissed as gap:
                _notice(f"gap: {gap}")


async def _show_open(bus: Bus, filter: str, follow: bool, show: Show) -> None:
    async with bus.watch(filter) as conditions:
        while True:
            for change in await conditions.changes():
                event = change.event
                if change.ended and event == change.previous:  # it ended while the bus was away
                    event = event.model_copy(update={"closes": True})
                show(event)
            if not follow:
                return


async def _report_outages(bus: Bus) -> None:
    """Say when the bus goes and returns, so that an outage is not taken for a quiet spell."""
    connected = True
    while True:
        await asyncio.sleep(1)
        if bus.connected != connected:
            connected = bus.connected
            _notice("the bus is back" if connected else "the bus is away; nothing will be missed")


def _notice(text: str) -> None:
    print(f"ftbus: {escape_controls(text)}", file=sys.stderr)
