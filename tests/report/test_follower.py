"""Summaries agree with `explain`, however the log is cut into stretches."""

import contextlib
import json
import math
import random

import msgspec
import pytest

import ftbus
from ftbus.events.catalog import Note, npu, outages, ranks, resets
from ftbus.events.event import Role
from ftbus.incidents import summarize
from ftbus.incidents.follower import IncidentFollower
from ftbus.incidents.summary import Coverage
from ftbus.wire.events import encode, read
from ftbus_agents.console.explain.report import Subject, explain
from ftbus_agents.console.report import page
from ftbus_agents.console.report.figures import chip_hours_in, make_report
from ftbus_agents.console.report.spreadsheet import as_csv
from tests.console.rig import allocation, node_fault
from tests.fleet.test_scale import TROUBLES, Repairing
from tests.repair.world import BUSINESS, REQUEST, RESTART, SEPARATE, World
from tests.report.rig import START, History, followed, ten_days
from tests.support import odd


def played(seed):
    """The real reset controller and agents' cores, under faults that come minutes or days apart."""
    chance, world = random.Random(seed), World(nodes=3)
    for number in range(14):
        name, device = chance.choice(list(world.nodes)), chance.randrange(8)
        if world.scheduler.may_place(name, device) and not world.nodes[name].is_booting(device):
            world.start_job(f"job{number % 3}", {name: [device]})
        code = chance.choice([RESTART, RESTART, BUSINESS, REQUEST, SEPARATE])
        world.nodes[name].raise_fault(device, code, lasting=chance.random() < 0.15)
        world.settle(chance.choice([5, 300, 7200]))
        world.end_job(f"job{number % 3}")
    return world.bus.events, world.now


def by_hand(_):
    return (past := ten_days()).bus.events, past.time(300)


@pytest.mark.parametrize(("log", "seed"), [(by_hand, 0), (played, 1), (played, 2), (played, 3)])
def test_each_summary_says_what_explain_says_wherever_the_log_is_cut(log, seed):
    events, now = log(seed)
    whole = followed(events, now)
    assert len(whole.incidents) > 4
    for at_once in (1, 17):
        assert followed(events, now, at_once=at_once) == whole
    for each in whole.incidents:
        told = explain(Subject(event=str(each.seq)), events, now)
        stopped = [loss for job in each.jobs for loss in job.lost]
        costs = [chip_hours_in(losses, [(0, now)]) for losses in (each.out_of_service, stopped)]
        assert costs == pytest.approx(
            [told.chip_hours.out_of_service, told.chip_hours.jobs_stopped]
        )
        assert (each.began, each.ended == math.inf) == (told.incident.began, told.incident.open)
        assert min(each.ended, now) - each.began == pytest.approx(told.duration_s)


def test_a_mild_fault_under_a_year_of_jobs_keeps_the_checkpoint_small():
    past = History()
    past.node(0, "n1", "r1")
    past.fault(0, "n1", 3, "SubHealthFault")
    follower = IncidentFollower(Coverage())
    for hour in range(1, 1500):
        job = past.say(hour, allocation("n1", f"job{hour}", range(8)))
        draft = npu.NPU_FAULT.draft(
            npu.Fault(device=3, code="80E18005", level="SubHealthFault"),
            node="n1", job=job.job, condition=f"fault/3/{job.job}",
        )  # fmt: skip
        fault = past.say(hour, draft, Role.AGENT)
        past.close(hour + 0.5, npu.NPU_FAULT_SUPERSEDED, fault, role=Role.AGENT)
        past.close(hour + 0.5, ftbus.catalog.scheduling.CHIPS_FREED, job)
    follower.add(read(encode(each)) for each in past.bus.events)
    [found] = follower.summarize()
    assert len(follower.checkpoint()) < 2000
    assert IncidentFollower(follower.coverage, follower.checkpoint()).summarize() == [found]


def test_of_a_flood_of_crashes_only_the_latest_wait_for_their_jobs(monkeypatch):
    monkeypatch.setattr("ftbus.incidents.follower._MOST_WAITING", 2)
    past, follower = History(), IncidentFollower(Coverage())
    past.fault(0, "n1", 3)
    for job in "abcde":
        past.say(0, ranks.FTB_MPI_PROCS_DEAD.draft(Note(), node="n2", job=job), Role.AGENT)
    follower.add(read(encode(each)) for each in past.bus.events)
    assert [each.summary.seq for each in follower.summarize() if each.is_settled] == [2, 3, 4]
    assert [each.summary.seq for each in follower.summarize()] == [1, 5, 6]


def test_an_outage_of_a_whole_fleet_is_one_incident_that_fits_a_frame(monkeypatch):
    monkeypatch.setattr(summarize, "MOST_BYTES", 1500)
    past = History()
    outage = outages.Outage(cause="nfs", since=START, detected=START)
    for name in (f"n{at}" for at in range(100)):
        past.node(0, name, name[:2])
        job = past.say(0, allocation(name, f"job-{name}", range(8)))
        fields = {"shared": "nfs", "job": job.job, "attempt": "1"}
        past.fault(0, name, "abort", make=node_fault, **fields)
    past.say(0, outages.OUTAGE_DETECTED.draft(outage, condition="outage/nfs"))
    for name in (f"n{at}" for at in range(100)):
        past.say(2, allocation(name, f"job-{name}", range(8), "2"))
    history = followed(past.bus.events, past.time(3))
    [summary] = history.incidents
    assert len(msgspec.msgpack.encode(summary)) <= 1500 and summary.is_partial
    figures = make_report(history, (START, past.time(3))).figures
    assert (figures.by_kind[0].name, figures.worst_nodes) == ("outage", [])
    assert figures.jobs_stopped == pytest.approx(100 * 8 * 2)


def test_a_fault_that_the_job_is_blamed_for_counts_against_no_chip():
    past = History()
    fault = past.fault(0, "n1", 3, job="buggy")
    blame = resets.Blame(code="80E18005", chips=9, nodes=2, since=START, until=START)
    past.say(0, resets.JOB_BLAMED.draft(blame, job="buggy", condition="blame/1", cause=fault.id))
    figures = make_report(followed(past.bus.events, past.time(1)), (START, past.time(1))).figures
    assert (figures.by_kind[0].name, figures.failures, figures.worst_chips) == ("job", 0, [])


@pytest.mark.parametrize("trouble", TROUBLES)
def test_each_node_under_a_shared_page_needed_a_person(trouble):
    world = Repairing(300)
    world.close(TROUBLES[trouble](world, "n100"))  # it is over before the page
    for number in range(1, 13):
        last = TROUBLES[trouble](world, f"n{number}")
    world.settle(300)
    TROUBLES[trouble](world, "n13")  # it follows soon enough
    world.settle(1500)
    world.close(TROUBLES[trouble](world, "n101"))  # it does not
    world.close(last)
    world.settle(7200)
    assert world.paged() == [None]
    events = world.bus.events
    summaries = followed(events, world.now, at_once=40).incidents
    paged = {each.faults[0].node for each in summaries if each.person == "paged"}
    assert (len(summaries), paged) == (15, {f"n{number}" for number in range(1, 14)})
    told = explain(Subject(node="n12"), events, world.now)
    assert "OPERATOR_NEEDED" in [each.name for each in told.timeline]
    assert "nodes have the same trouble" in told.why_not[-1] and not told.incident.open


def test_a_chip_that_was_reset_by_hand_needed_a_person():
    past = History()
    past.clear(1, past.fault(0, "n1", 3))
    assert followed(past.bus.events, past.time(2)).incidents[0].person == "mended outside ftbus"


@pytest.mark.parametrize("seed", range(4))
def test_no_odd_event_stops_the_summaries_or_a_report(seed):
    chance, past = random.Random(seed), History()
    for number, kind in enumerate(chance.sample(odd.KINDS * 3, 300)):
        draft = odd.odd_draft(chance, kind, past.time(number / 10))
        with contextlib.suppress(ftbus.Rejected):
            past.say(number / 10, draft, chance.choice(sorted(kind.roles)))
    history = followed(past.bus.events, now := past.time(40), at_once=100)
    report = make_report(history, (START, now))
    assert report.figures.incidents and page.document(report) and as_csv(history.incidents, now)
    json.dumps(msgspec.to_builtins(report), allow_nan=False)
