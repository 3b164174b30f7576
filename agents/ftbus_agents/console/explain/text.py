"""Lays an incident's report out as lines of text."""

from collections.abc import Iterable
from datetime import datetime

from rich.text import Text

from ftbus.cli.output import SEVERITY_STYLES, console, plain
from ftbus.cli.text import span
from ftbus.events.catalog import ranks, recovery, repairs, resets, scheduling
from ftbus_agents.console.explain.recoveries import recovery_sentences
from ftbus_agents.console.explain.report import (
    GradedFault,
    HungRanks,
    IncidentHeading,
    IncidentReport,
    TimelineEntry,
)
from ftbus_agents.console.phrases import job_and_ranks, job_tag, numbered

# The web view has the same words.
HEADINGS = {
    "faults": "Faults, and how they were graded",
    "stacks": "Where the ranks were",
    "recoveries": "Recovery",
    "timeline": "Timeline",
    "undo": "To undo",
    "gaps": "What may be missing here",
    "others": "Other incidents",
}
TIMELINE_NOTE = "each step names who took it, and how long after its cause"
_ACTIONS = {
    each.name
    for each in (
        scheduling.NODE_HELD, scheduling.JOB_EVACUATE, scheduling.JOB_MOVING,
        scheduling.JOB_RESCHEDULED, resets.RESET_REQUESTED, resets.RESET_ORDERED,
        resets.DEVICE_ISOLATED, repairs.REPAIR_REQUESTED, recovery.JOB_RECOVERING,
        ranks.FTB_MPI_PROCS_ABORTED,
    )
}  # fmt: skip


def why_heading(report: IncidentReport) -> str:
    """Head the reasons in `why_not` so that they do not deny what the timeline shows was done."""
    if any(each.name in _ACTIONS for each in report.timeline):
        return "Why ftbus has not done more" if report.incident.open else "Why ftbus did no more"
    return "Why ftbus has not acted" if report.incident.open else "Why ftbus did not act"


def nothing_to_undo(report: IncidentReport) -> str:
    if report.incident.open:
        return "No command is needed. The incident ends when its cause is gone."
    return "Nothing is left to undo."


def report_lines(report: IncidentReport, width: int) -> list[Text]:
    def section(title: str, rows: Iterable[str]) -> list[Text]:
        lines = [line for row in rows for line in _wrap_after(Text("  "), plain(row), width)]
        return [Text(), plain(title, "bold"), *lines] if lines else []

    incident, cost = report.incident, report.chip_hours
    state = "still open after" if incident.open else "over after"
    stories = map(recovery_sentences, report.recoveries)
    lines = [
        *_wrap_after(Text(), plain(incident.title, "bold"), width),
        plain(f"Began {local_time(incident.began)}; {state} {span(report.duration_s)}."),
        *(_wrap_after(Text(), plain(report.note), width) if report.note else ()),
        *section(HEADINGS["faults"], map(fault_line, report.faults)),
        *_stack_lines(report.stacks, width),
        *(line for each in stories for line in section(HEADINGS["recoveries"], each)),
        *section(why_heading(report), report.why_not),
        Text(),
        Text.assemble(plain(HEADINGS["timeline"], "bold"), plain(f" ({TIMELINE_NOTE})")),
    ]
    for entry in report.timeline:
        lines += _entry_lines(entry, width)
    lost = (
        f"{chip_hours(cost.out_of_service)} out of service, {chip_hours(cost.jobs_stopped)} in "
        "stopped jobs; work since a checkpoint is not counted"
    )
    lines += section("Chip-hours lost" + " so far" * incident.open, [lost])
    lines += [Text(), plain(HEADINGS["undo"], "bold")]
    # Never wrapped, so that it can be pasted.
    commands = [plain(f"  {each.command}  # {each.effect}") for each in report.undo]
    lines += commands or [plain(f"  {nothing_to_undo(report)}")]
    lines += section(HEADINGS["gaps"], report.gaps)
    return lines + section(HEADINGS["others"], map(_other_line, report.others))


def fault_line(fault: GradedFault) -> str:
    attempt = f" (attempt {fault.attempt})" if fault.attempt else ""
    hit = f"job {job_and_ranks(fault.job, fault.ranks)}{attempt}" if fault.job else "no job"
    rule = f": {fault.rule}" if fault.rule else ""
    where = fault.node if fault.device is None else f"{fault.node} chip {fault.device}"
    if not fault.closes:
        return f"{fault.code} on {where} is {fault.level}{rule}. It hit {hit}."
    part = f" {fault.component}" * (fault.component not in ("", fault.code))
    graded = f"{fault.code} on {where}{part} has the impact {fault.level}"
    return f"{graded}, and {fault.closes}. It hit {hit}. {fault.advice}".strip()


def _stack_lines(groups: list[HungRanks], width: int) -> list[Text]:
    lines = [Text(), plain(HEADINGS["stacks"], "bold")] if groups else []
    for group in groups:
        more = f" and {unlisted:,} more" if (unlisted := group.count - len(group.ranks)) else ""
        who = numbered("rank", group.ranks) + more + ", to blame" * group.blamed
        lines += _wrap_after(Text("  "), plain(f"{who}:"), width)
        for frame in group.stack:
            lines += _wrap_after(Text("    "), plain(frame), width)
    return lines


def _entry_lines(entry: TimelineEntry, width: int) -> list[Text]:
    head = Text.assemble(
        plain(f"{'+' + span(entry.after_s):>9} ", "dim"),
        plain(entry.name, "bold" if entry.severity == "info" else SEVERITY_STYLES[entry.severity]),
        " " * max(1, 24 - len(entry.name)),
    )
    notes = [
        entry.by,
        entry.took_s is not None and span(entry.took_s),
        entry.count > 1 and f"{entry.count:,} events",
    ]
    parts = [
        plain(entry.node or ""),
        job_tag(entry.job, entry.ranks),
        plain(entry.text),
        plain(f"({', '.join(note for note in notes if isinstance(note, str))})", "dim"),
    ]
    return _wrap_after(head, Text(" ").join(filter(None, parts)), width)


def _other_line(other: IncidentHeading) -> str:
    return f"--event {other.seq}: {local_time(other.began)}{', open' * other.open}, {other.title}"


def _wrap_after(head: Text, body: Text, width: int) -> list[Text]:
    """Wrap `body` to the right of `head`, with a hanging indent."""
    wrapped = body.wrap(console(), max(20, width - head.cell_len))
    for line in wrapped:
        line.rstrip()
    indent = Text(" " * head.cell_len)
    return [Text.assemble(indent if at else head, line) for at, line in enumerate(wrapped)]


def local_time(time: float) -> str:
    return f"{datetime.fromtimestamp(time).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def chip_hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 1 else f"{hours:.4f}" if hours else "0"
