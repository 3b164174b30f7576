"""What `explain` makes of the events of real wrappers."""

from ftbus_agents.console.explain.report import Subject
from ftbus_agents.console.explain.search import fetch_report
from tests.restart.jobs import RecoveringJob


async def test_a_death_and_a_later_fault_are_two_incidents(rig):
    job = RecoveringJob(rig, 2, standbys=1)
    await rig.bound(3)
    await job.kill(0, 1)
    await job.running(1)
    death = await fetch_report(rig.bus, Subject(job="train"))
    [story] = death.recoveries
    assert (story.why, story.ranks, story.mode) == ("death", (1,), "restart")
    assert story.chip_seconds == 2 * story.seconds > 0
    assert not death.incident.open

    rig.fault(1, node="n2")
    await job.running(2)
    fault = await fetch_report(rig.bus, Subject(job="train"))
    [story] = fault.recoveries
    assert (story.why, story.standbys, story.standby_nodes) == ("fault", {1: 2}, {1: "n1"})
    assert [each.seq for each in fault.others] == [death.incident.seq]
    assert fault.gaps == []
