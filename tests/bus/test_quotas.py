"""A local user's quota of conditions, which a job of many nodes needs to grow."""

import pytest

import ftbus
from ftbus import limits
from ftbus.access import Principal
from ftbus.broker import records, requests
from ftbus.broker.memory import MemoryBus
from ftbus.events.event import Role
from tests.support.cluster import history
from tests.support.waiting import until
from tests.workload.large_job import Rank, nodes_without_chips, running
from tests.workload.rig import broker_here


@pytest.fixture(autouse=True)
def small_quota(monkeypatch):
    monkeypatch.setattr(limits, "CONDITIONS_PER_USER", 10)
    monkeypatch.setattr(limits, "CONDITIONS_PER_USER_NODE", 4)


def open_on(bus, node, count):
    for _ in range(count):
        draft = ftbus.Draft("a.b.c", "X", node=node, condition=str(len(bus.events)))
        bus.publish(draft, 1, Role.LOCAL)


def test_the_quota_grows_with_the_nodes_only_once_the_log_says_so():
    bus = MemoryBus()
    open_on(bus, "n1", 5), open_on(bus, "n2", 5)
    with pytest.raises(ftbus.InvalidInput, match="may keep 10 conditions"):
        open_on(bus, "n3", 1)  # as a released broker of the same cluster decides
    bus.apply(records.GrowQuotas(), 1)
    open_on(bus, "n3", 12)
    with pytest.raises(ftbus.InvalidInput, match="may keep 22 conditions"):
        open_on(bus, "n1", 1)


def test_the_log_says_so_again_wherever_a_released_broker_would_decide_otherwise(monkeypatch):
    """One that starts from a snapshot, or after a downgrade, has not met the first record."""

    def says_so():
        return requests.needs_growing_quota(Principal(Role.LOCAL, "local", "n1"), bus.state)

    bus = MemoryBus()
    open_on(bus, "n1", 9)
    assert not says_so()
    bus.apply(records.GrowQuotas(), 1)
    assert says_so()

    bus = MemoryBus()
    bus.apply(records.GrowQuotas(), 1)
    open_on(bus, "n1", 2)
    assert not says_so()
    monkeypatch.setattr(limits, "CONDITION_BYTES_PER_USER", bus.state.conditions.bytes_of.total())
    assert says_so()


async def test_a_job_binds_more_ranks_than_the_fixed_quota(cluster):
    names = [f"n{at}" for at in range(6)]
    async with broker_here(cluster), nodes_without_chips(cluster, names), cluster.connect() as bus:
        members = [Rank(cluster, names[at // 3], "1", at, 18) for at in range(18)]

        async def bound(count):
            return len(await history(bus, "name=RANK_BOUND")) == count

        async with running(members[:9]):
            await until(lambda: bound(9))
            async with running(members[9:]):
                await until(lambda: bound(18))
