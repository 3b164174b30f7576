"""Says in a few words what an event reports, for `status`, `top` and `explain`. No I/O."""

from collections.abc import Collection, Iterable
from datetime import datetime

from rich.text import Text

from ftbus import Event, catalog
from ftbus.cli.output import plain
from ftbus.cli.text import span
from ftbus.events.catalog import bus, node, npu, operators, outages, repairs, resets, scheduling
from ftbus.events.kinds import payload_of
from ftbus.health import Problem, read_problem
from ftbus.hostlist import ranges
from ftbus_agents.fleet.names import REPAIR_PLAN, RESET_PLANS


def counted(count: int, noun: str) -> str:
    """Return "1 chip" or "1,024 chips"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Return "chip 3" or "chips 0-7"."""
    distinct = set(numbers)
    return f"{noun}{'s' * (len(distinct) != 1)} {ranges(distinct)}"


def job_and_ranks(job: str | None, ranks: Collection[int]) -> str:
    """Return "llama ranks 0-3", or as much of that as is known."""
    return _joined(job or "", numbered("rank", ranks) if ranks else "", by=" ")


def job_tag(job: str | None, ranks: Collection[int]) -> Text:
    """Return "[llama ranks 0-3]" in the colour of jobs, or nothing if there is no job."""
    return plain(f"[{job_and_ranks(job, ranks)}]" if job else "", "cyan")


def clock_time(moment: float) -> str:
    """Return "2027-01-05 12:00", in local time."""
    return f"{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M}"


def silenced_faults(rule: operators.SilenceRule) -> str:
    """Return "code 81078603", "source bmc", or both."""
    code, source = rule.code and f"code {rule.code}", rule.source and f"source {rule.source}"
    return _joined(code or "", source or "", by=" of ")


def silence_text(rule: operators.SilenceRule) -> str:
    stopped = "pages or actions" if rule.actions else "pages"
    return f"no {stopped} for {silenced_faults(rule)}: {rule.reason}"


def way_to_recover(mode: str) -> str:
    ways = {"in-place": "go on in place", "restart": "restart every rank"}
    return ways.get(mode, "save a checkpoint and end")


def began_at(event: Event) -> float:
    """Return when the event's fault began by its node's clock, or else when it was stored."""
    return onset_of(event, read_problem(event))


def onset_of(event: Event, problem: Problem | None) -> float:
    stored = event.stored.timestamp()
    return min(stored, problem.first or stored) if problem else stored


def describe(event: Event) -> str:
    """Say what the event reports, without its name, node and job, which the caller lays out."""
    problem = read_problem(event)
    return describe_parsed(event, None if problem else payload_of(event), problem)


def describe_parsed(event: Event, payload: catalog.Payload | None, problem: Problem | None) -> str:
    """`describe`, for a caller that has read the event already."""
    if problem:
        return _of_problem(problem)
    # The event may be a site's own, so this one field is looked up without a type.
    text = _of_payload(event, payload) or str(event.payload.get("reason") or "")
    if resets.RESET_CLOSED.matches(event) and (RESET_PLANS.has(event) or REPAIR_PLAN.has(event)):
        return _joined("only the plan has ended", text)  # the name suggests that the reset has
    return text


def graded_code(problem: Problem) -> str:
    """Return "80E18005 RestartNPU", with the impact in place of a level if there is none."""
    return f"{problem.code} {problem.level or problem.impact}"


def _of_problem(problem: Problem) -> str:
    if not problem.code:
        return f"{problem.summary}{' for' if problem.kind == 'isolation' else ':'} {problem.reason}"
    where = "the node" if problem.device is None and problem.level else problem.chip
    if problem.device is not None and where == problem.component:
        where += f" of chip {problem.device}"
    return _joined(f"{where}: {graded_code(problem)}", problem.reason, by=", ")


def _of_payload(event: Event, payload: catalog.Payload | None) -> str:
    match payload:
        case npu.Recovery():
            return f"chip {payload.device}: {payload.code} is gone ({payload.reason})"
        case node.NodeRecovery():
            why = f" ({payload.reason})" * bool(payload.reason)
            return f"{payload.component or 'the node'}: {payload.code} is gone{why}"
        case node.NodeInjection():
            return f"{payload.action} {payload.code} on simulated {payload.component}"
        case node.SourceFailure():
            return f"the source {payload.source} cannot read: {payload.reason}"
        case outages.Outage():
            how = "fails on many nodes at once" if payload.subsided is None else "is recovering"
            return f"{payload.cause} {how}, so no node is drained or rebooted for it"
        case npu.Injection():
            return f"{payload.action} {payload.code} on simulated chip {payload.device}"
        case npu.Inventory():
            return f"{counted(len(payload.chips), 'chip')}, {payload.state}"
        case bus.Silence():
            return "the agent is silent"
        case bus.Page():
            return _joined(payload.reason, payload.remedy, by="; ")
        case resets.ResetPlan():
            return _joined(_reset(payload), _obstacle(payload.obstacle, payload.reason), by="; ")
        case resets.ResetRequest() | resets.ResetOrder():
            return _reset(payload)
        case resets.ResetResult():
            took = "" if payload.took_s is None else f" in {span(payload.took_s)}"
            told = _joined(numbered("chip", payload.devices) + took, payload.reason)
            return _joined(told, ", ".join(map(_holder, payload.holders)), by="; held by ")
        case repairs.RepairPlan():
            return _joined(_repair(payload), _obstacle(payload.obstacle, payload.reason), by="; ")
        case repairs.RepairRequest() | repairs.RepairOrder():
            return _repair(payload)
        case repairs.RepairProgress():
            is_call = repairs.POWER_CYCLE_STARTED.matches(event)
            return "the BMC is called" if is_call else f"the node is idle, for its {payload.remedy}"
        case repairs.RepairResult():
            took = "" if payload.took_s is None else f" in {span(payload.took_s)}"
            return _joined(f"the {payload.remedy}{took}", payload.reason)
        case repairs.RepairAsk():
            chips = f" of {numbered('chip', payload.devices)}" if payload.devices else ""
            return _joined(f"{event.user} asks for a {payload.remedy}{chips}", payload.reason)
        case repairs.RepairAnswer():
            return _joined(payload.outcome, payload.reason)
        case resets.IsolationPlan():
            told = f"isolate chip {payload.device} for {payload.reason}"
            return _joined(told, _obstacle(payload.obstacle, ""), by="; ")
        case resets.Blame():
            hit = f"{counted(payload.chips, 'chip')} of {counted(payload.nodes, 'node')}"
            return f"{payload.code} hit {hit} at once, so the job is to blame"
        case scheduling.Hold():
            what = "the node" if payload.devices is None else numbered("chip", payload.devices)
            return f"hold {what}: {payload.reason}"
        case operators.SilenceRule():
            return silence_text(payload)
        case scheduling.Drained(whole_node=True):
            return "no job is on the node"
        case scheduling.Drained():
            return f"no job is on {numbered('chip', payload.devices)}"
        case scheduling.Move() if scheduling.JOB_RESCHEDULED.matches(event):
            return f"the job is to run again ({payload.why}): {payload.reason}"
        case scheduling.Move():
            return f"move the job ({payload.why}): {payload.reason}"
        case scheduling.Grant():
            hosts = ",".join(block.hosts for block in payload.placement)
            told = _joined(f"attempt {event.attempt}" if event.attempt else "", hosts, by=" on ")
            return _joined(told, payload.reason or "", by="; ")
        case scheduling.Outcome():
            return _joined(payload.state, payload.reason)
        case catalog.stragglers.Slowness() if payload.devices:
            return _joined(numbered("chip", payload.devices), payload.reason)
        case catalog.recovery.RecoveryStart():
            return _joined(f"recovery {payload.generation}", payload.reason or payload.why)
        case catalog.recovery.RecoveryPlan():
            step = "" if payload.step is None else f"at step {payload.step}"
            moved = payload.standbys and f"{numbered('rank', payload.standbys)} to standbys"
            how = _joined(way_to_recover(payload.mode), step, moved or "", by=", ")
            return _joined(how, payload.reason)
        case catalog.recovery.Resumption() if payload.step is not None:
            return _joined(f"step {payload.step}", payload.reason)
        case catalog.ranks.Step():
            return f"step {payload.step}"
    return ""


def _reset(request: resets.ResetRequest | resets.ResetOrder) -> str:
    codes = ", ".join(sorted({fault.code for fault in request.faults}))
    return _joined(f"reset {numbered('chip', request.devices)}", codes, by=" for ")


def _repair(request: repairs.RepairRequest | repairs.RepairOrder) -> str:
    verb = "burn in" if request.remedy == "burn-in" else request.remedy
    return _joined(f"{verb} the node", getattr(request, "purpose", ""))


def _obstacle(obstacle: str | None, reason: str) -> str:
    return "" if obstacle is None else _joined(f"not now ({obstacle})", reason)


def _holder(holder: resets.Holder) -> str:
    process = _joined("" if holder.pid is None else f"pid {holder.pid}", holder.command, by=" ")
    return f"{process or 'a process'} on chip {holder.device}"


def _joined(*parts: str, by: str = ": ") -> str:
    """Join the parts that are not empty."""
    return by.join(filter(None, parts))
