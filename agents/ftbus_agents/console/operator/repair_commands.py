"""The commands `ftbus node reset`, `reboot` and `test`. `repair_requests.py` does their work."""

import asyncio
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ftbus import BusError, InvalidInput
from ftbus.cli.options import AsJson, CredentialsFile, Url, option, time_option
from ftbus.cli.output import print_json, say
from ftbus_agents.console.operator.repair_requests import AskedRemedy, AskProgress, RepairRequests
from ftbus_agents.console.operator.session import (
    NO_REASON,
    Nodes,
    Reason,
    about,
    hint,
    open_session,
)
from ftbus_agents.fleet.selector import first_few

Wait = Annotated[
    bool, typer.Option("--wait", help="Wait for the outcome, and exit with 1 if it failed.")
]
Timeout = Annotated[float, time_option("How long --wait waits. The request stands after that.")]
Cancel = Annotated[bool, typer.Option("--cancel", help="Withdraw the request instead.")]

_TIMEOUT_S = 7200.0
_COMMANDS = {"reset": "reset", "reboot": "reboot", "burn-in": "test"}


def reset(
    hosts: Nodes,
    chip: Annotated[int | None, option("N", "Only this chip's reset group.", min=0)] = None,
    reason: Reason = NO_REASON,
    wait: Wait = False,
    timeout: Timeout = _TIMEOUT_S,
    cancel: Cancel = False,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Drain the chips of nodes, and hot-reset them, one reset group at a time.

    Example: ftbus node reset n001 --chip 3 --wait
    """
    _run("reset", hosts, chip, reason, timeout if wait else None, cancel, url, credentials, as_json)


def reboot(
    hosts: Nodes,
    reason: Reason = NO_REASON,
    wait: Wait = False,
    timeout: Timeout = _TIMEOUT_S,
    cancel: Cancel = False,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Drain nodes, reboot them, and run their burn-in if they have one.

    Example: ftbus node reboot rack=r2 --wait --reason 'new kernel'
    """
    _run(
        "reboot", hosts, None, reason, timeout if wait else None, cancel, url, credentials, as_json
    )


def test(
    hosts: Nodes,
    reason: Reason = NO_REASON,
    wait: Wait = False,
    timeout: Timeout = _TIMEOUT_S,
    cancel: Cancel = False,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Drain nodes, and run their burn-in. One that fails is held until a burn-in passes.

    Example: ftbus node test n001 --wait
    """
    _run(
        "burn-in", hosts, None, reason, timeout if wait else None, cancel, url, credentials, as_json
    )


def _run(
    remedy: AskedRemedy,
    hosts: list[str],
    chip: int | None,
    reason: str,
    wait_s: float | None,
    cancel: bool,
    url: str | None,
    credentials: Path | None,
    as_json: bool,
) -> None:
    if cancel and wait_s is not None:
        raise InvalidInput("give --cancel or --wait, not both")
    shown: dict[str, AskProgress] = {}

    def show(progress: AskProgress) -> None:
        if not as_json and shown.get(progress.subject) != progress:
            shown[progress.subject] = progress
            say(f"{progress.subject}: {progress.state}: {progress.reason}")
            for line in progress.output.splitlines():
                say(f"  | {line}")
            for each in progress.still_held_by:
                say(f"  still held by {each}")

    async def main() -> list[AskProgress]:
        async with open_session(url, credentials, filter=about(hosts)) as session:
            requests = RepairRequests(session, remedy, session.select(hosts), chip)
            if cancel:
                return await requests.withdraw(reason)
            await requests.submit(reason)
            return await requests.follow(wait_s, show if wait_s is not None else lambda _: None)

    results = asyncio.run(main())
    if as_json:
        print_json(list(map(asdict, results)))
    for each in results:
        show(each)
    pending = [each for each in results if each.state == "pending"]
    if pending and not (cancel or as_json):
        words = [
            "ftbus",
            "node",
            _COMMANDS[remedy],
            *hosts,
            *["--chip", str(chip)] * (chip is not None),
        ]
        hint(f"To withdraw it: {shlex.join(words)} --cancel. To follow it, give --wait instead.")
    good = ("withdrawn",) if cancel else ("done",) if wait_s is not None else ("done", "pending")
    if bad := [each for each in results if each.state not in good]:
        what = "withdrawn" if cancel else "done"
        why = "the time is up" if bad[0].state == "pending" and not cancel else bad[0].reason
        raise BusError(
            f"the {remedy} of {first_few([e.subject for e in bad])} is not {what}: {why}"
        )
