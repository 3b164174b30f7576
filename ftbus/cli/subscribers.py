"""`ftbus subscribers`: lists the durable subscribers, and deletes those that are gone for good."""

import asyncio
from typing import Annotated

import msgspec
import typer

from ftbus.cli.options import AsJson, CredentialsFile, Url
from ftbus.cli.output import print_json, print_table, say
from ftbus.client.bus import Bus, broker_status, connect, connection_of
from ftbus.errors import InvalidInput
from ftbus.wire.messages import DeleteSubscriberRequest, SubscriberStatus

subscribers = typer.Typer()


@subscribers.command("list")
def list_subscribers(
    url: Url = None, credentials: CredentialsFile = None, as_json: AsJson = False
) -> None:
    """List the durable subscribers, with how many events each has yet to pass.

    Example: ftbus subscribers list
    """

    async def main() -> list[SubscriberStatus]:
        async with connect(url, credentials=credentials, name="subscribers") as bus:
            return await _listed(bus)

    listed = asyncio.run(main())
    if as_json:
        print_json(msgspec.to_builtins(listed))
    elif not listed:
        say("There are no durable subscribers.")
    else:
        rows = (
            [each.name, each.scope, "yes" if each.connected else "no", each.lag, each.filter]
            for each in listed
        )
        print_table(["NAME", "SCOPE", "READING", "BEHIND", "FILTER"], rows)


async def _listed(bus: Bus) -> list[SubscriberStatus]:
    status, _ = await broker_status(bus)
    return sorted(status.subscribers, key=lambda each: (each.name, each.scope))


@subscribers.command()
def delete(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    scope: Annotated[
        str | None,
        typer.Option("--scope", metavar="SCOPE", help="Its owner, if several have this name."),
    ] = None,
    url: Url = None,
    credentials: CredentialsFile = None,
) -> None:
    """Forget a durable subscriber's place. If its name is used again, it starts afresh.

    Example: ftbus subscribers delete pager
    """

    async def main() -> SubscriberStatus:
        connecting = connect(url, credentials=credentials, name="subscribers", role="operator")
        async with connecting as bus:
            found = [each for each in await _listed(bus) if each.name == name]
            found = [each for each in found if scope in (None, each.scope)]
            if not found:
                raise InvalidInput(f"there is no subscriber {name!r}; see `ftbus subscribers list`")
            if len(found) > 1:
                scopes = ", ".join(each.scope for each in found)
                raise InvalidInput(f"several are named {name!r}; give --scope, one of {scopes}")
            await connection_of(bus).request(DeleteSubscriberRequest(found[0].scope, name))
            return found[0]

    deleted = asyncio.run(main())
    say(f"deleted {deleted.name} of {deleted.scope}, which was {deleted.lag} events behind")
