"""Reads a history from an InfiniteHBD trace, or from what `ftbus monitor --json` printed."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from ftbus import Event, InvalidInput, catalog
from ftbus.codes import format_code, parse_code
from ftbus.errors import first_field_error
from ftbus.events.catalog import node as host
from ftbus.events.catalog import npu, resets
from ftbus.health import read_problem
from ftbus.limits import DATA_FILE_BYTES
from ftbus.textfile import parse_json, read_text
from ftbus_agents.drills.backtest import kinds
from ftbus_agents.drills.backtest.history import FaultHistory, RecordedFault
from ftbus_agents.drills.trace import DAY_S, TraceFault, parse_trace

_Key = tuple[int | str | None, str]
P = TypeVar("P", bound=catalog.Payload)

_LONGEST_DAYS = 36_500
_LONGEST_DELAY_S = 30 * DAY_S  # an event that seems older when it is stored has a wrong time
_LONGEST_LEAD_S = 3600  # and so has one from further in the future
_SAME_S = 1.0  # two reports of one onset differ by less than this
_MINOR, _MAJOR = 1, 2  # the driver's severities


def read_history(path: Path, chips: int) -> FaultHistory:
    """Read a history in either format. `chips` is the number on a node, if the file names none."""
    text, source = read_text(path, DATA_FILE_BYTES), str(path)
    if text.lstrip().startswith("{"):
        history = _from_export(_lines(text, source), source)
    elif _is_export(document := parse_json(text, source)):  # as `jq --slurp` leaves it
        entries = ((each, f"{source}, event {at}") for at, each in enumerate(document, 1))
        history = _from_export(entries, source)
    else:
        history = _from_trace(document, source, chips)
    if not 0 < (days := (history.end_s - history.start_s) / DAY_S) <= _LONGEST_DAYS:
        raise InvalidInput(
            f"{source} covers {days:g} days; a history covers more than 0, and at most 100 years"
        )
    return history


def _from_trace(document: object, source: str, chips: int) -> FaultHistory:
    trace = parse_trace(document, source)
    faults = [_as_its_kind(each, chips) for each in trace]
    times = [at for each in faults for at in (each.start_s, each.end_s) if at < math.inf]
    unlabelled = sum(kinds.kind_of(each.description) is None for each in trace)
    return FaultHistory("InfiniteHBD", faults, min(times), max(times), unlabelled=unlabelled)


def _as_its_kind(fault: TraceFault, chips: int) -> RecordedFault:
    """Words that the table does not know are taken for a chip's, since most fleets list those."""
    device, code = fault.invented_device(chips), fault.invented_code
    recorded = RecordedFault(fault.node, device, code, fault.start_s, fault.end_s)
    if (kind := kinds.kind_of(fault.description)) is None:
        return recorded
    if not kind.on_chip:
        recorded = replace(recorded, device=None, code="")
    return replace(
        recorded,
        finding=kinds.finding_of(kind, fault.description, recorded.device),
        sources=tuple(dict.fromkeys([*[kinds.CHIPS] * kind.on_chip, kind.source])),
        stops_jobs=kind.stops_jobs,
    )


def _is_export(document: object) -> bool:
    first = document[0] if isinstance(document, list) and document else None
    return isinstance(first, dict) and "space" in first


def _lines(text: str, source: str) -> Iterator[tuple[object, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield parse_json(line, source, first_line=number), f"{source}, line {number}"


def _from_export(entries: Iterator[tuple[object, str]], source: str) -> FaultHistory:
    # By id, since exports that overlap are often joined.
    events = {(event := _event(*entry)).id: (event, entry[1]) for entry in entries}
    reader = _ExportReader()
    for event, place in sorted(events.values(), key=lambda each: (each[0].stored, each[0].seq)):
        if event.node is not None:
            reader.read(event, event.node, place)
    if not reader.faults:
        raise InvalidInput(
            f"{source} has no NPU_FAULT or NODE_FAULT, so there is nothing to replay"
        )
    # Nothing is known of the time before the first event, so it must not count as free of faults.
    stored = [event.stored.timestamp() for event, _ in events.values()]
    start_s = min(stored)
    faults = [
        replace(each, start_s=max(each.start_s, start_s), end_s=max(each.end_s, start_s))
        for each in sorted(reader.faults, key=lambda each: each.start_s)
    ]
    ends = (at for each in faults for at in (each.start_s, each.end_s) if at < math.inf)
    return FaultHistory("ftbus", faults, start_s, max(*stored, *ends), reader.inventories)


def _event(entry: object, place: str) -> Event:
    try:
        event = Event.model_validate(entry)
    except ValidationError as error:
        raise InvalidInput(
            f"{place}: not an event from `ftbus monitor --json`: {first_field_error(error)}"
        ) from None
    if event.time.tzinfo is None or event.stored.tzinfo is None:
        raise InvalidInput(f"{place}: its times have no zone; end them with Z for UTC")
    return event


def _payload(kind: catalog.Kind[P], event: Event, place: str) -> P:
    """Return the event's payload, or say what is wrong with it, which `Kind.read` would not."""
    try:
        return kind.payload.model_validate(event.payload)
    except ValidationError as error:
        raise InvalidInput(
            f"{place}: bad payload of {kind.name}: {first_field_error(error)}"
        ) from None


class _ExportReader:
    """Collects faults and inventories from exported events, which it must be given in order.

    A fault is published for each attempt that it hit, and again whenever its count or level
    changes. All those events become one fault.
    """

    def __init__(self) -> None:
        self.faults: list[RecordedFault] = []
        self.inventories: dict[str, npu.Inventory] = {}
        # By node, and then by chip or component and code: where in `faults` each open fault is.
        self._open: dict[str, dict[_Key, int]] = {}

    def read(self, event: Event, node: str, place: str) -> None:
        opened, at = self._open.setdefault(node, {}), event.time.timestamp()
        # A node whose clock was never set dates its faults in 1970.
        error_s = at - event.stored.timestamp()
        if -_LONGEST_DELAY_S <= error_s <= _LONGEST_LEAD_S:
            error_s = 0.0
        at -= error_s
        if npu.NPU_INVENTORY.matches(event) and not event.closes:
            if (inventory := _payload(npu.NPU_INVENTORY, event, place)).chips:
                self.inventories[node] = inventory
        elif npu.NPU_FAULT.matches(event) and not event.closes:
            fault = _payload(npu.NPU_FAULT, event, place)
            severity = _MAJOR if fault.level > npu.Level.SUB_HEALTH else _MINOR
            where, first = _key(fault, place), _first(fault.first, error_s, place)
            self._begin(where, RecordedFault(node, *where, at, math.inf, severity), first)
        elif (problem := read_problem(event)) and (found := problem.node_fault):
            seen = RecordedFault(
                node, found.device, "", at, math.inf, finding=found, sources=(found.source,)
            )
            self._begin((found.component, found.code), seen, _first(found.first, error_s, place))
        elif host.NODE_RECOVERED.matches(event):
            gone = _payload(host.NODE_RECOVERED, event, place)
            self._end(node, (gone.component, gone.code), at)
        elif npu.NPU_RECOVERED.matches(event):
            recovery = _payload(npu.NPU_RECOVERED, event, place)
            self._end(node, _key(recovery, place), at, by_reset=recovery.reason == "reset")
        elif resets.RESET_FAILED.matches(event):
            devices = _payload(resets.RESET_FAILED, event, place).devices
            for (device, _), index in opened.items():
                if device in devices:
                    self.faults[index] = replace(self.faults[index], mended_by_reset=False)
        elif event.name.upper() == catalog.bus.NODE_FORGOTTEN.name:  # of any space
            for key in list(opened):
                self._end(node, key, at)

    def _begin(self, key: _Key, fault: RecordedFault, first: float | None) -> None:
        """`fault` starts at its event's time, and `first` is when its report says it began."""
        opened = self._open[fault.node]
        if first is not None:
            fault = replace(fault, start_s=min(first, fault.start_s))
        if key in opened:
            known = self.faults[opened[key]]
            if first is None or first <= known.start_s + _SAME_S:
                if fault.finding and known.finding and fault.finding.impact > known.finding.impact:
                    self.faults[opened[key]] = replace(known, finding=fault.finding)
                return
            self._end(fault.node, key, fault.start_s)  # the export lacks its recovery
        opened[key] = len(self.faults)
        self.faults.append(fault)

    def _end(self, node: str, key: _Key, at: float, *, by_reset: bool = False) -> None:
        if (index := self._open[node].pop(key, None)) is not None:
            recorded = self.faults[index]
            mended = by_reset or recorded.mended_by_reset
            end_s = max(at, recorded.start_s)
            self.faults[index] = replace(recorded, end_s=end_s, mended_by_reset=mended)


def _first(first: float | None, clock_error_s: float, place: str) -> float | None:
    if first is not None and not math.isfinite(first):
        raise InvalidInput(f"{place}: `first` must be a time, not {first}")
    return None if first is None else first - clock_error_s


def _key(about: npu.Fault | npu.Recovery, place: str) -> tuple[int | None, str]:
    """Return the chip and the code. A switch's fault is published for each chip, and gets None."""
    if about.code.startswith("["):
        return None, about.code
    if (code := parse_code(about.code)) is None:
        raise InvalidInput(f"{place}: {about.code!r} is not a fault code")
    return about.device, format_code(code)
