"""`ftbus inject`: asks the agent of a simulated node to raise or clear a fault, or to reboot."""

import asyncio
import re
from pathlib import Path
from typing import Annotated, Literal

import typer

import ftbus
from ftbus import InvalidInput
from ftbus.cli.options import AsJson, CredentialsFile, Url, option
from ftbus.cli.output import print_json, say
from ftbus.codes import NOT_FAULTS, format_code, parse_code
from ftbus.events.catalog.node import NODE_FAULT, NODE_INJECT, Impact, NodeInjection, Remedy
from ftbus.events.catalog.npu import NPU_FAULT, NPU_INJECT, Injection, MachineInjection
from ftbus.health import read_problem
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.node.inject_machine import steer_machine

_ANSWER_S = 20.0
_COMPONENT = re.compile(r"[^\W\d][\w./:@+-]{0,199}")
_NODE_CODE = re.compile(r"[\w./:+-]{1,64}")


def inject(
    node: Annotated[str, typer.Argument(metavar="NODE")],
    device: Annotated[
        str | None,
        typer.Argument(
            metavar="DEVICE", help="A chip's physical id, or a component such as disk/nvme0."
        ),
    ] = None,
    code: Annotated[
        str | None,
        typer.Argument(
            metavar="CODE", help="A chip's in hex, or one that `ftbus health rules` lists."
        ),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="End the fault instead.")] = False,
    impact: Annotated[
        Impact | None,
        typer.Option(help="The impact of a component's fault. Default: by its rule, or drain."),
    ] = None,
    remedy: Annotated[
        Literal["none", "reboot", "repair"] | None,
        typer.Option(help="Default: by its rule, or none with --impact."),
    ] = None,
    chip: Annotated[int | None, option("N", "The component serves only this chip.")] = None,
    shared: Annotated[
        str | None, option("NAME", "A cause that other nodes share, such as server/nfs1.")
    ] = None,
    survives: Annotated[
        Literal["reset", "reboot", "power-cycle"] | None,
        typer.Option(help="The fault outlasts this remedy, and all milder remedies."),
    ] = None,
    swap: Annotated[
        bool, typer.Option("--swap", help="With no CODE: replace the chip with a healthy one.")
    ] = False,
    reboot: Annotated[
        bool, typer.Option("--reboot", help="With NODE alone: reboot it, as if by hand.")
    ] = False,
    next_reboot: Annotated[
        Literal["works", "hangs", "is-ignored"] | None,
        typer.Option(help="With NODE alone: how its next reboot goes."),
    ] = None,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Raise a fault on a simulated chip or node, and wait for its agent to report it.

    Example: ftbus inject n1 3 80E18005

    Example: ftbus inject n1 disk/nvme0 disk/io-error --impact drain

    Example: ftbus inject n1 3 --swap
    """
    if swap or reboot or next_reboot:
        if any((code, clear, impact, remedy, chip is not None, shared, survives)):
            raise InvalidInput("--swap, --reboot and --next-reboot take no CODE, nor its options")
        if swap != (device is not None) or (swap and (reboot or next_reboot)):
            raise InvalidInput("give NODE DEVICE --swap, or NODE with --reboot or --next-reboot")
        swapped = None if device is None else _chip_id(device)
        machine = MachineInjection(reboot=reboot, next_reboot=next_reboot, swap=swapped)
        effect = asyncio.run(_steer(node, machine, url, credentials))
        if as_json:
            print_json({"node": node, "effect": effect})
        else:
            say(effect)
        return
    if device is None or code is None:
        raise InvalidInput(
            f"{'CODE' if device else 'DEVICE'} is missing: ftbus inject NODE DEVICE CODE"
        )
    action: Literal["raise", "clear"] = "clear" if clear else "raise"
    injection: Injection | NodeInjection
    if _COMPONENT.fullmatch(device) and not (parse_code(code) and len(code) >= 8):
        if not _NODE_CODE.fullmatch(code):
            raise InvalidInput(f"{code!r} is not a code: up to 64 characters, like disk/io-error")
        injection = NodeInjection(
            component=device, code=code, action=action, impact=impact,
            remedy=Remedy(remedy) if remedy else None, device=chip, shared=shared,
            survives=None if survives == "reset" else survives,
        )  # fmt: skip
    elif (impact, remedy, chip, shared) != (None, None, None, None):
        raise InvalidInput("--impact, --remedy, --chip and --shared are for a component's fault")
    else:
        injection = Injection(
            device=_chip_id(device), code=_chip_code(code), action=action, survives=survives
        )

    async def main() -> ftbus.Event | None:
        async with ftbus.connect(url, credentials=credentials, name="cli", role="operator") as bus:
            return await _inject_and_wait(bus, node, injection)

    event = asyncio.run(main())
    if as_json:
        print_json(event and event.model_dump(mode="json"))
    else:
        where = f"chip {injection.device}" if isinstance(injection, Injection) else device
        say(f"{node} {where}: {injection.code} {_effect(event)}")


async def _steer(
    node: str, injection: MachineInjection, url: str | None, credentials: Path | None
) -> str:
    async with (
        ftbus.connect(url, credentials=credentials, name="cli", role="operator") as bus,
        bus.watch(f"node={ftbus.quote(node)}") as conditions,
    ):
        await conditions.changes()
        _check_target(state := Fleet(conditions.open.values()).node(node), injection.swap)
        return await steer_machine(bus, conditions, state, injection)


def _chip_id(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise InvalidInput(
            f"DEVICE is a chip's id, such as 3, for such a code; not {text!r}"
        ) from None


def _chip_code(text: str) -> str:
    number = parse_code(text)
    if number is None or number in NOT_FAULTS or number >= 2**32:
        raise InvalidInput(f"{text!r} is not a fault code: up to 8 hex digits, like 80E18005")
    return format_code(number)


def _effect(event: ftbus.Event | None) -> str:
    if event is None:
        return "is not open"
    if (problem := read_problem(event)) is None:
        return "has cleared"
    whom = f"job {event.job}" if event.job else "no job"
    return f"is open as {problem.level or problem.impact}, and hits {whom}"


def _is_raised_by(injection: Injection | NodeInjection, event: ftbus.Event) -> bool:
    if isinstance(injection, Injection):
        fault = NPU_FAULT.read(event)
        return fault is not None and (fault.device, fault.code) == (
            injection.device,
            injection.code,
        )
    found = NODE_FAULT.read(event)
    if found is None or (found.component, found.code) != (injection.component, injection.code):
        return False
    as_asked = injection.impact in (None, found.impact) and injection.remedy in (None, found.remedy)
    return as_asked or injection.action == "clear"


async def _inject_and_wait(
    bus: ftbus.Bus, node: str, injection: Injection | NodeInjection
) -> ftbus.Event | None:
    """Return the event that opened or closed the fault, or None if there was none to close."""

    def is_ours(event: ftbus.Event | None) -> bool:
        return event is not None and event.node == node and _is_raised_by(injection, event)

    async with bus.watch(f"node={ftbus.quote(node)}") as conditions:
        await conditions.changes()
        _check_target(Fleet(conditions.open.values()).node(node), injection.device)
        already = next(filter(is_ours, conditions.open.values()), None)
        if isinstance(injection, Injection):
            await bus.send(NPU_INJECT.draft(injection, node=node))
            why = "the chip may be booting, or a rule of the policy may keep the fault open"
        else:
            await bus.send(NODE_INJECT.draft(injection, node=node))
            why = "its agent may be of an older release, or a real source may keep the fault open"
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
                f"{node} has reported no change in {_ANSWER_S:.0f} s: {why}"
            ) from None


def _check_target(state: NodeState, device: int | None) -> None:
    """Refuse at once what the agent would ignore, so that the user does not wait in vain."""
    node, inventory = state.name, state.inventory
    if inventory is None:
        raise InvalidInput(f"no agent has reported a node named {node!r}; see `ftbus node list`")
    if not inventory.simulated:
        raise InvalidInput(f"{node} has real chips: faults are injected only into simulated ones")
    devices = [chip.device for chip in inventory.chips]
    if device not in (None, *devices):
        raise InvalidInput(f"{node} has no device {device}; it has {', '.join(map(str, devices))}")
    if state.lost or inventory.state == "maintenance":
        raise ftbus.BusError(f"the agent of {node} is lost, or in maintenance")
