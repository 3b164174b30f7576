"""Calls a person, with OPERATOR_NEEDED, for what automation cannot mend on a node.

Each OPERATOR_NEEDED wakes someone, so a page is never replaced. It covers its chips for one
topic, even if the reason changes, and closes when the last of those chips is out of that trouble.
"""

import math
import shlex
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

from ftbus import Draft, Event, catalog
from ftbus.codes import is_card_drop
from ftbus.health import Remedy
from ftbus.hostlist import ranges
from ftbus_agents.control.shared_pages import WantedPage
from ftbus_agents.fleet.names import REPAIR_PAGES, SILENT_AGENT, ConditionFamily
from ftbus_agents.fleet.repairs import is_being_rebooted
from ftbus_agents.fleet.silences import silence_over
from ftbus_agents.repair.endings import why_page_ends
from ftbus_agents.repair.ladder import IsClimbing
from ftbus_agents.repair.nodeview import NodeView
from ftbus_agents.repair.page_details import with_details
from ftbus_agents.repair.reconcile import RepairPass

bus, Level = catalog.bus, catalog.npu.Level

_MOST_JOBS = 16

Topic = Literal["chip", "stalled", "agent", "probe", "report"]
_PAGES: dict[Topic, ConditionFamily] = {
    topic: ConditionFamily(REPAIR_PAGES.name(topic, "")) for topic in get_args(Topic)
}


class PageReason(NamedTuple):
    """Something on a node that needs a person, now or if it lasts until `pages_at`."""

    topic: Topic
    devices: tuple[int, ...]
    reason: str
    advice: str
    cause: Event
    pages_at: float = 0.0
    then_release: bool = False  # the advice leads into the command that releases the paged chips


def reconcile_pages(view: NodeView, run: RepairPass, is_climbing: IsClimbing) -> None:
    """Close the node's pages that no longer apply, and say which it wants."""
    found = [
        *_page_reasons(view, run.settings.page_after_s, is_climbing),
        *_left_to_people(view, run),
    ]
    if not (found or view.state.all(bus.OPERATOR_NEEDED)):
        return
    reasons = [each for each in found if not silence_over(each.cause, view.state.silences)]
    troubled = {(each.topic, device) for each in reasons for device in each.devices}
    covered: set[tuple[Topic, int]] = set()
    for opened in view.state.all(bus.OPERATOR_NEEDED):
        if REPAIR_PAGES.has(opened.event):
            topics = (topic for topic, family in _PAGES.items() if family.has(opened.event))
            chips = {(topic, device) for topic in topics for device in opened.payload.devices}
            covered |= chips
            if not chips & troubled:
                ours = (e.cause for e in found if any((e.topic, at) in chips for at in e.devices))
                run.close(opened.event, bus.INCIDENT_CLOSED, why_page_ends(view, opened, ours))
    if view.state.in_maintenance:
        return
    # Chips with the same reason share one page.
    due: dict[tuple[Topic, str], tuple[PageReason, list[int]]] = {}
    for each in reasons:
        devices = [device for device in each.devices if (each.topic, device) not in covered]
        if not devices:
            continue
        if run.pages and _is_certain(view, each) and run.reached(each.pages_at):
            covered |= {(each.topic, device) for device in devices}
            due.setdefault((each.topic, each.reason), (each, []))[1].extend(devices)
        elif each.pages_at < math.inf:
            run.wanted_pages.append(_wanted(view, each, None))
    for each, devices in due.values():
        run.wanted_pages.append(_wanted(view, each, _draft(view, each, devices)))


def _wanted(view: NodeView, reason: PageReason, draft: Draft | None) -> WantedPage:
    assert reason.cause.key is not None
    cause = view.state.conditions[reason.cause.key]
    if reason.topic == "agent":
        return WantedPage(SILENT_AGENT, cause.stored_at, draft)
    if problem := cause.problem:
        trouble = f"{reason.topic}/{problem.kind}/{problem.code}"
        return WantedPage(trouble, min(problem.since, cause.stored_at), draft)
    return WantedPage(f"{reason.topic}/{cause.kind}", cause.stored_at, draft)


def _draft(view: NodeView, why: PageReason, devices: list[int]) -> Draft:
    named = f"device{'s' * (len(devices) > 1)} {ranges(devices)}: "
    reason = why.reason if why.topic in ("agent", "report") else named + why.reason
    advice = why.advice + _release(view, devices) * why.then_release
    page = bus.Page(reason=reason, remedy=advice, devices=tuple(sorted(devices)))
    page, name = with_details(page, view, why.cause), _PAGES[why.topic].name(min(devices))
    return bus.OPERATOR_NEEDED.draft(page, node=view.name, condition=name, cause=why.cause.id)


def _release(view: NodeView, devices: Iterable[int]) -> str:
    """Return the command that returns these chips, and leaves the node's other holds in force."""
    chips = "".join(f" --chip {device}" for device in sorted(set(devices)))
    return f"ftbus node release {shlex.quote(view.name)}{chips}"


def _is_certain(view: NodeView, reason: PageReason) -> bool:
    """What a silent agent last said may no longer be so. It opens no page, and closes none."""
    if reason.topic == "chip":
        return not view.why_unknown(reason.devices[0])
    return reason.topic == "agent" or not view.state.lost


def _page_reasons(
    view: NodeView, patience_s: float, is_climbing: IsClimbing
) -> Iterator[PageReason]:
    if view.faults or view.isolations:
        yield from _broken_chips(view, patience_s)
        yield from _chips_that_cannot_be_reset(view, patience_s, is_climbing)
    every_chip = tuple(view.chips)
    for history in view.state.all(catalog.resets.RESET_RECORDED):
        if stall := history.payload.stall:
            advice = f"free the chips, then run: {_release(view, (e.device for e in stall.faults))}"
            reason = f"cannot be reset: {stall.reason}"
            yield PageReason("stalled", history.payload.devices, reason, advice, history.event)
    # A reboot's silence is expected, and one that fails has a page of its own.
    for lost in view.state.all(bus.CLIENT_LOST):
        if is_being_rebooted(view.state):
            break
        node = shlex.quote(view.name)
        advice = f"start it; or, if the node is gone for good, run: ftbus node forget {node}"
        reason, due = "the node's agent is silent" + _jobs_on(view), lost.stored_at + patience_s
        yield PageReason("agent", every_chip, reason, advice, lost.event, due)
    for problem in view.state.problems:
        devices = every_chip if problem.device is None else (problem.device,)
        is_whole = problem.fault or problem.node_fault
        if problem.kind == "probe":
            reason, advice = f"cannot be read: {problem.reason}", "check the driver and the card"
            due = problem.since + patience_s
            yield PageReason("probe", devices, reason, advice, problem.event, due)
        elif problem.kind == "fault" and not is_whole and problem.remedy is Remedy.REPAIR:
            reason, advice = f"{problem.summary} needs a repair", problem.reason
            if problem.is_incomplete:
                reason = f"the report of {problem.summary} is incomplete, so it leads to no reset"
                advice = f"check the node, and have {problem.event.user} close that condition"
            yield PageReason("report", devices, reason, advice, problem.event)


def _chips_that_cannot_be_reset(
    view: NodeView, patience_s: float, is_climbing: IsClimbing
) -> Iterator[PageReason]:
    for fault in (fault for group in view.groups.values() for fault in group.faults):
        if not (why := view.cannot_reset(fault.device)):
            continue
        advice = "once it is idle, reset it on the host with npu-smi, or reboot the node"
        if dropped := is_card_drop(fault.report.code):
            advice = "check the card, and reboot the node; if it was removed on purpose: "
        due = fault.target.since + patience_s if fault.may_pass else 0.0
        if is_climbing(fault.repair_target):
            due = math.inf
        reason = f"has code {fault.report.code}, and cannot be reset: {why}"
        yield PageReason("stalled", (fault.device,), reason, advice, fault.event, due, dropped)


def _left_to_people(view: NodeView, run: RepairPass) -> Iterator[PageReason]:
    """Yield what the controller would mend, on a node where it may not act."""
    if run.act:
        return
    why = "the node is outside its --only" if run.settings.act else "it has no --act"
    for plan in view.state.all(catalog.resets.ISOLATION_PLANNED):
        if plan.payload.rule != "kept" and plan.payload.obstacle != "blame":
            device = plan.payload.device
            reason = f"{plan.payload.reason}; the reset controller would isolate it, but {why}"
            hold = f"ftbus node hold {shlex.quote(view.name)} --chip {device}"
            advice = f"test or replace the card; to keep work off it, run: {hold}"
            yield PageReason("chip", (device,), reason, advice, plan.event)
    for fault in (fault for group in view.groups.values() for fault in group.faults):
        if not view.cannot_reset(fault.device):
            code, level = fault.report.code, fault.report.level
            reason = f"code {code} is {level}; the reset controller would reset it, but {why}"
            advice = "once its reset group is idle, reset it on the host with npu-smi"
            patience_s = run.settings.page_after_s if level < Level.FREE_RESTART_NPU else 0.0
            due = fault.target.since + patience_s  # the milder faults often clear by themselves
            yield PageReason("chip", (fault.device,), reason, advice, fault.event, due)


def _jobs_on(view: NodeView) -> str:
    """Name the jobs that a silent node was last known to have."""
    jobs = sorted({job for _, job, _ in view.state.chip_users() if job})
    named = ", ".join(jobs[:_MOST_JOBS]) + " and more" * (len(jobs) > _MOST_JOBS)
    return f", so the state of job{'s' * (len(jobs) > 1)} {named} is unknown" if jobs else ""


def _broken_chips(view: NodeView, patience_s: float) -> Iterator[PageReason]:
    for each in view.faults:
        level, report = each.report.level, each.report
        if level in (Level.SEPARATE_NPU, Level.PRE_SEPARATE_NPU):
            reason = f"code {report.code} is {level}, which no reset mends"
            advice = f"repair the {report.track}; the chip returns when the code clears"
            if report.isolate:  # the isolation will come under this same page
                advice = f"repair the {report.track}, then run: "
            # With PreSeparateNPU the job runs on, and a link often comes back.
            due = each.target.since + patience_s if level is Level.PRE_SEPARATE_NPU else 0.0
            yield PageReason(
                "chip", (each.device,), reason, advice, each.event, due, report.isolate
            )
    faulty = {each.device for each in view.faults}
    for device, isolated in view.isolations.items():
        if isolated.payload.rule != "kept":
            reason, advice = f"isolated for {isolated.payload.reason}", "test or replace the card"
            due = 0.0
        else:  # --keep-held: there is nothing to test until the reset has mended the chip
            reason, advice = f"healed, but held for {isolated.payload.reason}", "test the chip"
            due = math.inf if device in faulty else 0.0
        advice += ", then run: "
        yield PageReason("chip", (device,), reason, advice, isolated.event, due, then_release=True)
