"""A small history whose figures can be worked out by hand. Times are hours from `start`."""

import math
from dataclasses import replace

from ftbus import catalog
from ftbus.broker.memory import MemoryBus
from ftbus.events.catalog import Note, bus, npu, ranks, resets, scheduling
from ftbus.events.event import Role
from ftbus.incidents.follower import IncidentFollower
from ftbus.incidents.summary import Coverage
from ftbus.wire.events import encode, read
from ftbus_agents.console.report.fetch import IncidentHistory
from tests.console.rig import allocation, fault, inventory, node_fault, node_recovery

HOUR = 3600
START = 1772323200.0  # 2026-03-01 00:00 UTC


class History:
    def __init__(self, start=START):
        self.start, self.bus = start, MemoryBus()

    def time(self, hour):
        return self.start + hour * HOUR

    def say(self, hour, draft, role=Role.CONTROLLER):
        return self.bus.publish(draft, self.time(hour), role)

    def node(self, hour, name, rack, generation="old"):
        draft = inventory(name)
        chips = [
            e | {"die_id": f"{name}-{e['device']}-{generation}"} for e in draft.payload["chips"]
        ]
        payload = draft.payload | {"chips": chips, "labels": {"rack": rack}}
        return self.say(hour, replace(draft, payload=payload), Role.AGENT)

    def fault(self, hour, *where, seen_s=0, make=fault, **fields):
        draft = make(*where, **fields)
        payload = draft.payload | {"first": self.time(hour) - seen_s}
        return self.say(hour, replace(draft, payload=payload), Role.AGENT)

    def clear(self, hour, opened):
        gone = npu.Recovery.model_validate(opened.payload)
        self.say(hour, npu.NPU_RECOVERED.closing(opened, gone), Role.AGENT)

    def lose(self, hour, name):
        draft = bus.CLIENT_LOST.draft(bus.Silence(silent_s=20), node=name, condition="lost")
        return self.say(hour, draft, Role.BROKER)

    def close(self, hour, kind, *opened, role=Role.CONTROLLER):
        for each in opened:
            self.say(hour, kind.closing(each, Note()), role)


def ten_days(start=START):
    """The bus begins at hour 24. The comments give the chip-hours of each incident."""
    past = History(start)
    for name, rack in {"n1": "r1", "n2": "r1", "n3": "r2"}.items():
        past.node(24, name, rack)

    # A: a reset. 8 chips are idle for half an hour (4), and 16 are stopped for two hours (32).
    llama = [past.say(25, allocation(each, "llama", range(8))) for each in ("n1", "n2")]
    hit = past.fault(30, "n1", 3, seen_s=2, job="llama", attempt="1")
    asked = resets.ResetRequest(devices=range(8), faults=[{"device": 3, "code": "80E18005"}])
    request = past.say(30, resets.RESET_REQUESTED.draft(asked, node="n1", condition="request/0"))
    past.close(30.5, scheduling.CHIPS_FREED, *llama)
    done = resets.ResetResult(order="o", devices=range(8))
    past.say(31, resets.RESET_DONE.draft(done, node="n1", cause=request.id), Role.AGENT)
    past.clear(31, hit)
    past.close(31, resets.RESET_CLOSED, request)
    past.close(40, scheduling.CHIPS_FREED, past.say(32, allocation("n2", "llama", range(8), "2")))

    # B: the same chip pages a person, who swaps its card after ten hours (10).
    dead = past.fault(50, "n1", 3, "SeparateNPU", "80E01801", "HBM 多比特错误", seen_s=4)
    page = bus.OPERATOR_NEEDED.draft(bus.Page(reason="x"), node="n1", condition="p", cause=dead.id)
    page = past.say(50, page)
    past.node(60, "n1", "r1", "new")
    past.clear(60, dead)
    past.close(60, bus.INCIDENT_CLOSED, page)

    # C: the new card has a mild fault, which costs nothing and is no failure.
    past.clear(71, past.fault(70, "n1", 3, "SubHealthFault", "80E18405"))

    # None of these is an incident: a fault that is only noted, and a maintenance.
    past.clear(81, past.fault(80, "n2", 1, "NotHandleFault", "81078603"))
    hold = scheduling.Hold(reason="firmware", maintenance=True)
    hold = scheduling.NODE_HELD.draft(hold, node="n2", condition="hold/operator")
    hold = past.say(85, hold, Role.OPERATOR)
    past.close(88, bus.CLIENT_BACK, past.lose(86, "n2"), role=Role.BROKER)
    past.close(90, scheduling.NODE_RELEASED, hold, role=Role.OPERATOR)

    # D: a disk bars a node for four hours (32). E: it is silent for four, two of them new (16).
    disk = past.fault(100, "n3", seen_s=6, make=node_fault, remedy="repair")
    lost = past.lose(102, "n3")
    past.say(104, node_recovery(disk), Role.AGENT)
    past.close(106, bus.CLIENT_BACK, lost, role=Role.BROKER)

    # F: on a new node, a job crashes by itself, and its 4 chips are stopped for an hour (4).
    past.node(132, "n4", "r2")
    bert = past.say(140, allocation("n4", "bert", range(4), owner="ann"))
    crash = ranks.FTB_MPI_PROCS_DEAD.draft(catalog.Note(), node="n4", job="bert", attempt="1")
    past.say(150, crash, Role.AGENT)
    past.close(150, scheduling.CHIPS_FREED, bert)
    past.say(151, allocation("n4", "bert", range(4), "2", owner="ann"))

    # G: a chip is barred ten hours before the ten days end (10), and stays so.
    past.fault(230, "n2", 0, "PreSeparateNPU", "80CB8009", seen_s=8)
    return past


def followed(events, now, *, at_once=math.inf):
    """Summarize the events as the broker does, with a checkpoint after each `at_once` of them."""
    coverage, checkpoint, settled = Coverage(), b"", []
    raw = [read(encode(each)) for each in events]
    size = min(at_once, len(raw))
    for start in range(0, len(raw), size):
        follower = IncidentFollower(coverage, checkpoint)
        follower.add(raw[start : start + size])
        found, checkpoint = follower.summarize(), follower.checkpoint()
        settled += [each.summary for each in found if each.is_settled]
    coverage.through = now
    summaries = settled + [each.summary for each in found if not each.is_settled]
    return IncidentHistory(sorted(summaries, key=lambda each: each.seq), coverage, [])
