"""The commands `ftbus automation pause` and `resume`."""

import asyncio

import typer

from ftbus import Event
from ftbus.cli.options import AsJson, CredentialsFile, Url
from ftbus.cli.output import print_json, say
from ftbus.events.catalog import bus
from ftbus_agents.console.operator import actions
from ftbus_agents.console.operator.session import NO_REASON, Reason, open_session

automation = typer.Typer()

_PAUSES = f"name={bus.AUTOMATION_PAUSED.name}|{bus.PAUSE_PLANNED.name}"


@automation.command()
def pause(
    reason: Reason = NO_REASON,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Stop resets, evacuations and isolation. Faulty chips are still held, and hit jobs restarted.

    A reset that has been ordered is finished.

    Example: ftbus automation pause --reason 'power work in hall B'
    """

    async def main() -> None:
        async with open_session(url, credentials, filter=_PAUSES) as session:
            await session.send(actions.pausing(reason))

    asyncio.run(main())
    if as_json:
        print_json({"paused": True, "reason": reason})
    else:
        say("Automation is paused until `ftbus automation resume`.")


@automation.command()
def resume(
    reason: Reason = NO_REASON,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """End an operator's pause, and rearm the breaker. Only faults still open are acted on.

    Example: ftbus automation resume --reason 'the PDU is replaced'
    """

    async def main() -> list[Event]:
        async with open_session(url, credentials, filter=_PAUSES) as session:
            pauses = list(session.watch.open.values())
            await session.send(actions.resuming(pauses, reason))
            return pauses

    pauses = asyncio.run(main())
    ended = [
        {"condition": each.condition, "user": each.user, "reason": each.payload.get("reason")}
        for each in pauses
    ]
    if as_json:
        print_json({"paused": False, "ended": ended})
        return
    say("Automation is resumed." if ended else "Automation was not paused.")
    for each in ended:
        say(f"  ended {each['condition']} ({each['user']}): {each['reason']}")
