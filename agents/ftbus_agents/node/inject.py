"""`ftbus inject`: asks a node's agent to raise or clear a code on a simulated chip."""

import asyncio
from typing import Annotated

import typer

import ftbus
from ftbus import InvalidInput
from ftbus.cli.options import AsJson, CredentialsFile, Url
from ftbus.cli.output import print_json, say
from ftbus.events.catalog.npu import NPU_FAULT, NPU_INJECT, Injection
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.npu.policy.codes import NOT_FAULTS, format_code, parse_code

_ANSWER_S = 20.0


def inject(
    node: Annotated[str, typer.Argument(metavar="NODE")],
    device: Annotated[int, typer.Argument(metavar="DEVICE", help="The chip's physical id.")],
    code: Annotated[str, typer.Argument(metavar="CODE", help="In hex, such as 80E18005.")],
    clear: Annotated[bool, typer.Option("--clear", help="End the fault instead.")] = False,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Raise a fault on a simulated chip, and wait for its agent to report it.

    Example: ftbus inject n1 3 80E18005
    """
    number = parse_code(code)
    if number is None or number in NOT_FAULTS or number >= 2**32:
        raise InvalidInput(f"{code!r} is not a fault code: up to 8 hex digits, like 80E18005")
    injection = Injection(
        device=device, code=format_code(number), action="clear" if clear else "raise"
    )

    async def main() -> ftbus.Event | None:
        async with ftbus.connect(url, credentials=credentials, name="cli", role="operator") as bus:
            return await _inject_and_wait(bus, node, injection)

    event = asyncio.run(main())
    if as_json:
        print_json(event and event.model_dump(mode="json"))
    else:
        say(f"{node} chip {device}: {injection.code} {_effect(event)}")


def _effect(event: ftbus.Event | None) -> str:
    if event is None:
        return "is not open"
    if (fault := NPU_FAULT.read(event)) is None or event.closes:
        return "has cleared"
    whom = f"job {event.job}" if event.job else "no job"
    return f"is open as {fault.level}, and hits {whom}"


async def _inject_and_wait(bus: ftbus.Bus, node: str, injection: Injection) -> ftbus.Event | None:
    """Return the event that opened or closed the fault, or None if there was none to close."""
    target = injection.device, injection.code

    def is_ours(event: ftbus.Event | None) -> bool:
        fault = NPU_FAULT.read(event) if event and event.node == node else None
        return fault is not None and (fault.device, fault.code) == target

    async with bus.watch(f"node={ftbus.quote(node)}") as conditions:
        await conditions.changes()
        _check_target(Fleet(conditions.open.values()).node(node), injection.device)
        already = next(filter(is_ours, conditions.open.values()), None)
        await bus.send(NPU_INJECT.draft(injection, node=node))
        if (already is None) == (injection.action == "clear"):
            return already
        try:
            async with asyncio.timeout(_ANSWER_S):
                while True:
                    change = await anext(conditions)
                    if is_ours(change.previous if change.ended else change.event):
                        return change.event
        except TimeoutError:
            raise ftbus.BusError(
                f"{node} has reported no change in {_ANSWER_S:.0f} s: the chip may be booting, or "
                "a rule of the policy may keep the fault open"
            ) from None


def _check_target(state: NodeState, device: int) -> None:
    """Refuse at once what the agent would ignore, so that the user does not wait in vain."""
    node, inventory = state.name, state.inventory
    if inventory is None:
        raise InvalidInput(f"no agent has reported a node named {node!r}; see `ftbus status`")
    if not inventory.simulated:
        raise InvalidInput(f"{node} has real chips: faults are injected only into simulated ones")
    devices = [chip.device for chip in inventory.chips]
    if device not in devices:
        raise InvalidInput(f"{node} has no device {device}; it has {', '.join(map(str, devices))}")
    if state.lost or inventory.state == "maintenance":
        raise ftbus.BusError(f"the agent of {node} is lost, or in maintenance")
