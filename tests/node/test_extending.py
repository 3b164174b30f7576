"""A new source or remedy is one class, and one line that registers it.

The two toys here use only the interfaces of `sources/reporter.py` and `remedies/executor.py`.
"""

import asyncio
import shutil

import pytest

from ftbus import catalog
from ftbus.client.connection import Connection
from ftbus.events.catalog import Kind, Note, Payload
from ftbus.events.catalog.kind import DAEMONS
from ftbus.events.event import Severity
from ftbus.wire import events as wire
from ftbus.wire import messages
from ftbus_agents.node.daemon import NodeAgent
from ftbus_agents.node.remedies.record import OrderKinds
from ftbus_agents.node.sources.reporter import Finding
from tests.support.cluster import first, history
from tests.support.waiting import until


class SpinResult(Payload):
    order: str
    reason: str


def kind(name, payload=Note):
    return Kind("site.toy.fan", name, Severity.WARNING, payload, DAEMONS, "")


FAN_STOPPED, FAN_TURNING, FAN_SUPERSEDED = map(kind, ("STOPPED", "TURNING", "SUPERSEDED"))
SPIN_ORDERED, SPIN_ENDED = kind("SPIN_ORDERED"), kind("SPIN_ENDED", SpinResult)


class FanSource:
    """The fan that cools chips 2 and 3 stands still while a file exists."""

    def __init__(self, path, reporter):
        self.path, self.reporter = path, reporter

    async def run(self):
        while True:
            if self.path.exists():
                draft = FAN_STOPPED.draft(Note(reason="0 rpm"))
                self.reporter.report(Finding("fan", draft, [2, 3], FAN_SUPERSEDED))
            else:
                self.reporter.clear("fan", FAN_TURNING, Note())
            await asyncio.sleep(0.02)

    def close_stray(self, event):
        turning = FAN_STOPPED.matches(event) and not self.path.exists()
        return FAN_TURNING.closing(event, Note()) if turning else None


class SpinHandler:
    """Spins the fan by hand, which adds a line to a file. After an order to "die", it stops."""

    name, note, kinds = "spin", "spins", OrderKinds(SPIN_ORDERED, [SPIN_ENDED])

    def __init__(self, path):
        self.path = path

    async def carry_out(self, taken, begin):
        if refusal := begin():
            return SPIN_ENDED.draft(SpinResult(order=taken.order_id, reason=refusal))
        with self.path.open("a") as file:
            print(taken.order.reason, file=file)
        if taken.order.reason == "die":
            raise asyncio.CancelledError  # as if the agent had died here
        return SPIN_ENDED.draft(SpinResult(order=taken.order_id, reason="spun"))

    async def resume(self, taken):
        reason = f"found after {taken.order.reason}"
        return SPIN_ENDED.draft(SpinResult(order=taken.order_id, reason=reason))


class AgentWithToys(NodeAgent):
    def make_sources(self):
        return [
            *super().make_sources(),
            FanSource(self.settings.data.parent / "fan", self.reporter),
        ]

    def make_remedies(self):
        return [*super().make_remedies(), SpinHandler(self.settings.data.parent / "spins")]


def agent(cluster):
    return cluster.agent_here("n1", agent_class=AgentWithToys)


@pytest.fixture
async def bus(cluster):
    cluster.broker()
    async with cluster.connect() as bus:
        yield bus


@pytest.fixture
async def stopped(bus):
    async with bus.watch("name=STOPPED") as watch:
        yield lambda: list(watch.open.values())


async def test_a_new_sources_finding_reaches_a_rank_while_there_is_no_broker(cluster):
    rank, hits = Connection(cluster.node_url("n1")), []
    rank.by_type[messages.RankHit] = lambda hit: hits.append(wire.decode(hit.event))
    async with agent(cluster), rank.running():
        await until(lambda: rank.node)
        await rank.ask_node(messages.BindRequest(job="llama", attempt="2", rank=5, devices=[3]))
        (cluster.folder / "fan").touch()
        [hit] = await until(lambda: hits)
    assert (hit.name, hit.job, hit.attempt, hit.ranks) == ("STOPPED", "llama", "2", (5,))
    assert hit.condition == "fault/fan/llama/2"


async def test_a_new_sources_finding_is_restated_until_it_clears(cluster, bus, stopped):
    (fan := cluster.folder / "fan").touch()
    async with agent(cluster):
        [fault] = await until(stopped)
        await bus.send(FAN_TURNING.closing(fault, Note()))
        await until(lambda: [each for each in stopped() if each.id != fault.id])
        fan.unlink()
        await until(lambda: not stopped())
    assert len(await history(bus, "name=STOPPED")) == 2


@pytest.mark.parametrize("wiped", [False, True], ids=["restarted", "wiped"])
async def test_a_finding_that_cleared_while_the_agent_was_away_is_closed(
    cluster, bus, stopped, wiped
):
    (fan := cluster.folder / "fan").touch()
    async with agent(cluster):
        [fault] = await until(stopped)
    fan.unlink()
    if wiped:
        shutil.rmtree(cluster.folder / "n1")
    async with agent(cluster):
        assert (await first(bus, "name=TURNING")).cause == fault.id


async def test_a_new_remedy_acts_once_for_each_order_through_a_restart(cluster, bus, monkeypatch):
    for each in (SPIN_ORDERED, SPIN_ENDED):  # real events are listed in the catalog
        monkeypatch.setitem(catalog.KINDS, each.name, each)

    async def order(reason):
        return await bus.send(SPIN_ORDERED.draft(Note(reason=reason), node="n1", condition=reason))

    async def answer(order):
        return (await first(bus, f"name=SPIN_ENDED,cause={order.id}")).payload["reason"]

    spins = cluster.folder / "spins"
    async with agent(cluster):
        assert await answer(await order("early")) == "spun"
        interrupted = await order("die")
        await until(lambda: "die" in spins.read_text())
    async with agent(cluster):
        assert await answer(interrupted) == "found after die"
        assert await answer(await order("late")) == "spun"
    assert spins.read_text().split() == ["early", "die", "late"]
    assert len(await history(bus, "name=SPIN_ENDED")) == 3
