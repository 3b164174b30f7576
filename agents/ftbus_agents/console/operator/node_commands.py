"""The command `ftbus node`, with `list` and `forget`. Its other verbs have their own modules."""

import asyncio
from dataclasses import asdict

import typer

from ftbus import BusError, PackedEvent, catalog
from ftbus.cli.options import AsJson, CredentialsFile, Url
from ftbus.cli.output import print_json, print_table, say
from ftbus_agents.console.operator import (
    actions,
    drain_commands,
    hold_commands,
    nodes,
    repair_commands,
)
from ftbus_agents.console.operator.session import (
    NO_REASON,
    Nodes,
    OptionalNodes,
    Reason,
    about,
    open_session,
)
from ftbus_agents.fleet.selector import first_few, select_nodes
from ftbus_agents.fleet.state import NodeState

node = typer.Typer()

_COLUMNS = ("node", "state", *nodes.CHIP_STATES, "policy", "version", "jobs", "labels", "holds")


@node.command("list")
def list_nodes(
    hosts: OptionalNodes = None,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Show each node's state, chips, policy hash, ftbus version, jobs, labels and holds.

    Example: ftbus node list 'n[001-016]'
    """

    async def main() -> tuple[list[nodes.NodeSummary], float]:
        async with open_session(url, credentials, role=None, filter=about(hosts)) as session:
            names = [each.name for each in session.select(hosts or ())]
            states = map(session.fleet.node, names or sorted(session.fleet.nodes))
            return list(map(nodes.summarize, states)), session.now()

    summaries, now = asyncio.run(main())
    if as_json:
        print_json([asdict(each) for each in summaries])
    elif not summaries:
        say("No agent has reported a node yet.")
    else:
        print_table([column.upper() for column in _COLUMNS], (_row(e, now) for e in summaries))


def _row(summary: nodes.NodeSummary, now: float) -> list[object]:
    labels = ",".join(f"{key}={value}" for key, value in sorted(summary.labels.items()))
    holds = "; ".join(nodes.describe_hold(each, now) for each in summary.holds + summary.silences)
    holds = "; ".join(filter(None, [holds, summary.flagged]))
    jobs, software = ",".join(summary.jobs), (summary.policy or "-", summary.version or "-")
    return [summary.node, summary.state, *summary.chips.values(), *software, jobs, labels, holds]


node.command()(hold_commands.hold)
node.command()(drain_commands.drain)
node.command()(repair_commands.reset)
node.command()(repair_commands.reboot)
node.command()(repair_commands.test)
node.command()(hold_commands.release)


@node.command()
def forget(
    hosts: Nodes,
    reason: Reason = NO_REASON,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Close every condition of nodes that are gone for good, and list the holds among them.

    An agent that is still running reports its node again, without those holds.

    Example: ftbus node forget n017 --reason 'returned to the vendor'
    """

    async def main() -> dict[str, tuple[int, list[nodes.ListedHold]]]:
        async with open_session(url, credentials, filter=about(hosts)) as session:
            known: dict[str, list[PackedEvent]] = {}  # a node with only a site's own conditions too
            for event in session.watch.open.values():
                if event.node is not None:
                    known.setdefault(event.node, []).append(event)
            names = select_nodes(hosts, {name: session.fleet.node(name).labels for name in known})
            conditions = {name: [each.unpack() for each in known[name]] for name in names}
            if busy := [name for name in names if _is_being_reset(session.fleet.node(name))]:
                raise BusError(
                    f"a repair or a reset is under way on {first_few(busy)}; nothing was forgotten"
                )
            if busy := [name for name in names if _runs_ranks(session.fleet.node(name))]:
                raise BusError(
                    f"the agent of {first_few(busy)} is there, and would end its running jobs;"
                    " nothing was forgotten"
                )
            ended = {name: _standing(session.fleet.node(name)) for name in names}
            await session.send(
                draft for each in conditions.values() for draft in actions.forgetting(each, reason)
            )
            return {name: (len(each), ended[name]) for name, each in conditions.items()}

    closed = asyncio.run(main())
    if as_json:
        print_json(
            [
                {"node": name, "closed": count, "ended": list(map(asdict, ended))}
                for name, (count, ended) in closed.items()
            ]
        )
    for name, (count, ended) in () if as_json else closed.items():
        for each in ended:
            say(f"{name}: ended {nodes.describe_hold(each)}")
        say(f"{name}: forgotten; {count} condition{'s' * (count != 1)} closed")


def _standing(state: NodeState) -> list[nodes.ListedHold]:
    """List the decisions that no agent would report again: holds, isolations and silences."""
    return [
        e for opened in state.conditions.values() if (e := nodes.listed_condition(state, opened))
    ]


def _is_being_reset(state: NodeState) -> bool:
    """Whether a remedy is running. Closing its request would offer booting chips to jobs."""
    resetting = bool(state.all(catalog.resets.RESET_ORDERED)) and not state.lost
    return resetting or bool(state.all(catalog.repairs.REPAIR_ORDERED))


def _runs_ranks(state: NodeState) -> bool:
    """Whether the agent runs ranks, which it would end if their order were closed."""
    return bool(state.all(catalog.scheduling.RANKS_ORDERED)) and not state.lost
