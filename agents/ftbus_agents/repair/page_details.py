"""Adds to a page what its reader would otherwise look up: the faults, the jobs, what was tried.

They are written into the page itself, since it may be read when the node has long moved on.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from ftbus import Event, catalog
from ftbus.health import Impact, Problem
from ftbus_agents.fleet.repairs import history_of
from ftbus_agents.fleet.repeats import record_of
from ftbus_agents.repair.nodeview import NodeView

bus = catalog.bus

_MOST = 16  # of each list, which keeps the event far below its limit
_MEANING_CHARS = 300
_LED_TO_REPAIR_S = 86400.0  # an incident that ended before that is not why a node is repaired


def with_details(page: bus.Page, view: NodeView, cause: Event) -> bus.Page:
    """Return the page with the details of its chips. With no chips, it is about the whole node."""
    devices = set(page.devices or view.chips)
    problems = [
        each
        for each in view.state.problems
        if each.kind == "fault" and (each.event.id == cause.id or _is_on(each, devices))
    ]
    isolated = (view.isolations[device].payload for device in devices & view.isolations.keys())
    past = [each.fault for each in isolated if each.fault]  # these faults may have cleared
    charges = sorted((c for c in view.charges if c.fault.device in devices), key=lambda c: c.at)

    earlier = [] if page.devices else _earlier_faults(view, cause)

    faults = {(e.device, e.component or None, e.code): _paged_earlier(e) for e in earlier}
    faults |= {(at.device, None, at.code): _paged_target(at) for at in past}
    faults |= {(e.device, e.component or None, e.code): _paged(e, view) for e in problems}
    hit = [*(each.job for each in problems), *(at.job for at in past), *(e.job for e in earlier)]
    hit += [each.fault.job for each in charges]
    running = (job for chips, job, _ in view.state.chip_users() if devices.intersection(chips))
    details = {
        "faults": _first(faults.values()),
        "jobs": _first(filter(None, [*hit, *running])),
        "tried": (*_resets_tried(charges[-_MOST:]), *_repairs_tried(view)) or None,
    }
    return page.model_copy(update=details)


def _earlier_faults(view: NodeView, cause: Event) -> list[catalog.resets.IncidentFault]:
    """List the faults behind a page for a node's record, which have mostly cleared by now."""
    if not (record := record_of(view.state)) or not record.payload.node:
        return []
    incidents = record.payload.node.incidents
    if catalog.repairs.REPAIR_RECORDED.matches(cause):
        since = cause.stored.timestamp() - _LED_TO_REPAIR_S
        incidents = tuple(each for each in incidents if each.is_open or each.last >= since)
    elif cause.id != record.event.id:
        return []
    return [fault for each in incidents for fault in each.faults][-_MOST // 2 :]


def _paged_earlier(fault: catalog.resets.IncidentFault) -> bus.PagedFault:
    return bus.PagedFault(
        code=fault.code[:_MEANING_CHARS],
        meaning=f"an earlier fault, {at_time(fault.since)}",
        device=fault.device,
        die_id=_bounded(fault.die_id),
        component=_bounded(fault.component) or None,
    )


def _is_on(problem: Problem, devices: set[int]) -> bool:
    matters = problem.impact > Impact.NOTE or bool(problem.fault and problem.fault.isolate)
    return matters and (problem.device is None or problem.device in devices)


def _first(items: Iterable[object]) -> tuple[object, ...] | None:
    return tuple(dict.fromkeys(items))[:_MOST] or None


def _paged(problem: Problem, view: NodeView) -> bus.PagedFault:
    chip = None if problem.device is None else view.chips.get(problem.device)
    return bus.PagedFault(
        code=problem.code,
        meaning=", ".join(filter(None, [problem.reason[:_MEANING_CHARS], problem.level])),
        device=problem.device,
        die_id=problem.fault.die_id if problem.fault else _bounded(chip.die_id if chip else None),
        component=problem.component or None,
    )


def _paged_target(target: catalog.resets.Target) -> bus.PagedFault:
    code, die_id = target.code[:_MEANING_CHARS], _bounded(target.die_id)
    return bus.PagedFault(code=code, device=target.device, die_id=die_id)


def _bounded(text: str | None) -> str | None:
    return text and text[:_MEANING_CHARS]


def _resets_tried(charges: Iterable[catalog.resets.Charge]) -> Iterator[str]:
    for each in charges:
        outcome = "mended it" if each.mended else "did not mend it"
        yield f"a reset of chip {each.fault.device} {at_time(each.at)} {outcome}"


def _repairs_tried(view: NodeView) -> Iterator[str]:
    record = history_of(view.state)
    for each in record.payload.attempts[-_MOST:] if record else ():
        outcome = "succeeded" if each.done else f"failed: {each.reason[:_MEANING_CHARS]}"
        yield f"a {each.remedy.replace('-', ' ')} {at_time(each.at)} {outcome}"


def at_time(unix_time: float) -> str:
    return f"at {datetime.fromtimestamp(min(max(unix_time, 0), 2**33), UTC):%Y-%m-%d %H:%M} UTC"
