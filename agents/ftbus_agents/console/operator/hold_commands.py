"""The commands `ftbus node hold` and `ftbus node release`."""

import asyncio
import shlex
from dataclasses import asdict
from typing import Annotated, NamedTuple

import typer

from ftbus import BusError, InvalidInput
from ftbus.cli.options import AsJson, CredentialsFile, Url, option, time_option
from ftbus.cli.output import print_json, say
from ftbus.events.catalog import scheduling
from ftbus_agents.console.operator import actions, nodes
from ftbus_agents.console.operator.releases import ReleaseFlags, check_chips
from ftbus_agents.console.operator.session import (
    NO_REASON,
    Nodes,
    OperatorSession,
    Reason,
    about,
    hint,
    lifetime,
    open_session,
)
from ftbus_agents.console.phrases import numbered
from ftbus_agents.fleet.holds import id_for_hold
from ftbus_agents.fleet.selector import first_few
from ftbus_agents.fleet.state import NodeState

Timeout = Annotated[float, time_option("How long to wait for the agents.")]
_AGENT_S = 400.0  # an agent finishes a reset before it lets go of the driver
_PARDON_S = 30.0  # for a source to look again, and the agent to close a fault
_SETTLE_S = 1.0  # for the agent and the scheduler to drop what followed from a released hold

# Why a release is not complete. Each takes the names of the nodes.
_NOT_YOURS = "the hold on {} is someone else's, and stands; to end it, give its id with --hold"
_NOT_VERIFIED = (
    "the release stands, but the chips of {} are not verified: "
    "the agent is silent, or cannot read them yet"
)
_NOT_CLOSED = "the fault is still open on {}: the agent is silent, or still finds it"


def hold(
    hosts: Nodes,
    reason: Reason = NO_REASON,
    maintenance: Annotated[
        bool,
        typer.Option("--maintenance", help="For a driver upgrade: the agent lets go of libdcmi."),
    ] = False,
    chip: Annotated[list[int] | None, option("N", "Hold only this chip. May be repeated.")] = None,
    lasts_s: Annotated[
        float | None,
        typer.Option(
            "--for", metavar="TIME", parser=lifetime, help="End the hold after this time."
        ),
    ] = None,
    timeout: Timeout = _AGENT_S,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Keep new work and resets off nodes, beside any other holds. Running jobs go on.

    With --maintenance, it returns once each agent has let go of the driver.

    Example: ftbus node hold 'n[001-004]' --maintenance --reason 'driver 25.2'
    """
    if maintenance and chip:
        raise InvalidInput("--maintenance unloads the driver of every chip, so it takes no --chip")
    devices = _chips(chip)
    wanted = scheduling.Hold(
        reason=reason, devices=devices, maintenance=maintenance, lasts_s=lasts_s
    )

    async def main() -> tuple[list[nodes.NodeSummary], list[str], str]:
        async with open_session(url, credentials, filter=about(hosts)) as session:
            states = session.select(hosts)
            names = [each.name for each in states]
            check_chips(states, devices or ())
            await session.send_for(
                names, lambda node: actions.adding_hold(node, wanted, session.user)
            )
            late = await _await_agents(session, names * maintenance, "maintenance", timeout)
            return _summaries(session, names), late, id_for_hold(session.user, wanted)

    summaries, late, id = asyncio.run(main())
    if as_json:
        print_json([asdict(each) | {"hold": id} for each in summaries])
    else:
        for each in summaries:
            let_go = maintenance and each.node not in late
            what = "held" if devices is None else f"{numbered('chip', devices)} held"
            say(f"{each.node}: {what}{', and its agent has let go of the driver' * let_go}")
            if each.jobs:
                say(f"  still running: {', '.join(each.jobs)}")
        hint(f"To end only this hold: ftbus node release {shlex.join(hosts)} --hold {id}")
    if late:
        raise BusError(
            f"the hold stands, but the driver may still be loaded on {first_few(late)}: "
            "the agent is silent, or has not let go in time"
        )


class _Released(NamedTuple):
    """One node after a release, with what that has ended, and why it is not complete."""

    summary: nodes.NodeSummary
    ended: list[nodes.ListedHold]
    trouble: str | None


def release(
    hosts: Nodes,
    maintenance: Annotated[
        bool, typer.Option("--maintenance", help="End only your own maintenance.")
    ] = False,
    drain: Annotated[bool, typer.Option("--drain", help="End only your own drain.")] = False,
    hold: Annotated[
        str | None, option("ID", "End only this hold, whoever made it. `node list` has the ids.")
    ] = None,
    chip: Annotated[
        list[int] | None,
        option("N", "End only this chip's holds, isolation and spent budget. May be repeated."),
    ] = None,
    fault: Annotated[
        str | None, option("CODE", "End only this fault of the node, which you have mended.")
    ] = None,
    component: Annotated[
        list[str] | None,
        option("NAME", "With --fault: the mended part, if several have the code. May be repeated."),
    ] = None,
    repair: Annotated[
        bool,
        typer.Option(
            "--repair",
            help="End only the hold for a failed reboot, and renew the budget of reboots.",
        ),
    ] = False,
    repeats: Annotated[
        bool,
        typer.Option(
            "--repeats", help="Forget only the node's incidents, and end a hold for them."
        ),
    ] = False,
    reason: Reason = NO_REASON,
    timeout: Timeout = _AGENT_S,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """End holds, and list what has ended and what still holds each node.

    Unless a flag narrows it, it ends every operator's hold, every isolation, the spent budgets, and
    the faults that wait for a person. After maintenance, it returns once each agent has read its
    chips again.

    Example: ftbus node release 'n[001-004]' --maintenance
    """
    chips, parts = _chips(chip), tuple(component) if component else None
    asked = ReleaseFlags(reason, maintenance, drain, hold, chips, fault, repair, repeats, parts)

    async def main() -> list[_Released]:
        async with open_session(url, credentials, filter=about(hosts)) as session:
            return await _release(session, session.select(hosts), asked, timeout)

    results = asyncio.run(main())
    if as_json:
        print_json([asdict(e.summary) | {"ended": list(map(asdict, e.ended))} for e in results])
    for summary, ended, _ in () if as_json else results:
        for each in ended:
            say(f"{summary.node}: ended {nodes.describe_hold(each)}")
        done = "released" if ended or chip or not asked.is_narrow else "nothing ended"
        say(f"{summary.node}: {done}{', but still held by' * bool(summary.holds)}")
        for each in summary.holds:
            say(f"  {nodes.describe_hold(each)}")
    if trouble := next((each.trouble for each in results if each.trouble), None):
        names = [each.summary.node for each in results if each.trouble == trouble]
        raise BusError(trouble.format(first_few(names)))


async def _release(
    session: OperatorSession, states: list[NodeState], asked: ReleaseFlags, timeout_s: float
) -> list[_Released]:
    fleet, user, names = session.fleet, session.user, [each.name for each in states]
    asked.check(states)
    ended = {each.name: asked.closed_by_command(each, user) for each in states}
    faults = {each.name: asked.closed_by_agent(each) for each in states}
    burn_ins = {each.name: asked.closed_by_controller(each) for each in states}
    not_yours = [each.name for each in states if asked.is_only_for_others(each, user)]
    upgraded = [each.name for each in states if each.in_maintenance]
    await session.send_for(names, lambda node: asked.drafts(node, user))

    def in_maintenance(name: str) -> bool:
        return any(each.payload.maintenance for each in fleet.node(name).all(scheduling.NODE_HELD))

    def unclosed(name: str) -> list[nodes.ListedHold]:
        return [each for each in faults[name] if each in asked.closed_by_agent(fleet.node(name))]

    over = [name for name in upgraded if not in_maintenance(name)]
    late = await _await_agents(session, over, "ready", timeout_s)
    await session.until(
        lambda: not any(asked.awaits_agent(fleet.node(name)) for name in names),
        min(timeout_s, _PARDON_S),
    )
    await session.until(
        lambda: not any(each.holds for each in _summaries(session, names)), _SETTLE_S
    )
    troubles = dict.fromkeys(not_yours, _NOT_YOURS) | dict.fromkeys(late, _NOT_VERIFIED)
    troubles |= {name: _NOT_CLOSED for name in names if asked.fault and unclosed(name)}
    for name in names:
        ended[name] += [each for each in faults[name] if each not in unclosed(name)]
        ended[name] += [] if asked.closed_by_controller(fleet.node(name)) else burn_ins[name]
    return [_Released(e, ended[e.node], troubles.get(e.node)) for e in _summaries(session, names)]


def _chips(given: list[int] | None) -> tuple[int, ...] | None:
    return tuple(sorted(set(given))) if given else None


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
