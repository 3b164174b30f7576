"""Writes a period's incidents as CSV, in such a way that a spreadsheet changes and runs nothing."""

import csv
import io
import math
import re
from datetime import datetime
from functools import lru_cache

from ftbus.cli.text import escape_controls
from ftbus.incidents.summary import FaultSummary, IncidentSummary
from ftbus_agents.console.report.figures import chip_hours_in, rack_of
from ftbus_agents.console.report.period import local, utc_offset

COLUMNS = (
    "event", "began", "ended", "time_zone", "kind", "failure", "source", "code", "level", "node",
    "rack", "chip", "die_id", "component", "description", "other_faults", "jobs", "detect_s",
    "recover_s", "repair_s", "chip_hours_out_of_service", "chip_hours_in_stopped_jobs", "remedy",
    "needed_a_person",
)  # fmt: skip
_MOST_LISTED = 20  # in one cell
_HEX_CODE = re.compile("[0-9A-F]{8}")
# No spreadsheet changes these, although they begin with no letter: a die id, and one word of ours.
_PLAIN = re.compile(r"[0-9A-F]{8}(-[0-9A-F]{8}){4}|\(several\)")
# Excel reads these as a truth value or a date, although they begin with a letter: "dec-1", say.
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_CONVERTED = re.compile(rf"(true|false|({_MONTHS})[a-z]*[\W\d]*\d)\s*", re.IGNORECASE)


def as_csv(incidents: list[IncidentSummary], now: float) -> bytes:
    """Return the file. Without its byte order mark, Excel would garble Chinese."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(COLUMNS)
    writer.writerows(_row(each, now) for each in incidents)
    return text.getvalue().encode("utf-8-sig")


def _row(incident: IncidentSummary, now: float) -> list[object]:
    worst, *others = incident.faults
    began, so_far = local(incident.began), [(0.0, now)]
    # Both times have one offset, so that their difference is right across a change of the clocks.
    ended = (
        datetime.fromtimestamp(incident.ended, began.tzinfo) if incident.ended < math.inf else None
    )
    recoveries = [took for job in incident.jobs for took in job.recovered_in_s]
    stopped = (loss for job in incident.jobs for loss in job.lost)
    return [
        incident.seq,
        began.isoformat(" ")[:19],
        ended.isoformat(" ")[:19] if ended else "",
        utc_offset(began),
        incident.kind,
        "yes" if incident.is_failure else "no",
        _text(worst.source),
        f"0x{worst.code}" if _HEX_CODE.fullmatch(worst.code) else _text(worst.code),
        *map(_text, (worst.level, worst.node, rack_of(incident).replace("(none)", ""))),
        "" if worst.device is None else worst.device,
        *map(_text, (worst.die_id, worst.component, worst.description)),
        _listed([*map(_other_fault, others)]),
        _listed([each.job for each in incident.jobs if each.job]),
        *map(_seconds, (incident.detect_s, max(recoveries, default=None), incident.repair_s)),
        round(chip_hours_in(incident.out_of_service, so_far), 4),
        round(chip_hours_in(stopped, so_far), 4),
        incident.remedy,
        incident.person or ("no" if ended else ""),
    ]


def _other_fault(fault: FaultSummary) -> str:
    chip = "" if fault.device is None else f" chip {fault.device}"
    return f"{fault.node}{chip} {fault.code}" + f" die {fault.die_id}" * bool(fault.die_id)


def _seconds(seconds: float | None) -> float | str:
    return "" if seconds is None else round(seconds, 3)


def _listed(items: list[str]) -> str:
    more = [f"and {len(items) - _MOST_LISTED} more"] * (len(items) > _MOST_LISTED)
    return _text(" | ".join(items[:_MOST_LISTED] + more))


@lru_cache(maxsize=2**16)
def _text(text: str | None) -> str:
    """Put an apostrophe before text that a spreadsheet might run, or take for a number or a date.

    Where the list separator is a semicolon, Excel starts a new cell at each one, quoted or not. So
    what follows a semicolon is treated in the same way.
    """
    text = escape_controls(text or "")
    is_word = text[:1].isalpha() and not _CONVERTED.fullmatch(text)
    is_safe = not text or is_word or _PLAIN.fullmatch(text)
    return re.sub(r';(?=[\s"]*[-=+@])', ";'", text if is_safe else f"'{text}")
