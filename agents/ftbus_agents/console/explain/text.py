"""An explanation as lines of text."""

from collections.abc import Iterable
from datetime import datetime

from rich.text import Text

from ftbus.cli.output import SEVERITY_STYLES, console, plain
from ftbus.cli.text import span
from ftbus_agents.console.explain.explanation import Explanation, Grading, Mention, Step
from ftbus_agents.console.phrases import numbered, whom


def explanation_lines(explanation: Explanation, width: int) -> list[Text]:
    def section(title: str, rows: Iterable[str]) -> list[Text]:
        lines = [line for row in rows for line in _hanging(Text("  "), plain(row), width)]
        return [Text(), plain(title, "bold"), *lines] if lines else []

    incident, cost = explanation.incident, explanation.chip_hours
    state = "still open after" if incident.open else "over after"
    lines = [
        *_hanging(Text(), plain(incident.title, "bold"), width),
        plain(f"Began {_when(incident.began)}; {state} {span(explanation.duration_s)}."),
        *section("Graded", map(_grading, explanation.faults)),
        *section("Why nothing was done, or no more", explanation.why_not),
        Text(),
        Text.assemble(plain("Timeline", "bold"), plain(" (who, and how long after its cause)")),
    ]
    for step in explanation.timeline:
        lines += _step(step, width)
    lost = (
        f"{_hours(cost.out_of_service)} out of service, {_hours(cost.jobs_stopped)} in stopped "
        "jobs; work since a checkpoint is not counted"
    )
    lines += section("Chip-hours lost" + " so far" * incident.open, [lost])
    nothing = "No command: it ends with its cause." if incident.open else "Nothing is left to undo."
    lines += [Text(), plain("To undo", "bold")]
    # Never wrapped, so that it can be pasted.
    commands = [plain(f"  {each.command}  # {each.effect}") for each in explanation.undo]
    lines += commands or [plain(f"  {nothing}")]
    lines += section("Gaps", explanation.gaps)
    return lines + section("Other incidents", map(_other, explanation.others))


def _grading(fault: Grading) -> str:
    attempt = f" (attempt {fault.attempt})" if fault.attempt else ""
    hit = f"job {whom(fault.job, fault.ranks)}{attempt}" if fault.job else "no job"
    rule = f": {fault.rule}" if fault.rule else ""
    where = f"{fault.node} {numbered('chip', [fault.device])}"
    return f"{fault.code} on {where} is {fault.level}{rule}. It hit {hit}."


def _step(step: Step, width: int) -> list[Text]:
    head = Text.assemble(
        plain(f"{'+' + span(step.after_s):>9} ", "dim"),
        plain(step.name, "bold" if step.severity == "info" else SEVERITY_STYLES[step.severity]),
        " " * max(1, 24 - len(step.name)),
    )
    notes = [
        step.by,
        step.took_s is not None and span(step.took_s),
        step.count > 1 and f"{step.count:,} events",
    ]
    parts = [
        plain(step.node or ""),
        plain(f"[{whom(step.job, step.ranks)}]" if step.job else "", "cyan"),
        plain(step.text),
        plain(f"({', '.join(note for note in notes if isinstance(note, str))})", "dim"),
    ]
    return _hanging(head, Text(" ").join(filter(None, parts)), width)


def _other(other: Mention) -> str:
    return f"--event {other.seq}: {_when(other.began)}{', open' * other.open}, {other.title}"


def _hanging(head: Text, body: Text, width: int) -> list[Text]:
    wrapped = body.wrap(console(), max(20, width - head.cell_len))
    for line in wrapped:
        line.rstrip()
    indent = Text(" " * head.cell_len)
    return [Text.assemble(indent if at else head, line) for at, line in enumerate(wrapped)]


def _when(time: float) -> str:
    return f"{datetime.fromtimestamp(time).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 1 else f"{hours:.4f}"
