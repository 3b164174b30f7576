"""Why an attempt cannot stay where it is."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ftbus import Event, catalog
from ftbus_agents.scheduler.core.cluster import Job
from ftbus_agents.scheduler.core.evidence import Heard, managers_attempt
from ftbus_agents.scheduler.core.round import Round

# A peer can notice that a node is gone a little before its agent's last heartbeat is due.
_WITNESS_SLACK_S = 30.0
_FEWEST_SILENT = 3
_RETURN_S = 120.0


class Trouble(NamedTuple):
    why: Literal["fault", "unreachable", "evacuation"]
    node: str
    reason: str
    cause: Event


class Blackout:
    """With most agents silent, it is more likely the head node that is cut off.

    The cluster manager then takes healthy nodes for dead too, and so is no witness. Nor is it
    just afterwards, while they come back one by one.
    """

    def __init__(self) -> None:
        self._ends = -math.inf

    def lasts(self, round: Round) -> bool:
        hosts = round.cluster.hosts
        silent = sum(each.event.node in hosts for each in round.fleet.all(catalog.bus.CLIENT_LOST))
        if silent >= _FEWEST_SILENT and 2 * silent > len(round.fleet.nodes.keys() & hosts.keys()):
            self._ends = math.inf
            return True
        self._ends = min(self._ends, round.now + _RETURN_S)
        return not round.has_come(self._ends)


class Troubles:
    """The open conditions that can trouble a job."""

    def __init__(self, round: Round, *, blackout: bool) -> None:
        self._round = round
        self._blackout = blackout
        self._faults = [
            each for each in round.fleet.all(catalog.npu.NPU_FAULT) if each.payload.level.aborts_job
        ]
        self._lost = round.fleet.all(catalog.bus.CLIENT_LOST)
        requests = round.fleet.all(catalog.resets.RESET_REQUESTED)
        self._requests = [] if round.fleet.paused else [r for r in requests if r.payload.evacuate]
        self._nodes = {each.event.node for each in self._faults}
        self._nodes |= {each.event.node for each in self._lost}
        self._nodes |= {each.event.node for each in self._requests}
        self._jobs = {each.event.job for each in self._faults}

    def may_concern(self, job: Job) -> bool:
        """A quick test, which most jobs of a large fleet fail."""
        return job.name in self._jobs or not self._nodes.isdisjoint(job.seats)

    def of(self, job: Job, heard: Heard) -> list[Trouble]:
        """The gravest first."""
        return [*self._hits(job, heard), *self._losses(job, heard), *self._evacuations(job)]

    def _hits(self, job: Job, heard: Heard) -> Iterator[Trouble]:
        # A manager may have forgotten where a failed job ran.
        hits = {
            node: hit for node, hit in heard.faults.items() if node in job.seats or not job.seats
        }
        for fault in self._faults:
            if fault.event.node and _strikes(fault.event, fault.payload.device, job):
                hits.setdefault(fault.event.node, fault.event)
        for node, event in hits.items():
            code, device = event.payload["code"], event.payload["device"]
            yield Trouble("fault", node, f"{code} on chip {device} of {node}", event)

    def _losses(self, job: Job, heard: Heard) -> Iterator[Trouble]:
        for lost in self._lost:
            node = lost.event.node
            if node is None or node not in job.seats:
                continue
            silent_since = lost.event.stored.timestamp() - lost.payload.silent_s
            host, report = self._round.cluster.hosts.get(node), heard.witness
            if host and host.down and not self._blackout:
                witness = "the cluster manager cannot reach it"
            elif report and report.stored.timestamp() >= silent_since - _WITNESS_SLACK_S:
                witness = f"a rank reported {report.name}"
            elif job.faltering and job.state == "running":
                witness = "other ranks have failed"
            else:
                continue
            yield Trouble("unreachable", node, f"{node} is silent, and {witness}", lost.event)

    def _evacuations(self, job: Job) -> Iterator[Trouble]:
        for request in self._requests:
            node = request.event.node
            if node and job.may_use(node, request.payload.devices):
                yield Trouble("evacuation", node, f"chips of {node} are to be reset", request.event)


def _strikes(fault: Event, device: int, job: Job) -> bool:
    seats = job.seats.get(fault.node or "")
    if seats and job.state == "running" and any(seat.device == device for seat in seats):
        return True
    if fault.job != job.name or (seats is None and job.seats):
        return False
    if fault.attempt is None:  # from a rank table, which speaks of whichever attempt is running
        return job.state == "running" and seats is not None
    return managers_attempt(fault.attempt) == managers_attempt(job.attempt)
