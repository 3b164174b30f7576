"""The part of `ftbus inject` that reboots a simulated node, or swaps one of its cards."""

import asyncio

import ftbus
from ftbus.events.catalog.npu import MACHINE_INJECT, Inventory, MachineInjection
from ftbus_agents.fleet.state import Fleet, NodeState

_ANSWER_S = 60.0

_NEXT_REBOOTS = {
    "works": "will work",
    "hangs": "will hang, until a power cycle or a restart of its agent",
    "is-ignored": "will not happen",
}


async def steer_machine(
    bus: ftbus.Bus, conditions: ftbus.Watch, before: NodeState, injection: MachineInjection
) -> str:
    """Send the injection, wait for the inventory that shows its effect, and word that."""
    node, old = before.name, before.inventory
    assert old is not None
    if old.boot_id is None:
        raise ftbus.BusError(f"the agent of {node} is of an older release, and cannot do that")
    await bus.send(MACHINE_INJECT.draft(injection, node=node))
    if injection.next_reboot:
        effect = _NEXT_REBOOTS[injection.next_reboot]
        return f"{node}: its {'reboot' if injection.reboot else 'next reboot'} {effect}"
    try:
        async with asyncio.timeout(_ANSWER_S):
            while True:
                await conditions.changes()
                new = Fleet(conditions.open.values()).node(node).inventory
                if new and injection.reboot and new.boot_id != old.boot_id:
                    return f"{node}: has rebooted, and its boot id is {new.boot_id}"
                if new and (die_id := _die_id(new, injection)) != _die_id(old, injection):
                    return f"{node} chip {injection.swap}: is swapped, and its die id is {die_id}"
    except TimeoutError:
        raise ftbus.BusError(f"{node} has reported no change in {_ANSWER_S:.0f} s") from None


def _die_id(inventory: Inventory, injection: MachineInjection) -> str | None:
    return next((each.die_id for each in inventory.chips if each.device == injection.swap), None)
