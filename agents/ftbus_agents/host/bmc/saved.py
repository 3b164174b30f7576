"""Reads saved event logs and Redfish resources, for `ftbus health scan`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ftbus.errors import InvalidInput
from ftbus.textfile import read_json, read_text
from ftbus_agents.host.bmc.parts import TypedResource, judge_parts
from ftbus_agents.host.bmc.resources import Resource, objects, text
from ftbus_agents.host.bmc.sel import SelAssertion, SelEntry, pair, parse_sel
from ftbus_agents.host.bmc.symptoms import merge
from ftbus_agents.host.source import HostReport, Symptom


def scan_sel(path: Path) -> Iterator[HostReport]:
    """Read what `ipmitool sel list` printed. With no sensors to ask, all that is unended counts."""
    listing = read_text(path)
    entries = list(parse_sel(listing.splitlines()))
    if not entries and listing.strip() not in ("", "SEL has no entries"):
        raise InvalidInput(f"{path} is not the output of: ipmitool sel list")
    assertions: list[SelAssertion] = []
    for entry in entries:
        if corrected := pair(assertions, [entry]):
            yield HostReport(corrected, time=entry.time)
    ends = entries[-1].time if entries else None
    yield HostReport(merge(each.symptom() for each in assertions), time=ends)


def scan_redfish(path: Path) -> Iterator[HostReport]:
    """Read one resource, or a folder of them such as DMTF's mockup creator saves."""
    files = sorted(path.rglob("*.json")) if path.is_dir() else [path]
    resources = [each for file in files for each in _typed(read_json(file))]
    if not resources:
        raise InvalidInput(f"{path} holds no Redfish resource: nothing there has an @odata.type")
    entries = (fields for schema, fields in resources if schema == "LogEntry")
    yield HostReport(merge([*judge_parts(resources), *_judge_log(entries)]))


def _typed(document: Any) -> Iterator[TypedResource]:
    """Yield the resource, and the members that a collection has inline."""
    for fields in (document, *objects(document, "Members")):
        if schema := text(fields, "@odata.type").lstrip("#").partition(".")[0]:
            yield TypedResource(schema, fields)


def _judge_log(log: Iterable[Resource]) -> list[Symptom]:
    """Pair the log's entries that mirror the SEL. Of the other kinds, nothing tells the end."""
    assertions: list[SelAssertion] = []
    for fields in sorted(log, key=lambda fields: text(fields, "Created")):
        number = fields.get("SensorNumber")
        sensor = text(fields, "SensorType").replace(" / Converter", "")
        sensor += f" #{number:#04x}" if isinstance(number, int) else ""
        event = text(fields, "EntryCode").replace(" - ", " ")
        # A threshold's end has the same code as its start, but the severity OK.
        asserted = text(fields, "Severity") != "OK" or " going " not in event
        pair(assertions, [SelEntry(0, "", sensor, event, asserted)])
    return [each.symptom() for each in assertions]
