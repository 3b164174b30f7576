import asyncio
import signal

import msgpack
import pytest

from ftbus.broker import records
from ftbus.broker.core import Broker
from ftbus.broker.replica import Replica
from ftbus.broker.session import PeerIdentity
from ftbus.broker.store import Store
from tests.support.cluster import first
from tests.support.waiting import until


class Clocked:
    """A broker on a virtual clock, with a time-out of 20 s."""

    def __init__(self, path):
        self.store, self.now = Store(path), 0
        self.restart()
        self.broker.replica.propose(records.Begin("log", "", ""))

    def restart(self):
        self.broker = Broker(Replica(self.store, "b"), lambda _: PeerIdentity(trusted_user="u"), 20)

    def hear(self, node):
        self.broker.uptime = self.now
        hello = {"t": "hello", "protocol": 1, "instance": node, "role": "agent", "node": node}
        self.broker.receive(node, msgpack.packb([hello]))

    def run(self, seconds):
        """Returns the nodes that are lost afterwards."""
        for _ in range(seconds):
            self.now += 1
            self.broker.wall = self.broker.uptime = self.now
            self.broker.tick()
            if entries := self.broker.replica.take_proposals(self.now):
                self.broker.commit(entries)
        return {key.node for key in self.broker.replica.state.conditions}


@pytest.fixture
def clocked(tmp_path):
    clocked = Clocked(tmp_path / "store.db")
    clocked.run(1)
    clocked.hear("n1")
    clocked.hear("n2")
    return clocked


def test_only_a_full_time_out_of_silence_loses_a_node(clocked):
    assert clocked.run(15) == set()
    clocked.hear("n2")
    assert clocked.run(5) == set()
    assert clocked.run(1) == {"n1"}
    clocked.hear("n1")
    assert clocked.run(1) == set()


@pytest.mark.parametrize("restarts", [False, True], ids=["stall", "restart"])
def test_the_brokers_own_absence_never_looks_like_lost_nodes(clocked, restarts):
    clocked.run(15)
    clocked.now += 3600
    if restarts:
        clocked.restart()
    assert clocked.run(19) == set()
    clocked.hear("n2")
    assert clocked.run(5) == {"n1"}


def test_the_buss_time_goes_on_after_the_hosts_clock_steps_back(clocked):
    clocked.broker.set_time(wall=5000, uptime=10)
    clocked.broker.set_time(wall=1020, uptime=30)
    assert clocked.broker.wall == 5018
    clocked.broker.set_time(wall=51_020, uptime=50_030)
    assert clocked.broker.wall == 51_020


async def test_a_stopped_agent_is_lost_and_comes_back(cluster):
    cluster.broker("--client-timeout", "2s")
    agent = cluster.agent("n1")
    await cluster.ready("n1")
    async with cluster.connect() as bus:
        agent.send_signal(signal.SIGSTOP)
        lost = await first(bus, "name=CLIENT_LOST")
        agent.send_signal(signal.SIGCONT)
        back = await first(bus, "name=CLIENT_BACK")
    assert (lost.node, lost.role, back.key, back.closes) == ("n1", "broker", lost.key, True)


@pytest.mark.parametrize("stopped", [True, False], ids=["stopped", "still running"])
async def test_a_forgotten_node_is_lost_only_if_its_agent_has_been_heard_since(cluster, stopped):
    broker = cluster.broker("--client-timeout", "4s")
    forgotten, witness = cluster.agent("n1"), cluster.agent("n2")
    await cluster.ready("n1", "n2")
    async with cluster.connect() as bus, bus.watch("node=n1") as n1:
        if stopped:
            forgotten.stop()
        await asyncio.to_thread(cluster.run, "node", "forget", "n1")
        if not stopped:
            await cluster.ready("n1")
            forgotten.stop()
        broker.stop()
        broker.start()
        witness.stop()  # it falls silent last, so by its loss every other has been judged
        await first(bus, "name=CLIENT_LOST,node=n2")
        await until(lambda: n1.current)
        assert ("CLIENT_LOST" in [each.name for each in n1.open.values()]) == (not stopped)


def test_a_fleet_that_is_still_connecting_again_is_not_lost(clocked):
    fleet = [f"m{number}" for number in range(1000)]
    for node in fleet:
        clocked.hear(node)
    clocked.run(1)
    clocked.restart()
    clocked.run(1)
    clocked.hear("n2")
    for second in range(25):  # 40 a second, so they need longer than the time-out
        for node in fleet[40 * second :][:120] if second % 3 == 0 else ():  # in fits and starts
            clocked.hear(node)
        lost = clocked.run(1)
        assert not lost & {"n1", *fleet[40 * second :]}
    assert "n2" in lost  # it had been heard, so its silence is its own
    assert "n1" in clocked.run(5)
