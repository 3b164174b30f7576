"""Turns the events of every source into problems."""

from collections.abc import Callable
from typing import Any

from ftbus.events.catalog import Kind
from ftbus.events.catalog.node import NODE_FAULT, Impact, NodeFault, Remedy
from ftbus.events.catalog.npu import NPU_FAULT, NPU_PROBE_FAILED, Level
from ftbus.events.catalog.resets import DEVICE_ISOLATED
from ftbus.events.event import Event
from ftbus.events.models import ValidationError
from ftbus.health.problem import Problem, Scope

# RestartRequest and RestartBusiness often clear by themselves, so the other chips of the group
# go on working. They are reset only if the fault lasts.
_MEANING_OF_LEVEL = {
    Level.NOT_HANDLE: (Scope.CHIP, Impact.NOTE, Remedy.NONE),
    Level.SUB_HEALTH: (Scope.CHIP, Impact.AVOID, Remedy.NONE),
    Level.RESTART_REQUEST: (Scope.CHIP, Impact.AVOID, Remedy.RESET),
    Level.RESTART_BUSINESS: (Scope.CHIP, Impact.ABORT, Remedy.RESET),
    Level.FREE_RESTART_NPU: (Scope.GROUP, Impact.HOLD, Remedy.RESET),
    Level.RESTART_NPU: (Scope.GROUP, Impact.ABORT, Remedy.RESET),
    Level.PRE_SEPARATE_NPU: (Scope.CHIP, Impact.HOLD, Remedy.REPAIR),
    Level.SEPARATE_NPU: (Scope.CHIP, Impact.ABORT, Remedy.REPAIR),
    Level.MANUALLY_SEPARATE_NPU: (Scope.CHIP, Impact.ABORT, Remedy.REPAIR),
}
RESET_LEVELS = frozenset(
    level for level, (_, _, remedy) in _MEANING_OF_LEVEL.items() if remedy is Remedy.RESET
)
# Readers copy these into names and events of their own, which have limits.
_LONGEST_CODE = 64
_LONGEST_COMPONENT = 200
_LONGEST_TEXT = 1000
_DEVICES = range(2**31)


def read_problem(event: Event) -> Problem | None:
    """Return the problem that an event reports, or None if it reports none. It never raises."""
    kind, read = _READERS.get(event.name.upper(), (None, None))
    return read(event) if kind and read and kind.matches(event) and not event.closes else None


def _read_chip_fault(event: Event) -> Problem | None:
    fault = NPU_FAULT.read(event)
    if not (fault and fault.device in _DEVICES and _is_code(fault.code)):
        return _read_incomplete_fault(event)
    texts = {"rule": fault.rule, "description": fault.description, "die_id": fault.die_id}
    if long := {
        k: text[:_LONGEST_TEXT] for k, text in texts.items() if text and text[_LONGEST_TEXT:]
    }:
        fault = fault.model_copy(update=long)
    scope, impact, remedy = _MEANING_OF_LEVEL[fault.level]
    return Problem(
        event, "fault", scope, impact, remedy, fault.device, fault.code, fault.description,
        fault.level, fault,
    )  # fmt: skip


def _read_incomplete_fault(event: Event) -> Problem | None:
    """Read what can be read of an NPU_FAULT with a missing or senseless field.

    The level alone says what becomes of the job that the event names, and of any job on the chip
    that it names. With no device, any chip of the node may be the faulty one, so none takes new
    work. Such a report is too weak to reset anything for, so it is left to a person.
    """
    level, device, code = map(event.payload.get, ("level", "device", "code"))
    try:
        level = Level(str(level))
    except ValueError:
        return None
    _, impact, _ = _MEANING_OF_LEVEL[level]
    device = device if type(device) is int and device in _DEVICES else None
    scope = Scope.NODE if device is None else Scope.CHIP
    remedy = Remedy.REPAIR if impact >= Impact.HOLD else Remedy.NONE
    code = str(code) if _is_code(code) else "unknown"
    return Problem(event, "fault", scope, impact, remedy, device, code, level=level)


def _read_node_fault(event: Event) -> Problem | None:
    """Read a NODE_FAULT. Only its impact must make sense: other fields fall back to a default."""
    fields = {"source": "unknown", "component": "", "code": "unknown", **event.payload}
    try:
        fault = NodeFault.model_validate(fields)
    except ValidationError as error:
        senseless = {str(each["loc"][0]) for each in error.errors()}
        if "impact" in senseless:
            return None
        kept = {name: each for name, each in event.payload.items() if name not in senseless}
        return _read_node_fault(event.model_copy(update={"payload": kept}))
    device = fault.device if fault.device is not None and fault.device in _DEVICES else None
    bounded = {
        "source": fault.source[:_LONGEST_CODE],
        "component": fault.component[:_LONGEST_COMPONENT],
        "code": fault.code if _is_code(fault.code) else "unknown",
        "description": fault.description[:_LONGEST_TEXT],
        "advice": fault.advice[:_LONGEST_TEXT],
        "shared": fault.shared and fault.shared[:_LONGEST_COMPONENT],
        "device": device,
        # Only a chip's own code is evidence enough for a reset.
        "remedy": Remedy.REPAIR if fault.remedy is Remedy.RESET else fault.remedy,
    }
    fault = fault.model_copy(update=bounded)
    scope = Scope.NODE if device is None else Scope.CHIP
    return Problem(
        event, "fault", scope, fault.impact, fault.remedy, device, fault.code, fault.description,
        node_fault=fault,
    )  # fmt: skip


def _is_code(code: object) -> bool:
    return isinstance(code, str) and 0 < len(code) <= _LONGEST_CODE and code.isprintable()


def _read_failed_probe(event: Event) -> Problem | None:
    if (probe := NPU_PROBE_FAILED.read(event)) is None:
        return None
    scope = Scope.NODE if probe.device is None else Scope.CHIP
    reason = probe.reason[:_LONGEST_TEXT]
    return Problem(event, "probe", scope, Impact.HOLD, Remedy.NONE, probe.device, "", reason)


def _read_isolation(event: Event) -> Problem | None:
    if (isolation := DEVICE_ISOLATED.read(event)) is None:
        return None
    # A chip that --keep-held isolates is still reset. No other isolated chip is.
    remedy = Remedy.RESET if isolation.rule == "kept" else Remedy.REPAIR
    device, reason = isolation.device, isolation.reason[:_LONGEST_TEXT]
    return Problem(event, "isolation", Scope.CHIP, Impact.HOLD, remedy, device, "", reason)


_READERS: dict[str, tuple[Kind[Any], Callable[[Event], Problem | None]]] = {
    kind.name: (kind, read)
    for kind, read in (
        (NPU_FAULT, _read_chip_fault),
        (NODE_FAULT, _read_node_fault),
        (NPU_PROBE_FAILED, _read_failed_probe),
        (DEVICE_ISOLATED, _read_isolation),
    )
}
PROBLEM_KINDS = tuple(kind for kind, _ in _READERS.values())
