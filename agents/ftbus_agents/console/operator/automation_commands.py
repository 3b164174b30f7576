"""The commands `ftbus automation pause` and `resume`."""

import asyncio
from typing import Annotated

import typer

from ftbus import Event, InvalidInput
from ftbus.cli.options import AsJson, CredentialsFile, Url, option
from ftbus.cli.output import print_json, say
from ftbus.events.catalog import bus
from ftbus_agents.console.operator import actions
from ftbus_agents.console.operator.session import NO_REASON, Reason, hint, open_session
from ftbus_agents.fleet.holds import id_for_pause, pause_id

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

    A reset that has been ordered is finished. A pause stands beside those of other people.

    Example: ftbus automation pause --reason 'power work in hall B'
    """

    async def main() -> str:
        async with open_session(url, credentials, filter=_PAUSES) as session:
            standing = session.open_events()
            await session.send_afresh(
                lambda: actions.pausing(reason, list(standing.values()), session.user)
            )
            return id_for_pause(session.user, reason)

    id = asyncio.run(main())
    if as_json:
        print_json({"paused": True, "reason": reason, "pause": id})
    else:
        say("Automation is paused until `ftbus automation resume`.")
        hint(f"To end only this pause: ftbus automation resume --pause {id}")


@automation.command()
def resume(
    pause: Annotated[
        str | None, option("ID", "End only this operator's pause. `ftbus status` has the ids.")
    ] = None,
    breaker: Annotated[
        bool, typer.Option("--breaker", help="Only rearm the breaker, and end its pause.")
    ] = False,
    reason: Reason = NO_REASON,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """End pauses, and list them. Only faults that are still open are then acted on.

    Unless a flag narrows it, it ends every operator's pause, and rearms the breaker.

    Example: ftbus automation resume --breaker --reason 'the PDU is replaced'
    """

    def is_to_end(event: Event) -> bool:
        if pause is None and not breaker:
            return True
        id = pause_id(event)
        return breaker if id is None else id == pause

    async def main() -> tuple[list[Event], list[Event]]:
        async with open_session(url, credentials, filter=_PAUSES) as session:
            pauses = list(session.open_events().values())
            if pause is not None and pause not in map(pause_id, pauses):
                raise InvalidInput(f"no pause has the id {pause!r}; see `ftbus status`")
            ended = list(filter(is_to_end, pauses))
            await session.send(actions.resuming(ended, reason))
            return ended, [e for e in pauses if bus.AUTOMATION_PAUSED.matches(e) and e not in ended]

    ended, left = asyncio.run(main())
    if as_json:
        listed = {"ended": list(map(_listed, ended)), "left": list(map(_listed, left))}
        print_json({"paused": bool(left), **listed})
        return
    if left:
        say("Automation is still paused.")
    else:
        say("Automation is resumed." if ended else "Automation was not paused.")
    for verb, events in (("ended", ended), ("left", left)):
        for each in events:
            name = f"pause {id}" if verb == "left" and (id := pause_id(each)) else each.condition
            say(f"  {verb} {name} ({each.user}): {each.payload.get('reason')}")


def _listed(pause: Event) -> dict[str, object]:
    return {"condition": pause.condition, "user": pause.user, "reason": pause.payload.get("reason")}
