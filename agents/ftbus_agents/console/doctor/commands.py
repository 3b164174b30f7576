"""The command `ftbus doctor`."""

import asyncio
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ftbus.cli.app import load
from ftbus.cli.commands import all_commands
from ftbus.cli.daemon import default_data_folder
from ftbus.cli.options import AsJson, CredentialsFile, Url, option
from ftbus.cli.output import plain, print_json, say
from ftbus.wire.addresses import NODE_SOCKET, client_urls
from ftbus.wire.frames import checked_name
from ftbus_agents.console.doctor.checks import run_checks
from ftbus_agents.console.doctor.host import HostSettings
from ftbus_agents.console.doctor.results import CheckResult
from ftbus_agents.node.settings import default_node_name

_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "failed": "bold red"}


def doctor(
    node: Annotated[str | None, option("NAME", "The value that the agent was given.")] = None,
    socket_path: Annotated[
        Path | None,
        typer.Option("--socket", metavar="PATH", help="The value that the agent was given."),
    ] = None,
    dcmi: Annotated[Path | None, option("PATH", "The value that the agent was given.")] = None,
    policy: Annotated[Path | None, option("DIR", "The value that the agent was given.")] = None,
    data: Annotated[Path | None, option("DIR", "The agent's or the broker's data folder.")] = None,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Check this host and its way to the bus, and say how to mend what fails.

    It resets nothing, and is safe beside a running agent. What no flag says, it takes from the
    daemons' variables and the settings in FTBUS_CONFIG or /etc/ftbus/ftbus.toml.

    Example: ftbus doctor --policy /etc/ftbus/policy
    """
    agent, serve = _settings_of("agent"), _settings_of("serve")
    folders = [data] if data else [each["data"] for each in (agent, serve) if each["data"]]
    if credentials is None and url in (None, agent["url"]) and _may_use(agent["credentials"]):
        url, credentials = agent["url"], Path(agent["credentials"])
    client_urls(url)  # a malformed one is a wrong call, not a finding
    host = HostSettings(
        url=url,
        credentials=credentials,
        node=checked_name(node or agent["node"] or default_node_name(), "--node"),
        socket=Path(socket_path or agent["socket_path"] or NODE_SOCKET).absolute(),
        dcmi=dcmi or (agent["dcmi"] and Path(agent["dcmi"])),
        policy=policy or (agent["policy"] and Path(agent["policy"])),
        folders=[*map(Path, folders)] or [default_data_folder("agent").parent],
    )

    async def main() -> list[CheckResult]:
        found = []
        async for each in run_checks(host):
            found.append(each)
            if not as_json:
                _print(each)
        return found

    found = asyncio.run(main())
    failed = any(each.result == "failed" for each in found)
    if as_json:
        print_json({"ok": not failed, "checks": list(map(asdict, found))})
    if failed:
        raise typer.Exit(1)


def _settings_of(daemon: str) -> dict[str, Any]:
    """Return the settings that a daemon would have if it were started here with no flags."""
    return dict(load(daemon, all_commands()[daemon]).make_context(daemon, []).params)


def _may_use(key: str | Path | None) -> bool:
    """Whether this user may read the agent's key. Other users go through the agent's socket."""
    return key is not None and (os.geteuid() == 0 or os.access(key, os.R_OK))


def _print(found: CheckResult) -> None:
    result = plain(f"{found.result:<7}", _STYLES[found.result])
    say(result, plain(f"{found.check:<11}", "bold"), found.detail)
    if found.remedy:
        say(f"{'to mend:':>19}", found.remedy)
