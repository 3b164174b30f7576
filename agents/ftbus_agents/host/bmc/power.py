"""Has a BMC power-cycle its server.

Redfish is used if the settings name it, and IPMI otherwise. The call blocks, for a minute or two
at worst. A power cycle is sent once: a second one could cut the power in the middle of the boot.
"""

import re
from contextlib import closing
from typing import TYPE_CHECKING

from ftbus.errors import BusError
from ftbus_agents.host.bmc.connect import connect_redfish
from ftbus_agents.host.bmc.ipmi import Ipmitool, why_failed
from ftbus_agents.host.bmc.resources import NoReply, Resource, dig, objects, text
from ftbus_agents.host.bmc.settings import OFF, BmcSettings
from ftbus_agents.host.source import CannotRead

if TYPE_CHECKING:
    from ftbus_agents.host.bmc.redfish import RedfishClient


# The best comes first. The first two are Dell's and Huawei's names for taking the power away.
_RESET_TYPES = ("PowerCycle", "ForcePowerCycle", "ForceRestart")
# What ipmitool says when it has sent no command, or when the BMC has turned the command down.
_NOTHING_DONE = re.compile(
    r"Unable to establish|Could not open device"
    r"|Power Control to Cycle failed: (?!Timeout|Unspecified|Command response could not)"
)


class PowerRefused(BusError):
    """Nothing was done to the server."""


class PowerOutcomeUnknown(BusError):
    """The request may have reached the BMC. Do not send it again: wait for a new boot id."""


def power_cycle(settings: BmcSettings) -> str:
    """Have the BMC power-cycle the server, and return a few words on what it has accepted.

    Accepted does not mean done. A server that is off is left off, since someone may have their
    hands in it. Raises PowerRefused or PowerOutcomeUnknown.
    """
    try:
        if not settings.redfish:
            return _cycle_by_ipmi(settings)
        with closing(connect_redfish(settings)) as client:
            return _cycle_by_redfish(client)
    except CannotRead as error:
        raise PowerRefused(str(error)) from None


def choose_reset_type(action: Resource, action_info: Resource | None) -> str:
    """Pick the way to power-cycle from those that the action, or else its ActionInfo, allows."""
    allowed = action.get("ResetType@Redfish.AllowableValues")
    for parameter in objects(action_info, "Parameters"):
        if parameter.get("Name") == "ResetType":
            allowed = parameter.get("AllowableValues")
    if not (allowed and isinstance(allowed, list)):
        return "ForceRestart"  # some BMCs list nothing, and this is the most widely known
    for reset_type in _RESET_TYPES:
        if reset_type in allowed:
            return reset_type
    raise PowerRefused(f"the BMC allows no power cycle, only {', '.join(map(str, allowed))[:200]}")


def _cycle_by_redfish(client: "RedfishClient") -> str:
    system = client.system()
    _refuse_unless_on(_is_on_by_redfish(system))
    action = dig(system, "Actions", "#ComputerSystem.Reset")
    if not (target := text(action, "target")):
        raise PowerRefused("the BMC's system has no action #ComputerSystem.Reset")
    info = text(action, "@Redfish.ActionInfo")
    needs_info = info and not action.get("ResetType@Redfish.AllowableValues")
    reset_type = choose_reset_type(action, client.get(info) if needs_info else None)
    try:
        reply = client.post(target, {"ResetType": reset_type})
    except NoReply as error:
        raise PowerOutcomeUnknown(str(error)) from None
    if 200 <= reply.status < 300:
        return f"Redfish accepted {reset_type}"
    # A 303 points to the result of an action, and a 500 or 504 can come after the action began.
    is_refusal = 400 <= reply.status < 500 or reply.status in (301, 307, 308, 501)
    failure = PowerRefused if is_refusal else PowerOutcomeUnknown
    raise failure(f"the BMC answered {reset_type} with {client.explain(reply)}")


def _cycle_by_ipmi(settings: BmcSettings) -> str:
    _refuse_unless_on(_is_on_by_ipmi(settings))
    result = Ipmitool(settings).run("chassis", "power", "cycle", tries=1)
    if "Chassis Power Control: Cycle" in result.stdout:
        return "IPMI accepted a power cycle"
    failure = PowerRefused if _NOTHING_DONE.search(result.stderr) else PowerOutcomeUnknown
    raise failure(why_failed(result))


def _refuse_unless_on(is_on: bool) -> None:
    if not is_on:
        raise PowerRefused("the server is switched off, and ftbus does not switch it on")


def _is_on_by_redfish(system: Resource) -> bool:
    if (state := text(system, "PowerState")) not in ("On", "Off"):
        raise CannotRead(f"the BMC gives the power state as {state[:40]!r}")
    return state == "On"


def _is_on_by_ipmi(settings: BmcSettings) -> bool:
    if settings.ipmi == OFF:
        raise CannotRead("no BMC is set: `redfish` is missing, and `ipmi` is off")
    result = Ipmitool(settings).run("chassis", "power", "status")
    if not (state := re.search(r"Chassis Power is (on|off)", result.stdout)):
        raise CannotRead(why_failed(result))
    return state[1] == "on"
