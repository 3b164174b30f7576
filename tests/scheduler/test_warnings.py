"""Agents and nodes whose names do not match."""

from dataclasses import replace

import pytest

from ftbus import catalog
from ftbus_agents.console.operator.nodes import summarize
from ftbus_agents.scheduler.core.cluster import Cluster, Host
from tests.scheduler.test_core import Managed

scheduling = catalog.scheduling


def warnings(world):
    return {each.node: each.payload["reason"] for each in world.open(scheduling.SCHEDULER_WARNING)}


def misnamed(**settings):
    world = Managed(**settings)
    world.hosts["10.0.0.7"] = Host()
    world.node("worker7")
    world.settle()
    return world


@pytest.mark.parametrize(("settings", "pages"), [({}, 1), ({"act": False}, 0), ({"only": "n1"}, 0)])
def test_both_names_are_reported_and_a_fault_pages_once_where_the_scheduler_acts(settings, pages):
    world = misnamed(**settings)
    assert "has no node worker7" in warnings(world)["worker7"]
    assert warnings(world)[None].endswith("nodes: 10.0.0.7")
    assert not world.said("OPERATOR_NEEDED")
    world.fault("worker7")
    world.settle(600)
    world.restart()
    world.fault("worker7", device=1)
    world.settle(600)
    assert (len(world.said("OPERATOR_NEEDED")), len(world.said("SCHEDULER_WARNING"))) == (pages, 2)

    world.lose("worker7")
    world.node("10.0.0.7")
    world.settle()
    assert warnings(world) == {} and not world.open(catalog.bus.OPERATOR_NEEDED)


def test_a_reset_says_what_it_waits_for():
    world = misnamed()
    world.run(unmanaged=True)
    for node in ("worker7", "n1", "n2"):
        world.request_reset(node)
    world.settle()

    def listed(node):
        summary = summarize(world.fleet.nodes[node])
        return summary.state, next(each.reason for each in summary.holds if each.kind == "reset")

    assert listed("worker7") == ("unmanaged", warnings(world)["worker7"])
    assert listed("n1") == ("resetting", "it waits for the group to be drained")
    assert listed("n2")[1] == "the group is drained, and it waits for the reset controller"


def test_nodes_without_chips_or_power_need_no_agent_and_a_fleet_is_one_short_warning():
    world = Managed()
    fleet = {f"rack{number}-a": Host() for number in range(3000)}
    view = Cluster({"n1": Host(), "login": Host()}, switched_off=frozenset({"n2"}))
    assert world.core.decide(world.fleet, view, world.now).drafts == []
    view = replace(view, hosts={**view.hosts, **fleet}, with_chips=frozenset({"n1", *fleet}))
    [warning] = world.core.decide(world.fleet, view, world.now).drafts
    assert "3,000 of" in warning.payload["reason"] and len(warning.payload["reason"]) < 300
