"""The commands `ftbus silence add`, `list` and `remove`."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Annotated

import typer

from ftbus import InvalidInput
from ftbus.cli.options import AsJson, CredentialsFile, Url
from ftbus.cli.output import print_json, print_table, say
from ftbus.codes import format_code, parse_code, parse_switch_code
from ftbus.events.catalog import operators
from ftbus.health import Impact, Problem
from ftbus.hostlist import compress
from ftbus_agents.console.operator import actions
from ftbus_agents.console.operator.session import (
    NO_REASON,
    OperatorSession,
    OptionalNodes,
    Reason,
    about,
    lifetime,
    open_session,
)
from ftbus_agents.console.phrases import clock_time, counted, silenced_faults
from ftbus_agents.fleet.names import SILENCES
from ftbus_agents.fleet.selector import first_few
from ftbus_agents.fleet.silences import SOURCE_NAMES, OpenSilence, silence_over
from ftbus_agents.fleet.state import Fleet, NodeState

silence = typer.Typer()

_ONE_COMMAND_S = 10.0  # within which one command's events are stored
_WORD = re.compile(r"[^\s*?]{1,64}")


@dataclass(frozen=True, slots=True)
class SilenceRow:
    """One silence, with the nodes on which it ends at the same time. Its fields are JSON keys."""

    id: str
    code: str | None
    source: str | None
    actions: bool  # False: it stops only pages
    nodes: list[str]
    until: float
    overdue: bool  # its time is up, and no controller has ended it yet
    by: str | None
    reason: str
    faults: int  # the open faults that it covers


def _word(text: str) -> str:
    if not (_WORD.fullmatch(text) and text.isprintable()):
        raise typer.BadParameter("it is one word of at most 64 characters, with no wildcards")
    return text.rstrip("/") or text


def _code(text: str) -> str:
    """Spell a chip's or a switch's code as the agents do. A node fault's code is left as it is."""
    is_a_chips = text.lower().startswith("0x") or len(text) >= len(format_code(0)) - 1
    if is_a_chips and (number := parse_code(text)) is not None:
        return format_code(number)
    return parse_switch_code(text) or _word(text)


def check_source(source: str | None, fleet: Fleet) -> None:
    """Refuse a name that would silence nothing. A newer agent's source is known by its reports."""
    known = {*SOURCE_NAMES, *(each.node_fault.source for each in fleet.problems if each.node_fault)}
    if source is not None and source not in known:
        raise InvalidInput(f"there is no source {source!r}; they are {', '.join(sorted(known))}")


@silence.command()
def add(
    lasts_s: Annotated[
        float, typer.Option("--for", metavar="TIME", parser=lifetime, help="How long it lasts.")
    ],
    reason: Reason,
    hosts: OptionalNodes = None,
    code: Annotated[
        str | None,
        typer.Option(
            "--code", metavar="CODE", parser=_code, help="A chip's code, or that of a node's fault."
        ),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--source",
            metavar="SOURCE",
            parser=_word,
            help="Every fault from this source, such as chips, kernel or bmc.",
        ),
    ] = None,
    stop_actions: Annotated[
        bool,
        typer.Option("--actions", help="Also stop the holds, drains and remedies that follow."),
    ] = False,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Stop the pages for some faults for a time, on the given nodes or on all.

    The faults are still recorded and shown. A fatal one still ends and moves the job that it hits.

    Example: ftbus silence add rack=r2 --code 81078603 --for 2h --reason 'switch work'
    """
    if code is None and source is None:
        raise InvalidInput("say what to silence, with --code or --source")
    rule = operators.SilenceRule(
        reason=reason, lasts_s=lasts_s, code=code, source=source, actions=stop_actions
    )

    async def main() -> tuple[SilenceRow, list[Problem]]:
        async with open_session(url, credentials, filter=about(hosts)) as session:
            if not (names := [each.name for each in _selected(session, hosts)]):
                raise InvalidInput("no agent has reported a node yet, so there is none to silence")
            check_source(source, session.fleet)
            await session.send(actions.silencing(names, rule, session.user))
            id = actions.id_for_silence(session.user, rule)
            made = _with_id(map(session.fleet.node, names), id)
            return _row(session, made), _covered(session, made)

    row, covered = asyncio.run(main())
    if as_json:
        print_json(asdict(row))
        return
    where, until = compress(row.nodes), clock_time(row.until)
    say(f"Silence {row.id}: {silenced_faults(rule)} on {where}, until {until}.")
    if stop_actions:
        say("It stops pages and actions: no hold, drain, reset, isolation or reboot follows.")
    else:
        say("It stops pages only. Holds, drains, resets and reboots go on; --actions stops those.")
    say("A fatal fault still ends the job that it hits, and keeps new work off its chips.")
    fatal = sum(each.impact is Impact.ABORT for each in covered)
    some_fatal = f", {fatal:,} fatal" * bool(fatal)
    say(f"It covers {counted(len(covered), 'open fault')}{some_fatal}.")


@silence.command("list")
def list_silences(
    hosts: OptionalNodes = None,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Show each silence, what it stops, and how many open faults it covers.

    Example: ftbus silence list rack=r2
    """

    async def main() -> list[SilenceRow]:
        async with open_session(url, credentials, role=None, filter=about(hosts)) as session:
            return _rows(session, [s for node in _selected(session, hosts) for s in node.silences])

    rows = asyncio.run(main())
    if as_json:
        print_json(list(map(asdict, rows)))
    elif not rows:
        say("Nothing is silenced.")
    else:
        columns = ["ID", "CODE", "SOURCE", "STOPS", "NODES", "FAULTS", "UNTIL", "BY", "REASON"]
        print_table(columns, map(_cells, rows))


def _cells(row: SilenceRow) -> list[object]:
    stops = "pages, actions" if row.actions else "pages"
    until = clock_time(row.until) + " (overdue: no controller has ended it)" * row.overdue
    where = compress(row.nodes)
    return [row.id, row.code, row.source, stops, where, row.faults, until, row.by, row.reason]


@silence.command()
def remove(
    id: Annotated[str, typer.Argument(metavar="ID", help="As `ftbus silence list` shows it.")],
    hosts: OptionalNodes = None,
    reason: Reason = NO_REASON,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """End one silence early, on the given nodes or on all. What is still wrong then pages.

    Example: ftbus silence remove 3fa2c1 --reason 'the switch is back'
    """

    async def main() -> list[SilenceRow]:
        async with open_session(url, credentials, filter=about(hosts)) as session:
            nodes = _selected(session, hosts)
            if not (found := _with_id(nodes, id)):
                ids = sorted({SILENCES.suffix(s.event) for node in nodes for s in node.silences})
                others = f"; the ids are {first_few(ids)}" if ids else ", nor any other"
                raise InvalidInput(f"there is no silence {id!r}{' there' * bool(hosts)}{others}")
            rows = _rows(session, found)
            await session.send(actions.ending_silences((each.event for each in found), reason))
            return rows

    rows = asyncio.run(main())
    if as_json:
        print_json(list(map(asdict, rows)))
    for row in () if as_json else rows:
        say(f"Ended silence {row.id} ({row.by}) on {compress(row.nodes)}: {row.reason}")
        say(f"It covered {counted(row.faults, 'open fault')}.")


def _selected(session: OperatorSession, hosts: list[str] | None) -> list[NodeState]:
    nodes = session.fleet.nodes
    return session.select(hosts) if hosts else [nodes[name] for name in sorted(nodes)]


def _with_id(nodes: Iterable[NodeState], id: str) -> list[OpenSilence]:
    return [each for node in nodes for each in node.silences if SILENCES.suffix(each.event) == id]


def _rows(session: OperatorSession, silences: list[OpenSilence]) -> list[SilenceRow]:
    """Join the nodes of each `silence add`. A renewal on only some of them is a row of its own."""
    groups: dict[object, list[OpenSilence]] = {}
    began: dict[object, float] = {}
    for each in sorted(silences, key=lambda each: each.event.seq):
        same = each.event.condition, each.event.user, each.payload
        if each.stored_at > began.setdefault(same, each.stored_at) + _ONE_COMMAND_S:
            began[same] = each.stored_at
        groups.setdefault((same, began[same]), []).append(each)
    return [_row(session, group) for group in groups.values()]


def _row(session: OperatorSession, silences: list[OpenSilence]) -> SilenceRow:
    last = silences[-1]
    rule, until = last.payload, last.stored_at + last.payload.lasts_s
    return SilenceRow(
        SILENCES.suffix(last.event), rule.code, rule.source, rule.actions,
        sorted(each.event.node or "" for each in silences), until, until < session.now(),
        last.event.user, rule.reason, len(_covered(session, silences)),
    )  # fmt: skip


def _covered(session: OperatorSession, silences: list[OpenSilence]) -> list[Problem]:
    """List each open fault that the silences cover once, however many jobs it has hit."""
    found = {
        problem.episode: problem
        for each in silences
        for problem in session.fleet.node(each.event.node or "").problems
        if problem.kind != "isolation" and silence_over(problem.event, [each])
    }
    return list(found.values())
