"""The commands `ftbus node list`, `hold`, `release` and `forget`."""

import asyncio
from dataclasses import asdict
from typing import Annotated

import typer

from ftbus import BusError, Event, catalog
from ftbus.cli.options import AsJson, CredentialsFile, Url, time_option
from ftbus.cli.output import print_json, print_table, say
from ftbus.hostlist import ranges
from ftbus_agents.console.operator import actions, nodes
from ftbus_agents.console.operator.session import (
    NO_REASON,
    Nodes,
    OperatorSession,
    OptionalNodes,
    Reason,
    open_session,
)
from ftbus_agents.fleet.selector import first_few, select_nodes
from ftbus_agents.fleet.state import NodeState

node = typer.Typer()

Timeout = Annotated[float, time_option("How long to wait for the agents.")]
_AGENT_S = 400.0  # an agent finishes a reset before it lets go of the driver
_SETTLE_S = 1.0  # for the agent and the scheduler to drop what followed from a released hold


@node.command("list")
def list_nodes(
    hosts: OptionalNodes = None,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Show each node's state, chips, jobs, labels and holds.

    Example: ftbus node list 'n[001-016]'
    """

    async def main() -> list[nodes.NodeSummary]:
        async with open_session(url, credentials, role=None) as session:
            names = [each.name for each in session.select(hosts or ())]
            return _summaries(session, names or sorted(session.fleet.nodes))

    summaries = asyncio.run(main())
    if as_json:
        print_json([asdict(each) for each in summaries])
    elif not summaries:
        say("No agent has reported a node yet.")
    else:
        columns = ["node", "state", *nodes.CHIP_STATES, "jobs", "labels", "holds"]
        print_table([column.upper() for column in columns], map(_row, summaries))


def _row(summary: nodes.NodeSummary) -> list[object]:
    labels = ",".join(f"{key}={value}" for key, value in sorted(summary.labels.items()))
    holds = "; ".join(map(_describe_hold, summary.holds))
    jobs = ",".join(summary.jobs)
    return [summary.node, summary.state, *summary.chips.values(), jobs, labels, holds]


@node.command()
def hold(
    hosts: Nodes,
    reason: Reason = NO_REASON,
    maintenance: Annotated[
        bool,
        typer.Option("--maintenance", help="For a driver upgrade: the agent lets go of libdcmi."),
    ] = False,
    timeout: Timeout = _AGENT_S,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Keep new work and resets off nodes until their release. Running jobs go on.

    With --maintenance, it returns once each agent has let go of the driver.

    Example: ftbus node hold 'n[001-004]' --maintenance --reason 'driver 25.2'
    """

    async def main() -> tuple[list[nodes.NodeSummary], list[str]]:
        async with open_session(url, credentials) as session:
            states = session.select(hosts)
            names = [each.name for each in states]
            await session.send(
                draft
                for state in states
                for draft in actions.holding(state, reason, maintenance=maintenance)
            )
            awaited = names if maintenance else []
            late = await _await_agents(session, awaited, "maintenance", timeout)
            return _summaries(session, names), late

    summaries, late = asyncio.run(main())
    if as_json:
        print_json([asdict(each) for each in summaries])
    for each in () if as_json else summaries:
        let_go = maintenance and each.node not in late
        say(f"{each.node}: held{', and its agent has let go of the driver' * let_go}")
        if each.jobs:
            say(f"  still running: {', '.join(each.jobs)}")
    if late:
        raise BusError(
            f"the hold stands, but the driver may still be loaded on {first_few(late)}: "
            "the agent is silent, or has not let go in time"
        )


@node.command()
def release(
    hosts: Nodes,
    reason: Reason = NO_REASON,
    timeout: Timeout = _AGENT_S,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Undo an operator's hold, isolation and spent budgets, and say what still holds each node.

    After maintenance, it returns once each agent has read its chips again.

    Example: ftbus node release n001 --reason 'card reseated'
    """

    async def main() -> tuple[list[nodes.NodeSummary], list[str]]:
        async with open_session(url, credentials) as session:
            states = session.select(hosts)
            names = [each.name for each in states]
            upgraded = [state.name for state in states if state.in_maintenance]
            await session.send(
                draft for state in states for draft in actions.releasing(state, reason)
            )
            late = await _await_agents(session, upgraded, "ready", timeout)
            await session.until(
                lambda: not any(each.holds for each in _summaries(session, names)),
                _SETTLE_S,
            )
            return _summaries(session, names), late

    summaries, late = asyncio.run(main())
    if as_json:
        print_json([asdict(each) for each in summaries])
    for each in () if as_json else summaries:
        say(f"{each.node}: released{', but still held by' * bool(each.holds)}")
        for hold in each.holds:
            say(f"  {_describe_hold(hold)}")
    if late:
        raise BusError(
            f"the release stands, but the chips of {first_few(late)} are not verified: "
            "the agent is silent, or cannot read them yet"
        )


@node.command()
def forget(
    hosts: Nodes,
    reason: Reason = NO_REASON,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Close every condition of nodes that are gone for good.

    An agent that is still running reports its node again.

    Example: ftbus node forget n017 --reason 'returned to the vendor'
    """

    async def main() -> dict[str, int]:
        async with open_session(url, credentials) as session:
            known: dict[str, list[Event]] = {}  # a node with only a site's own conditions too
            for event in session.watch.open.values():
                if event.node is not None:
                    known.setdefault(event.node, []).append(event)
            names = select_nodes(hosts, {name: session.fleet.node(name).labels for name in known})
            conditions = {name: known[name] for name in names}
            if busy := [name for name in names if _is_being_reset(session.fleet.node(name))]:
                raise BusError(f"a reset is under way on {first_few(busy)}; nothing was forgotten")
            if busy := [name for name in names if _runs_ranks(session.fleet.node(name))]:
                raise BusError(
                    f"the agent of {first_few(busy)} is there, and would end its running jobs;"
                    " nothing was forgotten"
                )
            await session.send(
                draft for each in conditions.values() for draft in actions.forgetting(each, reason)
            )
            return {name: len(each) for name, each in conditions.items()}

    closed = asyncio.run(main())
    if as_json:
        print_json([{"node": name, "closed": count} for name, count in closed.items()])
    for name, count in () if as_json else closed.items():
        say(f"{name}: forgotten; {count} condition{'s' * (count != 1)} closed")


def _is_being_reset(state: NodeState) -> bool:
    """Whether a reset is running. Closing its request would offer booting chips to jobs."""
    return bool(state.all(catalog.resets.RESET_ORDERED)) and not state.lost


def _runs_ranks(state: NodeState) -> bool:
    """Whether the agent runs ranks, which it would end if their order were closed."""
    return bool(state.all(catalog.scheduling.RANKS_ORDERED)) and not state.lost


def _summaries(session: OperatorSession, names: list[str]) -> list[nodes.NodeSummary]:
    return [nodes.summarize(session.fleet.node(name)) for name in names]


async def _await_agents(
    session: OperatorSession, names: list[str], wanted: str, timeout_s: float
) -> list[str]:
    """Wait for the nodes' inventories to reach a state, and return the nodes that did not."""

    def late() -> list[NodeState]:
        states = (session.fleet.node(name) for name in names)
        return [each for each in states if not each.inventory or each.inventory.state != wanted]

    await session.until(lambda: all(each.lost for each in late()), timeout_s)
    return [each.name for each in late()]


def _describe_hold(hold: nodes.ListedHold) -> str:
    who = f" ({hold.by})" if hold.by else ""
    where = "" if hold.devices is None else f" on {ranges(hold.devices)}"
    return f"{hold.kind}{who}{where}: {hold.reason}"
