"""Lays the fleet's summary out as lines of text and as JSON, for `status` and `top`. No I/O."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import msgspec
from rich.text import Text

from ftbus.cli.output import SEVERITY_STYLES, plain
from ftbus.cli.text import escape_controls, span
from ftbus.wire.messages import SubscriberStatus
from ftbus_agents.console.phrases import counted, job_and_ranks
from ftbus_agents.console.summary import FleetSummary, JobRow, SummaryRow

TITLES = {
    "pages": "Needs an operator",
    "pauses": "Automation is paused",
    "outages": "Outages",
    "faults": "Faults",
    "recoveries": "Recoveries under way",
    "slow_ranks": "Slow ranks",
    "failed_sources": "Health sources that have failed",
    "refused_reloads": "Files that were not reloaded",
    "silent": "Silent agents",
    "scheduler_warnings": "Scheduler warnings",
    "resets": "Resets under way",
    "repairs": "Reboots and burn-ins under way",
    "deferred": "Actions that must wait",
    "planned": "With --act",
    "holds": "Holds",
    "flagged": "Nodes that keep failing",
    "silences": "Silences",
}


class ScreenSize(NamedTuple):
    """The room that the output may take, in columns and rows."""

    width: int
    height: int

    def rows_of(self, *lines: Text) -> int:
        """Return how many rows these lines take once the terminal has wrapped them."""
        return sum(max(1, math.ceil(line.cell_len / self.width)) for line in lines)


class _Section(NamedTuple):
    """A titled list, with the function that turns one of its rows into a line."""

    title: str
    rows: Sequence[Any]
    line: Callable[[Any], Text]


def headline(summary: FleetSummary) -> list[Text]:
    """Return the four lines that count nodes, chips and jobs, and say what automation does."""
    jobs = Counter(each.state for each in summary.jobs)
    paused = "PAUSED, " * bool(summary.items["pauses"])
    running = [f"{name} {summary.broker.mode(name)}" for name in summary.broker.controllers()]
    alarming = bool(paused) or summary.breaker != "armed"
    return [
        _counts_line("Nodes", summary.nodes),
        _counts_line("Chips", summary.chips),
        _counts_line("Jobs", jobs),
        _labelled(
            "Auto", f"{paused}breaker {summary.breaker}, {', '.join(running)}", "yellow" * alarming
        ),
    ]


def _counts_line(label: str, counts: Mapping[str, int]) -> Text:
    parts = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    return _labelled(label, f"{sum(counts.values()):,}: {parts}" if parts else "none")


def _labelled(label: str, text: str, style: str = "") -> Text:
    return Text.assemble(plain(f"{label:<6}", "bold"), plain(text, style))


def condition_line(item: SummaryRow, now: float) -> Text:
    return Text(" ").join(plain(*part) for part in _condition_parts(item, now) if part[0])


def _condition_parts(item: SummaryRow, now: float) -> list[tuple[str, str]]:
    """Return the words of a row, each with its style. Some may be empty."""
    return [
        (f"{item.severity:<7}", SEVERITY_STYLES[item.severity]),
        (f"{age(now - item.since):>7}", "dim"),
        (item.node or "", "bold"),
        (f"[{job_and_ranks(item.job, item.ranks)}]" if item.job else "", "cyan"),
        (item.text, ""),
    ]


def age(seconds: float) -> str:
    return span(seconds) if seconds >= 10 else f"{max(0, seconds):.0f} s"


def job_line(job: JobRow) -> Text:
    notes = ": ".join(
        filter(None, [f"on {counted(job.nodes, 'node')}" * bool(job.nodes), job.reason])
    )
    return Text(" ").join([plain(f"{job.state:<10}"), plain(job.job, "cyan"), plain(notes)])


def _subscriber_line(each: SubscriberStatus) -> Text:
    away = "" if each.connected else ", not connected"
    return plain(f"{each.name} ({each.scope}): {counted(each.lag, 'event')} behind{away}")


def status_lines(summary: FleetSummary, screen: ScreenSize | None) -> list[Text]:
    """Return the output of `ftbus status`.

    With a screen, it is cut to fit, but each section keeps at least one row. With None, every row
    is given in full.
    """
    lines, sections = _head(summary), _sections(summary)
    room = None if screen is None else screen.height - screen.rows_of(*lines) - len(sections) - 1
    shares = _rows_per_section([len(each.rows) for each in sections], room)
    lines += [Text()] * bool(sections)
    head = len(lines)
    for (title, rows, line), share in zip(sections, shares, strict=True):
        count = f"{len(rows):,}" if share == len(rows) else f"{share} of {len(rows):,}; see --all"
        lines.append(Text.assemble(plain(title, "bold"), f" ({count})"))
        lines += [Text("  ") + line(row) for row in rows[:share]]
    if screen is not None and room is not None:
        _truncate(lines[head:], screen, spare=max(0, room - sum(shares)))
    return lines


def status_text(summary: FleetSummary) -> str:
    """Return every row in full with no styles, since Rich takes seconds over those of a storm."""

    def words(row: Any, line: Callable[[Any], Text]) -> str:
        if not isinstance(row, SummaryRow):
            return line(row).plain
        parts = _condition_parts(row, summary.time)
        return escape_controls(" ".join([text for text, _ in parts if text]))

    sections = _sections(summary)
    lines = [each.plain for each in _head(summary)] + [""] * bool(sections)
    for title, rows, line in sections:
        lines.append(f"{title} ({len(rows):,})")
        lines += [f"  {words(row, line)}" for row in rows]
    return "\n".join(lines) + "\n"


def _head(summary: FleetSummary) -> list[Text]:
    broker = summary.broker
    kept = (
        f"{counted(broker.head - broker.first + 1, 'event')} in {broker.store_bytes / 2**20:,.1f}"
    )
    lines = [plain(f"! {each}", "yellow") for each in summary.warnings] + headline(summary)
    if leaders := ", ".join(filter(None, broker.controllers().values())):
        lines.append(_labelled("Lead", leaders))
    lines.append(_labelled("Bus", f"{kept} MiB, {counted(broker.clients, 'client')}, {broker.url}"))
    if not any(summary.items.values()):
        lines += [Text(), plain(all_clear(summary))]
    return lines


def _truncate(lines: list[Text], screen: ScreenSize, spare: int) -> None:
    """Truncate long lines in place, but let the first ones wrap into the spare rows.

    The first lines are pages, and a page ends with its remedy.
    """
    for line in lines:
        if (more := screen.rows_of(line) - 1) <= spare:
            spare -= more
        else:
            line.truncate(screen.width, overflow="ellipsis")


def all_clear(summary: FleetSummary) -> str:
    """Say that nothing is open, and claim no more than this user can know."""
    if not summary.nodes:
        return "No agent has reported a node yet."
    if summary.broker.blind_spot:
        return f"No fault that the user {summary.broker.user} may see."
    if not all(summary.broker.controllers().values()):
        return "No open faults."
    return "No open faults, and nothing for --act to do."


def _sections(summary: FleetSummary) -> list[_Section]:
    sections = [
        _Section(title, summary.items[name], lambda item: condition_line(item, summary.time))
        for name, title in TITLES.items()
    ]
    subscribers = sorted(summary.broker.subscribers, key=lambda each: -each.lag)
    sections.append(_Section("Jobs", summary.jobs, job_line))
    sections.append(_Section("Subscribers", subscribers, _subscriber_line))
    return [each for each in sections if each.rows]


def _rows_per_section(wanted: list[int], room: int | None) -> list[int]:
    """Deal the rows out to the sections in turn, so that a storm of faults hides no other one."""
    if room is None:
        return wanted
    shares = [1] * len(wanted)
    while sum(shares) < room and shares != wanted:
        for index, most in enumerate(wanted):
            shares[index] += shares[index] < most and sum(shares) < room
    return shares


def as_json(summary: FleetSummary) -> dict[str, Any]:
    return {
        "time": summary.time,
        "partial": summary.broker.blind_spot is not None,
        "warnings": summary.warnings,
        "nodes": summary.nodes,
        "chips": summary.chips,
        "controllers": summary.broker.controllers(),
        "acting": summary.broker.acting(),
        "only": summary.broker.scopes(),
        "breaker": summary.breaker,
        **{name: list(map(_fields_of, items)) for name, items in summary.items.items()},
        "jobs": list(map(asdict, summary.jobs)),
        "broker": msgspec.to_builtins(summary.broker),
    }


def _fields_of(row: SummaryRow) -> dict[str, Any]:
    """Do as `asdict` does, but copy no payload, which would take seconds in a storm."""
    return {name: getattr(row, name) for name in row.__dataclass_fields__}
