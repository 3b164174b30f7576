"""What automation cannot mend on a node, as OPERATOR_NEEDED conditions.

Each OPERATOR_NEEDED wakes someone, so a page is never replaced. It covers its chips for one
topic, whatever becomes of the reason, and closes when the last of them is out of that trouble.
"""

import math
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from ftbus import catalog
from ftbus.hostlist import ranges
from ftbus_agents.repair.nodeview import Level, NodeView
from ftbus_agents.repair.turn import Turn, stored

bus = catalog.bus

_PREFIX = "reset/"


class Trouble(NamedTuple):
    topic: str
    devices: tuple[int, ...]
    reason: str
    remedy: str
    cause: str
    pages_at: float = 0.0


def page(view: NodeView, turn: Turn) -> None:
    troubles = list(_troubles(view, turn.settings.page_after_s))
    troubled = {(each.topic, device) for each in troubles for device in each.devices}
    covered: set[tuple[str, int]] = set()
    for opened in view.state.all(bus.OPERATOR_NEEDED):
        name = str(opened.event.condition)
        if name.startswith(_PREFIX):
            chips = {(name.split("/")[1], device) for device in opened.payload.devices}
            covered |= chips
            if not chips & troubled:
                turn.close(opened, "it is mended", bus.INCIDENT_CLOSED)
    if not turn.act or view.state.in_maintenance:
        return
    incidents: dict[tuple[str, str], tuple[Trouble, list[int]]] = {}
    for each in troubles:
        devices = [device for device in each.devices if (each.topic, device) not in covered]
        if devices and _is_sure(view, each) and turn.reached(each.pages_at):
            covered |= {(each.topic, device) for device in devices}
            incidents.setdefault((each.topic, each.reason), (each, []))[1].extend(devices)
    for trouble, devices in incidents.values():
        chips_named = f"device{'s' * (len(devices) > 1)} {ranges(devices)}"
        alarm = bus.Page(
            reason=trouble.reason
            if trouble.topic == "agent"
            else f"{chips_named}: {trouble.reason}",
            remedy=trouble.remedy,
            devices=tuple(sorted(devices)),
        )
        condition = f"{_PREFIX}{trouble.topic}/{min(devices)}"
        turn.put(bus.OPERATOR_NEEDED, alarm, view.name, condition, cause=trouble.cause)


def _is_sure(view: NodeView, trouble: Trouble) -> bool:
    if trouble.topic == "chip":
        return not view.doubt(trouble.devices[0])
    return trouble.topic == "agent" or not view.state.lost


def _troubles(view: NodeView, patience_s: float) -> Iterator[Trouble]:
    yield from _chip_troubles(view, patience_s)
    node, everything = shlex.quote(view.name), tuple(view.chips)
    for history in view.state.all(catalog.resets.RESET_RECORDED):
        if stall := history.payload.stall:
            remedy = f"free the chips, then run: ftbus node release {node}"
            reason = f"cannot be reset: {stall.reason}"
            yield Trouble("stalled", history.payload.devices, reason, remedy, history.event.id)
    for lost in view.state.all(bus.CLIENT_LOST):
        reason = "the node's agent is silent"
        remedy = f"start it; or, if the node is gone for good, run: ftbus node forget {node}"
        yield Trouble("agent", everything, reason, remedy, lost.event.id, stored(lost) + patience_s)
    for probe in view.state.all(catalog.npu.NPU_PROBE_FAILED):
        devices = everything if probe.payload.device is None else (probe.payload.device,)
        reason, remedy = f"cannot be read: {probe.payload.reason}", "check the driver and the card"
        yield Trouble("probe", devices, reason, remedy, probe.event.id, stored(probe) + patience_s)


def _chip_troubles(view: NodeView, patience_s: float) -> Iterator[Trouble]:
    release = f"then run: ftbus node release {shlex.quote(view.name)}"
    for each in view.symptoms:
        level, device = each.fault.level, (each.device,)
        if level in (Level.SEPARATE_NPU, Level.PRE_SEPARATE_NPU):
            reason = f"code {each.fault.code} is {level}, which no reset mends"
            remedy = f"repair the {each.fault.track}; the chip returns when the code clears"
            if each.fault.isolate:  # the isolation will come under this same page
                remedy = f"repair the {each.fault.track}, {release}"
            # Its job runs on, and a link often comes back.
            pages_at = each.target.since + patience_s if level is Level.PRE_SEPARATE_NPU else 0.0
            yield Trouble("chip", device, reason, remedy, each.event.id, pages_at)
    faulty = {each.device for each in view.symptoms}
    for number, isolated in view.isolations.items():
        cause = isolated.event.id
        if isolated.payload.rule != "kept":
            reason = f"isolated for {isolated.payload.reason}"
            yield Trouble("chip", (number,), reason, f"test or replace the card, {release}", cause)
        else:
            reason = f"healed, but held for {isolated.payload.reason}"
            pages_at = math.inf if number in faulty else 0.0
            yield Trouble("chip", (number,), reason, f"test the chip, {release}", cause, pages_at)
