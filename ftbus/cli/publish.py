"""`ftbus publish`, which publishes one event from its flags, or many from a JSON Lines file."""

import asyncio
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ftbus import limits
from ftbus.cli.options import AsJson, CredentialsFile, Url, option
from ftbus.cli.output import print_json, say
from ftbus.client.bus import Bus, connect, connection_of
from ftbus.errors import BatchFailed, BusError, InvalidInput, Rejected
from ftbus.events.event import Draft, Event
from ftbus.textfile import parse_json, parse_time, read_stream, read_text
from ftbus.wire.events import from_caller

# `monitor --json` prints these fields too, but only the broker and the client may set them.
_IGNORED_FIELDS = frozenset({"seq", "id", "stored", "client", "user", "role"})
# Sizes are checked with the longest id, so that no event passes the check and fails on sending.
_LONGEST_ID = "0" * 25
_TEXT_FIELDS = ("node", "job", "attempt", "condition", "cause", "owner")
_FIELDS = frozenset(
    {"space", "name", "severity", "time", "ranks", "closes", "payload", *_TEXT_FIELDS}
)


def publish(
    space: Annotated[
        str | None, typer.Argument(metavar="SPACE", help="region.category.component")
    ] = None,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Such as DISK_FAILING.")
    ] = None,
    severity: Annotated[
        str | None, typer.Option(help="info (the default), warning, error or fatal.")
    ] = None,
    node: Annotated[str | None, typer.Option(help="The node that the event is about.")] = None,
    job: Annotated[str | None, typer.Option(help="The job that the event hits.")] = None,
    attempt: Annotated[str | None, typer.Option(help="That job's attempt.")] = None,
    rank: Annotated[
        list[int] | None, typer.Option(help="A rank that the event hits; repeatable.")
    ] = None,
    payload: Annotated[str | None, option("JSON", "A JSON object.")] = None,
    condition: Annotated[str | None, typer.Option(help="Open or replace this condition.")] = None,
    close: Annotated[bool, typer.Option("--close", help="Close the condition instead.")] = False,
    file: Annotated[
        Path | None, option("JSONL", "Publish one event a line; - is standard input.")
    ] = None,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Publish an event, or a file of them, and wait until it is stored.

    A file is checked whole first: if a line is bad, nothing is published.

    Example: ftbus publish site.disk.smart DISK_FAILING --severity error --job llama --rank 3
    """
    flags = {
        "space": space, "name": name, "severity": severity, "node": node, "job": job,
        "attempt": attempt, "ranks": rank, "condition": condition, "closes": close or None,
        "payload": None if payload is None else parse_json(payload, "--payload"),
    }  # fmt: skip
    given: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
    if file is not None:
        if given:
            raise InvalidInput("give an event or --file, not both")
        drafts = _read_drafts(file)
    elif space is None or name is None:
        raise InvalidInput(
            "give SPACE and NAME, as in `ftbus publish site.disk.smart DISK_FAILING`"
        )
    else:
        drafts = {"": _checked(Draft(**given))}
    events = asyncio.run(_publish_all(url, credentials, drafts))
    if as_json:
        for event in events:
            print_json(event.model_dump(mode="json"))
    elif len(events) == 1:
        say(f"Stored {events[0].name} as seq {events[0].seq}, id {events[0].id}")
    else:
        say(f"Stored {len(events):,} events, seq {events[0].seq} to {events[-1].seq}")


async def _publish_all(
    url: str | None, credentials: Path | None, drafts: dict[str, Draft]
) -> list[Event]:
    """Send the drafts, a window at a time, and stop after the first window with a failure.

    Each draft's key is its place in the file, or the empty string for an event made from flags.
    """
    stored: list[Event] = []
    places = list(drafts)
    async with connect(url, credentials=credentials, name="cli") as bus:
        if (single := drafts.get("")) and single.closes:
            await _warn_unless_open(bus, single)
        for start in range(0, len(places), limits.WINDOW_EVENTS):
            chunk = places[start : start + limits.WINDOW_EVENTS]
            try:
                stored += await bus.send_batch(drafts[place] for place in chunk)
            except BatchFailed as failure:
                outcomes = dict(zip(chunk, failure.outcomes, strict=True))
                raise _first_error(outcomes, len(stored), len(drafts)) from None
    return stored


def _first_error(outcomes: dict[str, Event | BusError], earlier: int, total: int) -> BusError:
    """Return a window's first error. For a file, add its line, and say what became of the rest."""
    failures = {place: each for place, each in outcomes.items() if isinstance(each, BusError)}
    place, error = next(iter(failures.items()))
    if total == 1:
        return error
    stored = earlier + len(outcomes) - len(failures)
    rest = "were refused" if isinstance(error, Rejected) else "failed"
    return type(error)(
        f"{place}: {error}. Up to {next(reversed(outcomes))}, {stored} events were stored and "
        f"{len(failures)} {rest}; no later one was sent"
    )


async def _warn_unless_open(bus: Bus, draft: Draft) -> None:
    """Warn if the condition to close is not open, since a typing error would look like success."""
    welcome = connection_of(bus).welcome
    node = (welcome and welcome.node) or draft.node
    async with bus.watch(f"space={draft.space}") as watch:
        if replace(draft, node=node).key not in watch.open:
            print("ftbus: nothing is open under that space, node and condition", file=sys.stderr)


def _checked(draft: Draft) -> Draft:
    """Return the draft, or raise the InvalidInput that sending it would raise."""
    from_caller(draft, _LONGEST_ID, "cli", time.time())
    return draft


def _read_drafts(file: Path) -> dict[str, Draft]:
    """Read and check every line. Each draft's key is its place, such as `a.jsonl, line 3`."""
    source = "standard input" if str(file) == "-" else str(file)
    most = limits.DATA_FILE_BYTES
    text = (
        read_stream(sys.stdin.buffer, source, most) if str(file) == "-" else read_text(file, most)
    )
    drafts = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.lstrip("\ufeff").rstrip():
            fields = parse_json(line, source, first_line=number)
            place = f"{source}, line {number}"
            try:
                drafts[place] = _checked(_draft_from(fields))
            except InvalidInput as error:
                raise InvalidInput(f"{place}: {error}") from None
    if not drafts:
        raise InvalidInput(f"{source} holds no events")
    return drafts


def _draft_from(line: object) -> Draft:
    """Make a draft from one line's JSON, in which keys may have any case and null means absent."""
    if not isinstance(line, dict):
        raise InvalidInput("each line must be one JSON object")
    fields = {key.lower(): value for key, value in line.items() if value is not None}
    if len(fields) < sum(value is not None for value in line.values()):
        raise InvalidInput("a field is given twice, in two spellings")
    if unknown := sorted(fields.keys() - _FIELDS - _IGNORED_FIELDS):
        raise InvalidInput(f"unknown field {unknown[0]!r}; your own data goes in the payload")
    if missing := [key for key in ("space", "name") if key not in fields]:
        raise InvalidInput(f"the field {missing[0]!r} is missing")
    for key in _TEXT_FIELDS:
        if type(fields.get(key)) is int:
            fields[key] = str(fields[key])
    if isinstance(ranks := fields.get("ranks"), list):
        fields["ranks"] = [_coerce_int(each) for each in ranks]
    if "time" in fields:
        fields["time"] = parse_time(fields["time"])
    return Draft(**{key: value for key, value in fields.items() if key in _FIELDS})


def _coerce_int(value: object) -> object:
    """Turn `"3"` or `3.0` into 3. Any other value is left for the event's own checks."""
    if isinstance(value, str) and value.isascii() and value.strip().isdigit() and len(value) < 20:
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
