import json
import subprocess

import pytest
import yaml
from prometheus_client import CollectorRegistry, generate_latest

import ftbus
from ftbus import catalog
from ftbus.broker.memory import MemoryBus
from ftbus.broker.metrics import MOST_SUBSCRIBERS
from ftbus.events.event import Role
from ftbus_agents.control import metrics as control_metrics
from ftbus_agents.repair.metrics import ResetMetrics
from ftbus_agents.scheduler.metrics import JobMetrics
from tests.console.rig import node_fault
from tests.deploy.probes import METRICS, samples, scrape
from tests.support.needs import ROOT, program
from tests.support.waiting import until

npu, resets, scheduling = catalog.npu, catalog.resets, catalog.scheduling


def fault(device=0, level="RestartNPU", **fields):
    return npu.NPU_FAULT.draft(npu.Fault(device=device, code="80E18005", level=level), **fields)


async def test_the_broker_counts_faults_by_chip_and_holds_by_node(cluster):
    broker = cluster.broker(*METRICS)
    hold, pause = scheduling.Hold(reason="test"), catalog.bus.Pause()
    async with cluster.connect() as bus:
        for draft in (
            fault(node="n1", job="a", condition="fault/0/a"),
            fault(node="n1", job="b", condition="fault/0/b"),
            fault(node="n2", condition="fault/0"),
            fault(1, "SubHealthFault", node="n2", condition="fault/1"),
            scheduling.NODE_HELD.draft(hold, node="n1", condition="hold/one"),
            scheduling.NODE_HELD.draft(hold, node="n1", condition="hold/two"),
        ):
            await bus.send(draft)
        trip = catalog.bus.AUTOMATION_PAUSED.draft(pause, condition=catalog.bus.BREAKER_PAUSE)
        tripped = await bus.send(trip)

        seen = scrape(broker)
        levels = ("RestartNPU", "SubHealthFault", "SeparateNPU")
        assert [seen["ftbus_open_faults", level] for level in levels] == [2, 1, 0]
        assert (seen["ftbus_held_nodes"], seen["ftbus_events_total"]) == (1, tripped.seq)
        assert [seen["ftbus_automation_paused", by] for by in ("breaker", "operator")] == [1, 0]

        await bus.send(catalog.bus.AUTOMATION_RESUMED.closing(tripped, catalog.Note()))
        assert scrape(broker)["ftbus_automation_paused", "breaker"] == 0


async def test_the_broker_counts_the_faults_of_nodes_apart_from_those_of_chips(cluster):
    broker = cluster.broker(*METRICS)
    failure = catalog.node.SourceFailure(source="bmc", reason="no answer")
    async with cluster.connect() as bus:
        for draft in (
            node_fault("n1", job="a"),
            node_fault("n1", job="b"),
            node_fault("n1", component="disk/nvme1"),
            node_fault("n2", "avoid", device=0),
            catalog.node.SOURCE_FAILED.draft(failure, node="n2", condition="bmc"),
        ):
            await bus.send(draft)
        seen = scrape(broker)
    assert [seen["ftbus_open_node_faults", each] for each in ("drain", "avoid", "abort")] == [
        2,
        1,
        0,
    ]
    assert (seen["ftbus_nodes_with_failed_source"], seen["ftbus_open_outages"]) == (1, 0)
    assert not any(seen["ftbus_open_faults", level] for level in npu.Level)


async def test_each_page_has_a_series_and_a_node_in_maintenance_is_not_lost(cluster):
    broker = cluster.broker(*METRICS, "--client-timeout", "1s")
    page, hold = catalog.bus.Page(reason="test"), scheduling.Hold(reason="fans", maintenance=True)
    async with cluster.agent_here("n1"), cluster.agent_here("n2"):
        await cluster.ready("n1", "n2")
    async with cluster.connect() as bus:
        drafts = (catalog.bus.OPERATOR_NEEDED.draft(page, node="n1", condition=c) for c in "ab")
        pages = [await bus.send(draft) for draft in drafts]
        await until(lambda: scrape(broker)["ftbus_lost_nodes"] == 2)
        await bus.send(scheduling.NODE_HELD.draft(hold, node="n2", condition="hold/operator"))
    seen = scrape(broker)
    assert all(any({"ftbus_incident", str(each.seq)} <= {*key} for key in seen) for each in pages)
    assert (seen["ftbus_lost_nodes"], seen["ftbus_node_in_maintenance", "n2"]) == (1, 1)
    assert [key[1] for key in seen if key[0] == "ftbus_node_lost"] == ["n1"]
    silent = json.loads(cluster.run("status", "--json").stdout)["silent"]
    assert [each["node"] for each in silent] == ["n1"]


async def test_lag_is_shown_for_the_furthest_behind_and_never_for_local_users(cluster):
    broker, odd_name = cluster.broker(*METRICS), 'pager "\\{'

    def lags():
        found = scrape(broker).items()
        return {key[1:]: lag for key, lag in found if key[0] == "ftbus_subscriber_lag_events"}

    async with cluster.agent_here("n1"), cluster.connect() as bus:
        await cluster.ready("n1")
        async with ftbus.connect(cluster.node_url("n1")) as local, local.subscribe(durable="mine"):
            pass
        async with bus.subscribe(durable=odd_name):
            pass
        before = lags()["operator", odd_name]
        for _ in range(3):
            await bus.publish("site.test.lag", "TICK")
        await until(lambda: lags() == {("operator", odd_name): before + 3})
        for number in range(MOST_SUBSCRIBERS):
            async with bus.subscribe(durable=f"copy{number}"):
                pass
        assert len(lags()) == MOST_SUBSCRIBERS
        assert ("operator", odd_name) in lags()


class Timeline:
    def __init__(self, reactions):
        self._bus, self._registry = MemoryBus(), CollectorRegistry()
        self._reactions = reactions(self._registry)

    def at(self, time, draft, role=Role.CONTROLLER):
        self._reactions.hear(event := self._bus.publish(draft, time, role))
        return event.id

    def __getitem__(self, key):
        return samples(generate_latest(self._registry).decode())[key]

    def count_and_sum(self, until):
        return tuple(self[f"ftbus_fault_to_{until}_seconds_{part}"] for part in ("count", "sum"))


def abort(cause):
    return catalog.ranks.FTB_MPI_PROCS_ABORTED.draft(catalog.Note(), job="a", cause=cause)


def test_aborts_and_moves_are_timed_from_the_fault_that_they_go_back_to():
    line, move = Timeline(JobMetrics), scheduling.Move(reason="", why="fault")
    hit = line.at(100, fault(node="n1", job="a"), Role.AGENT)
    first = line.at(101, abort(hit))
    line.at(103, abort(first))
    line.at(104, abort(None))
    moving = line.at(105, scheduling.JOB_MOVING.draft(move, job="a", cause=hit))
    line.at(110, scheduling.JOB_RESCHEDULED.draft(move, job="a", cause=moving))
    line.at(120, scheduling.JOB_RESCHEDULED.draft(move, job="b", cause="an evacuation"))
    assert line.count_and_sum("abort") == (2, 4)
    assert line.count_and_sum("reschedule") == (1, 10)


def test_a_fault_is_remembered_while_it_is_answered_and_not_for_ever(monkeypatch):
    monkeypatch.setattr(control_metrics, "REMEMBERED", 3)
    line = Timeline(JobMetrics)
    old, hit = (line.at(100, fault(node="n1"), Role.AGENT) for _ in range(2))
    for cause in (*[hit] * 10, old):
        line.at(101, abort(cause))
    assert line.count_and_sum("abort") == (10, 10)


def test_only_a_reset_that_mends_is_timed_and_from_its_oldest_fault():
    line = Timeline(ResetMetrics)
    faults = [resets.Target(device=0, code="A", since=since) for since in (90, 40)]
    order = resets.ResetOrder(devices=(0,), faults=faults, start_by=0, deadline=0)
    for time, kind in ((100, resets.RESET_REFUSED), (200, resets.RESET_DONE)):
        ordered = line.at(time, resets.RESET_ORDERED.draft(order, node="n1"))
        result = resets.ResetResult(order=ordered, devices=(0,))
        line.at(time + 5, kind.draft(result, node="n1", cause=ordered), Role.AGENT)
    assert line.count_and_sum("reset") == (1, 165)
    assert [line["ftbus_resets_total", each] for each in ("done", "failed", "refused")] == [1, 0, 1]


@pytest.mark.parametrize("arguments", ["check rules alerts.yaml", "test rules alerts-test.yaml"])
def test_promtool_passes_the_alerts(arguments):
    command = [program("promtool"), *arguments.split()]
    done = subprocess.run(command, cwd=ROOT / "deploy/prometheus", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_is_tested_and_documented():
    rules = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())
    for name in (rule["alert"] for group in rules["groups"] for rule in group["rules"]):
        assert f"alertname: {name}\n" in (ROOT / "deploy/prometheus/alerts-test.yaml").read_text()
        assert f"`{name}`" in (ROOT / "docs/reference/metrics.md").read_text()
