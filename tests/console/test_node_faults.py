"""How `status`, `top`, `node list` and `explain` show a fault of a node, and an outage."""

import pytest

from ftbus import catalog
from ftbus.events.event import Role
from ftbus.testing import local_bus
from ftbus_agents.console.explain.report import Subject
from ftbus_agents.console.explain.search import fetch_report
from ftbus_agents.console.explain.text import report_lines
from ftbus_agents.console.operator import nodes
from ftbus_agents.console.summary import NODE_OVERVIEWS
from ftbus_agents.console.top.cells import chip_views
from ftbus_agents.fleet.state import Fleet
from tests.console.rig import node_fault, send
from tests.console.test_explain import explained, names
from tests.console.test_summary import summary_of, text_of
from tests.repair.test_node_faults import SERVER, mend, report, working
from tests.repair.test_with_scheduler import HOUR
from tests.repair.world import World

ADVICE = {"advice": "Replace the disk.", "description": "bad sector", "closes_by": "person"}
STEPS = (
    "Replace the disk; it stays open until a person releases it; "
    "once it is mended, run: ftbus node release n1 --fault io-error"
)


def signs(world, node="n1"):
    fleet = Fleet(world.bus.events)
    return chip_views(fleet.nodes[node], NODE_OVERVIEWS.of(fleet)[node])


def report_text(told):
    return "\n".join(line.plain for line in report_lines(told, 500))


@pytest.mark.parametrize(
    ("device", "where", "state", "marked"),
    [(None, "disk/nvme0", "held", 8), (3, "disk/nvme0 of chip 3", "degraded", 1)],
)
def test_a_fault_is_shown_with_its_component_impact_advice_and_end(device, where, state, marked):
    world = World()
    report(world, "n1", device=device, **ADVICE)
    summary = summary_of(world)
    assert summary.items["faults"][0].text == f"{where}: io-error drain, bad sector; {STEPS}"
    assert summary.nodes == {state: 1} and summary.chips["free"] == 8 - marked
    [hold] = nodes.summarize(world.state()).holds
    assert hold.reason == f"io-error on disk/nvme0 is drain ({STEPS})"
    faulty = [each.notes for each in signs(world) if each.state == "error"]
    assert faulty == [["io-error drain on disk/nvme0"]] * marked


def test_outside_text_stays_text():
    world, hostile = World(), "\x1b[2J[red]\n'; reboot"
    texts = dict.fromkeys(["component", "description", "advice"], hostile)
    report(world, "n1", code="a b;c", closes_by="person", **texts)
    world.settle()
    for shown in (text_of(summary_of(world)), report_text(explained(world))):
        assert "\x1b" not in shown and "[red]" in shown and "\n'" not in shown
        assert "ftbus node release n1 --fault 'a b;c'" in shown


def test_a_source_that_cannot_read_is_shown_and_leaves_its_node_ready():
    world, failure = World(), catalog.node.SourceFailure(source="bmc", reason="no answer")
    world.publish(catalog.node.SOURCE_FAILED.draft(failure, node="n1", condition="bmc"), Role.AGENT)
    summary = summary_of(world)
    assert "the source bmc cannot read: no answer" in text_of(summary)
    assert summary.nodes == {"ready": 1} and not summary.items["faults"]


def test_a_drain_is_one_incident_that_ends_with_the_recovery():
    site = working(2)
    for job in (None, "on-n1"):
        report(site, "n1", job=job, **ADVICE)
    site.settle(HOUR)
    told = explained(site)
    assert told.incident.open and not told.others
    assert told.why_not == ["job on-n1: the job waits: it waits for room"]
    assert [each.command for each in told.undo] == ["ftbus node release n1 --fault io-error"]
    assert "disk/nvme0 has the impact drain, and it stays open until" in report_text(told)
    assert "Replace the disk." in report_text(told)
    mend(site, "n1")
    site.settle(HOUR)
    told = explained(site)
    steps = ["NODE_FAULT", "NODE_HELD", "JOB_EVACUATE", "JOB_RESCHEDULED", "NODE_RECOVERED"]
    assert list(dict.fromkeys(name for name in names(told) if name in steps)) == steps
    assert (told.incident.open, told.duration_s, told.undo) == (False, HOUR, [])
    assert told.chip_hours.out_of_service == pytest.approx(1, abs=0.02)
    report(site, "n1")
    assert len(explained(site).others) == 1, "the next spell is another incident"


def test_a_node_that_is_only_avoided_costs_nothing():
    world = World()
    report(world, "n1", impact="avoid")
    world.settle(HOUR)
    told = explained(world)
    assert told.chip_hours.out_of_service == 0
    assert told.why_not == [
        "n1: io-error (avoid) on disk/nvme0 only makes the scheduler prefer other nodes"
    ]


def test_an_outage_is_one_row_and_one_incident_and_its_nodes_are_ready():
    site = working(5)
    for node in site.nodes:
        report(site, node, SERVER, remedy="reboot")
        site.settle(0.1)
    site.settle(HOUR)
    summary, said = summary_of(site), "nfs:files1 fails on many nodes at once, so no node is"
    assert summary.items["outages"][0].text.startswith(f"5 nodes: {said}")
    assert summary.items["faults"][0].text.endswith("an outage explains it")
    assert summary.nodes == {"ready": 5} and signs(site)[0].state == "warning"
    told = explained(site, Subject(node="n5"))
    assert len(told.faults) == 5 and told.why_not[0].startswith(said) and not told.undo
    assert told.chip_hours.out_of_service == 0


async def test_explain_finds_the_outage_from_any_of_its_nodes():
    outage = catalog.outages.Outage(cause="nfs", since=0, detected=0)
    async with local_bus() as bus:
        await send(bus, node_fault("n7", shared="nfs"))
        await send(bus, catalog.outages.OUTAGE_DETECTED.draft(outage, condition="outage/nfs"))
        told = await fetch_report(bus, Subject(node="n7"))
    assert names(told) == ["NODE_FAULT", "OUTAGE_DETECTED"]
