"""`ftbus run --explain`: says how a command would be bound, and why, and runs nothing."""

import asyncio
import os
from collections.abc import Sequence

from ftbus.client.connection import Connection
from ftbus.errors import BusError, NotPermitted
from ftbus.wire import messages
from ftbus.workload import chips
from ftbus.workload.identity import WRAPPED, Identity, Overrides, identify
from ftbus.workload.launch import Options
from ftbus.workload.launchers import identify_this_process
from ftbus.workload.session import bind_request, is_settled

_ANSWER_S = 5.0
_POLL_S = 0.01
_IF_UNSET = {
    "job": "nothing names it, so it is named after the host and a process",
    "attempt": "no restart is counted",
    "rank": "no launcher has set one",
}


def explain_binding(given: Overrides, options: Options) -> list[str]:
    """Return the lines to print. The chips are the agent's answer, where an agent answers."""
    identity = identify_this_process(given)
    rows = [(field, _describe(identity, given, field)) for field in _IF_UNSET]
    if identity.launch and identity.launch.name and (identity.size or 1) > 1:
        rows.append(("launch", f"{identity.launch.name} (a crash or a hang ends no other launch)"))
    if identity.inherited:
        rows.append(("chips", "those of the `ftbus run` above, which is the same rank"))
    else:
        rows += _chip_rows(identity, options)
    rows += [("warning", doubt) for doubt in identity.doubts]
    return [f"{label:<8} {text}" for label, text in rows]


def _describe(identity: Identity, given: Overrides, field: str) -> str:
    if getattr(given, field) is not None:
        why = f"from --{field}"
    elif sources := _variables_behind(field, given):
        why = f"from {' and '.join(sources)}"
    elif field == "rank" and given.launcher:
        why = "the command is a launcher, so a fault names the rank that holds the chip"
    else:
        why = "from the `ftbus run` above" if WRAPPED in os.environ else _IF_UNSET[field]
    value = getattr(identity, field)
    return f"{'none' if value is None else value} ({why})"


def _variables_behind(field: str, given: Overrides) -> list[str]:
    """Return the variables on whose values a field of the identity depends.

    They are found by trying another value for each, so this cannot drift from `identify`.
    """

    def result(changed: dict[str, str]) -> object:
        return getattr(identify(os.environ | changed, given, "unnamed"), field)

    actual = result({})
    others = {name: "2" if text == "1" else "1" for name, text in os.environ.items()}
    # An empty value, and torchrun's "none", name nothing, though another value would.
    names = (name for name in sorted(others) if os.environ[name].strip() not in ("", "none"))
    names = (name for name in names if not name.startswith(WRAPPED))
    return [name for name in names if result({name: others[name]}) != actual]


def _chip_rows(identity: Identity, options: Options) -> list[tuple[str, str]]:
    rows, sources = [], " and ".join(identity.chip_sources)
    if identity.logic_ids:
        rows.append(("hint", f"logic id {_listed(identity.logic_ids)} (from {sources})"))
    elif identity.devices:
        rows.append(("hint", f"chip {_listed(identity.devices)} (from {sources})"))
    try:
        reply = asyncio.run(_ask_agent(identity, options))
    except NotPermitted as error:
        return [*rows, ("chips", f"none ({error})")]
    except BusError as error:
        return [*rows, ("chips", f"cannot tell ({error})")]
    if chips.is_explicit(identity.chip_sources):
        rows = [("chips", f"{_listed(reply.devices)} (from {sources})")]
        later = "the same, whichever chips the command opens"
    else:
        rows.append(("chips", f"{_listed(reply.devices)} ({reply.why})"))
        later = "the chips that the command's processes hold, once they open one"
        later = f"the same, since {reply.obstacle}" if reply.obstacle else later
    return [*rows, ("later", later), *([("warning", reply.doubt)] if reply.doubt else [])]


async def _ask_agent(identity: Identity, options: Options) -> messages.ExplainReply:
    connection = Connection(options.url, options.credentials, "cli")
    request = bind_request(messages.ExplainRequest, identity, options)
    async with connection.running():
        deadline = connection.loop.time() + _ANSWER_S
        while not (connection.node or is_settled(connection)) and connection.loop.time() < deadline:
            await asyncio.sleep(_POLL_S)
        return (await connection.ask_node(request, _ANSWER_S)).read(messages.ExplainReply)


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers)) or "none"
