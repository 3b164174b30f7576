"""What an event says, in a few words. No I/O."""

from collections.abc import Collection, Iterable

from ftbus import Event, catalog
from ftbus.cli.text import span
from ftbus.hostlist import ranges

bus, npu, resets, scheduling = catalog.bus, catalog.npu, catalog.resets, catalog.scheduling


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """chip 3, or chips 0-7"""
    distinct = set(numbers)
    return f"{noun}{'s' * (len(distinct) != 1)} {ranges(distinct)}"


def whom(job: str | None, ranks: Collection[int]) -> str:
    """llama ranks 0-3"""
    return _joined(job or "", numbered("rank", ranks) if ranks else "", by=" ")


def payload_of(event: Event) -> catalog.Payload | None:
    kind = catalog.KINDS.get(event.name.upper())
    return kind.read(event) if kind else None


def phrase(event: Event, payload: catalog.Payload | None) -> str:
    """Leaves out the event's name, node and job, which the caller shows as it likes."""
    said = _of_chips(payload) or _of_resets(payload) or _of_jobs(event, payload)
    return said or str(event.payload.get("reason") or "")


def _of_chips(payload: catalog.Payload | None) -> str:
    match payload:
        case npu.Fault():
            told = f"chip {payload.device}: {payload.code} {payload.level}"
            return _joined(told, payload.description, by=", ")
        case npu.Recovery():
            return f"chip {payload.device}: {payload.code} is gone ({payload.reason})"
        case npu.ProbeFailure():
            what = "the driver" if payload.device is None else f"chip {payload.device}"
            return f"{what} cannot be read: {payload.reason}"
        case npu.Injection():
            return f"{payload.action} {payload.code} on simulated chip {payload.device}"
        case npu.Inventory():
            return f"{counted(len(payload.chips), 'chip')}, {payload.state}"
        case bus.Silence():
            return "the agent is silent"
        case bus.Page():
            return _joined(payload.reason, payload.remedy, by="; ")
    return ""


def _of_resets(payload: catalog.Payload | None) -> str:
    match payload:
        case resets.ResetPlan():
            return _joined(_reset(payload), _obstacle(payload.obstacle, payload.reason), by="; ")
        case resets.ResetRequest() | resets.ResetOrder():
            return _reset(payload)
        case resets.ResetResult():
            took = "" if payload.took_s is None else f" in {span(payload.took_s)}"
            told = _joined(numbered("chip", payload.devices) + took, payload.reason)
            return _joined(told, ", ".join(map(_holder, payload.holders)), by="; held by ")
        case resets.IsolationPlan():
            told = f"isolate chip {payload.device} for {payload.reason}"
            return _joined(told, _obstacle(payload.obstacle, ""), by="; ")
        case resets.Isolation():
            return f"chip {payload.device} is isolated for {payload.reason}"
        case resets.Blame():
            hit = f"{counted(payload.chips, 'chip')} of {counted(payload.nodes, 'node')}"
            return f"{payload.code} hit {hit} at once, so the job is to blame"
    return ""


def _of_jobs(event: Event, payload: catalog.Payload | None) -> str:
    match payload:
        case scheduling.Hold():
            what = "the node" if payload.devices is None else numbered("chip", payload.devices)
            return f"hold {what}: {payload.reason}"
        case scheduling.Drained():
            return f"no job is on {numbered('chip', payload.devices)}"
        case scheduling.Move() if scheduling.JOB_RESCHEDULED.matches(event):
            return f"the job is to run again ({payload.why}): {payload.reason}"
        case scheduling.Move():
            return f"move the job ({payload.why}): {payload.reason}"
        case scheduling.Grant():
            hosts = ",".join(block.hosts for block in payload.placement)
            return _joined(f"attempt {event.attempt}" if event.attempt else "", hosts, by=" on ")
        case scheduling.Outcome():
            return _joined(payload.state, payload.reason)
        case catalog.ranks.Step():
            return f"step {payload.step}"
    return ""


def _reset(request: catalog.resets.ResetRequest | catalog.resets.ResetOrder) -> str:
    codes = ", ".join(sorted({fault.code for fault in request.faults}))
    return _joined(f"reset {numbered('chip', request.devices)}", codes, by=" for ")


def _obstacle(obstacle: str | None, reason: str) -> str:
    return "" if obstacle is None else _joined(f"not now ({obstacle})", reason)


def _holder(holder: catalog.resets.Holder) -> str:
    process = _joined("" if holder.pid is None else f"pid {holder.pid}", holder.command, by=" ")
    return f"{process or 'a process'} on chip {holder.device}"


def _joined(*parts: str, by: str = ": ") -> str:
    return by.join(filter(None, parts))
