"""What `explain` and `status` say of recoveries and of slow ranks."""

from dataclasses import asdict

import pytest

from ftbus.broker.memory import MemoryBus
from ftbus.events.catalog import ranks, recovery, stragglers
from ftbus.events.event import Role
from ftbus_agents.console import overview
from ftbus_agents.console.explain.report import Subject, explain
from ftbus_agents.console.explain.text import report_lines
from ftbus_agents.console.summary import summarize_fleet
from ftbus_agents.fleet.state import Fleet
from tests.console.rig import broker, fault, inventory


class JobLog:
    """The log of a job with ranks 0 and 1 on n1, and the standby 2 on n2."""

    def __init__(self, attempt="1"):
        self.bus, self.now, self.attempt = MemoryBus(), 1e9, attempt
        self.bus.publish(inventory("n1"), self.now, Role.AGENT)
        for rank in range(3):
            self.bind(rank, rank, "standby" if rank == 2 else "in-place")
        self.now += 100

    def say(self, kind, rank=0, cause=None, condition=None, closes=False, node=None, **fields):
        draft = kind.draft(
            kind.payload(**fields), node=node or ("n2" if rank == 2 else "n1"), job="llama",
            attempt=self.attempt, ranks=[rank], cause=cause and cause.id, condition=condition,
            closes=closes,
        )  # fmt: skip
        return self.bus.publish(draft, self.now, Role.LOCAL)

    def bind(self, rank, chip, recovers):
        node, fields = "n2" if chip == 2 else "n1", {"devices": [chip], "recovers": recovers}
        self.say(ranks.RANK_BOUND, rank, condition=f"rank/{chip}", node=node, **fields)

    def open(self, generation, why="death", cause=None):
        self.generation = generation
        self.opened = self.say(
            recovery.JOB_RECOVERING, 1, cause, f"recovery/a/{generation}", generation=generation,
            deadline=self.now + 300, why=why, reason="rank 1 died: SIGKILL",
        )  # fmt: skip

    def answer(self, kind, rank=0, **fields):
        self.now += 0.25
        self.say(kind, rank, self.opened, generation=self.generation, **fields)

    def close(self, kind, **fields):
        self.answer(kind, condition=self.opened.condition, closes=True, **fields)

    def recover_in_place(self, generation):
        self.open(generation)
        self.answer(recovery.RANK_PARKED, 0, parked=True, step=40)
        self.answer(recovery.RANK_PARKED, 1)
        self.answer(recovery.RECOVERY_PLANNED, mode="in-place", step=40)
        self.close(recovery.JOB_RECOVERED, step=41)

    def explained(self, **subject):
        report = explain(Subject(**subject or {"job": "llama"}), self.bus.events, self.now)
        return report, "\n".join(line.plain for line in report_lines(report, 300))

    def status(self):
        summary = summarize_fleet(Fleet(self.bus.events), broker(), self.now)
        return summary, "\n".join(line.plain for line in overview.status_lines(summary, None))


@pytest.mark.parametrize("attempt", ["1", None])
def test_each_death_that_is_recovered_is_an_incident_with_its_cost(attempt):
    log = JobLog(attempt)
    log.recover_in_place(1)
    log.now += 3600
    log.recover_in_place(2)
    report, text = log.explained()
    [story] = report.recoveries
    assert (story.generation, story.parked, story.mode) == (2, (0,), "in-place")
    assert (story.first_step, story.steps_redone) == (41, 0)
    assert (story.seconds, story.chip_seconds) == (1, 2)
    assert (report.incident.open, len(report.others), report.gaps) == (False, 1, [])
    assert "Recovery 2 of llama: rank 1 died: SIGKILL." in text
    assert "or 2.0 chip-seconds" in text
    assert asdict(report)["recoveries"][0]["outcome"] == "recovered"


@pytest.mark.parametrize("attempt", ["1", None])
def test_a_fault_is_told_up_to_the_standbys_first_step(attempt):
    log = JobLog(attempt)
    hit = log.bus.publish(fault("n1", 1, job="llama", attempt=attempt), log.now, Role.AGENT)
    log.now += 1
    log.open(1, "fault", hit)
    log.answer(recovery.RANK_PARKED, 0, parked=True, step=40)
    log.answer(recovery.RANK_PARKED, 2, parked=True)
    log.answer(recovery.RECOVERY_PLANNED, mode="in-place", step=40, standbys={1: 2})
    log.bind(1, 2, "in-place")
    log.close(recovery.JOB_RECOVERED, step=40)
    log.now += 3600
    report, text = log.explained(node="n1")
    assert "Standby 2 on n2 took rank 1." in text and "1 finished step had to be redone" in text
    assert (report.recoveries[0].seconds, report.recoveries[0].chip_seconds) == (2, 4)
    assert report.chip_hours.jobs_stopped == pytest.approx(4 / 3600)
    assert report.gaps == []
    log.recover_in_place(2)
    assert [each.generation for each in log.explained(node="n1")[0].recoveries] == [1]


@pytest.mark.parametrize(
    ("parked", "stalls", "why"),
    [
        ({"reached": 70}, 1, "no rank had parked in job.recover"),
        ({"parked": True, "needs_restart": True}, 1, "rank 0 could not go on in place"),
        ({"parked": True, "step": 70}, 3, "it was the last try, after 2"),
    ],
)
def test_a_restart_says_why_it_was_needed(parked, stalls, why):
    log = JobLog()
    log.open(1)
    log.answer(recovery.RANK_PARKED, 0, **parked)
    log.answer(recovery.RECOVERY_PLANNED, mode="restart", stalls=stalls)
    log.close(recovery.JOB_RECOVERED, step=51)
    report, text = log.explained()
    assert f"The plan was to restart every rank, since {why}" in text
    assert report.recoveries[0].steps_redone == (20 if "step" in parked else None)


def test_recoveries_that_fail_are_one_incident_with_the_jobs_end():
    log = JobLog()
    log.open(1)
    log.now += 2
    log.open(2)  # the first one's coordinator is on a dead node
    log.close(recovery.RECOVERY_ABANDONED, reason="no standby is left for rank 1")
    log.say(ranks.FTB_MPI_PROCS_ABORTED)
    report, text = log.explained()
    outcomes = [(each.outcome, each.seconds) for each in report.recoveries]
    assert outcomes == [("superseded", 2), ("abandoned", 0.25)]
    assert "It was given up: no standby is left for rank 1." in text
    assert (report.timeline[-1].name, report.others) == ("FTB_MPI_PROCS_ABORTED", [])


def test_status_shows_a_job_while_it_recovers():
    log = JobLog()
    log.open(1)
    log.now += 3
    summary, text = log.status()
    assert [each.state for each in summary.jobs] == ["recovering"]
    assert "Recoveries under way (1)" in text and "recovery 1: rank 1 died: SIGKILL" in text
    assert "s so far, or 6.0 chip-seconds" in log.explained()[1]
    log.close(recovery.JOB_RECOVERED)
    assert [each.state for each in log.status()[0].jobs] == ["running"]


def test_a_slow_rank_is_shown_with_its_node_and_chip_until_it_catches_up():
    log = JobLog()
    times = {"work_s": 0.13, "peers_work_s": 0.01, "step": 14, "devices": [1]}
    slow = log.say(stragglers.RANK_SLOW, 1, condition="slow/a", reason="it works long", **times)
    summary, text = log.status()
    assert "n1 [llama rank 1] chip 1: it works long" in text
    assert overview.as_json(summary)["slow_ranks"][0]["payload"]["work_s"] == 0.13
    for subject in ({"job": "llama"}, {"node": "n1", "device": 1}):
        report, text = log.explained(**subject)
        assert report.incident.open and "only reported" in text
    log.say(stragglers.RANK_SLOW_ENDED, 1, slow, "slow/a", closes=True)
    assert not log.status()[0].items["slow_ranks"]
    assert not log.explained()[0].incident.open
