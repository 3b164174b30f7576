import asyncio

import pytest

import ftbus
from ftbus.events.filters import Filter
from tests.support.waiting import take, until


def summary(changes):
    return [(change.key.condition, change.event.name, change.ended) for change in changes]


async def test_a_watch_gives_what_is_open_and_then_each_change(bus):
    old = await bus.publish("a.b.c", "OLD", condition="one")
    await bus.publish("a.b.c", "PLAIN")
    async with bus.watch() as watch:
        assert dict(watch.open) == {old.key: old}
        await asyncio.gather(
            bus.publish("A.B.C", "NEW", condition="one"),
            bus.publish("a.b.c", "BRIEF", condition="two"),
            bus.publish("a.b.c", "OVER", condition="two", closes=True),
            bus.publish("a.b.c", "ELSEWHERE", condition="one", node="n1"),
        )
        assert [event.name for event in watch.open.values()] == ["NEW", "ELSEWHERE"]
        changes = await take(watch, 5)
    assert summary(changes) == [
        ("one", "OLD", False),
        ("one", "NEW", False),
        ("two", "BRIEF", False),
        ("two", "OVER", True),
        ("one", "ELSEWHERE", False),
    ]
    assert changes[1].previous == old


async def test_a_watch_sees_the_end_of_what_it_was_shown_whatever_ends_it(bus):
    async with bus.watch("name=FAULT,severity>=error,job=j") as watch:
        for condition in ("closed", "downgraded"):
            await bus.publish("a.b.c", "FAULT", "fatal", job="j", condition=condition)
        await bus.publish("a.b.c", "FAULT", "info", job="j", condition="never shown")
        await bus.publish("a.b.c", "GONE", condition="never shown", closes=True)
        await bus.publish("a.b.c", "GONE", condition="closed", closes=True)
        await bus.publish("a.b.c", "FAULT", "info", job="j", condition="downgraded")
        assert summary(await watch.changes())[2:] == [
            ("closed", "GONE", True),
            ("downgraded", "FAULT", True),
        ]
        assert not watch.open


async def test_a_watch_catches_up_on_what_changed_while_it_was_away(broker, bus):
    for condition in ("stays", "ends", "changes"):
        await bus.publish("a.b.c", "BEFORE", condition=condition)
    async with bus.watch() as watch:
        await watch.changes()
        await broker.stop()
        await until(lambda: not watch.current)
        async with broker.started_elsewhere() as other:
            await other.publish("a.b.c", "AFTER", condition="ends", closes=True)
            await other.publish("a.b.c", "AFTER", condition="changes")
        await broker.start()
        assert summary(await watch.changes()) == [
            ("ends", "BEFORE", True),
            ("changes", "AFTER", False),
        ]
        assert watch.current


async def test_a_snapshot_far_larger_than_the_credit_arrives_whole_while_it_changes(broker, bus):
    def publish_all(**fields):
        return asyncio.gather(
            *(bus.publish("a.b.c", "X", condition=str(n), **fields) for n in range(600))
        )

    await publish_all(payload={"filler": "x" * 3000})
    async with broker.connect() as other:
        replacing = publish_all(payload={"filler": "y" * 3000})
        async with other.watch() as watch:
            assert len(watch.open) == 600
            latest = {event.key: event for event in await replacing}
            await until(lambda: watch.open == latest)
            await publish_all(closes=True)
            await until(lambda: not watch.open)


async def test_a_publish_can_say_what_it_expects_to_replace(bus):
    first = await bus.publish("a.b.c", "X", condition="c", expect="absent")
    with pytest.raises(ftbus.Conflict, match="held open by event 1"):
        await bus.publish("a.b.c", "X", condition="c", expect="absent")
    second = await bus.publish("a.b.c", "X", condition="c", expect=first)
    with pytest.raises(ftbus.Conflict):
        await bus.publish("a.b.c", "X", condition="c", closes=True, expect=first)
    await bus.publish("a.b.c", "X", condition="c", closes=True, expect=second)
    with pytest.raises(ftbus.Conflict, match="is not open"):
        await bus.publish("a.b.c", "X", condition="c", expect=second)


async def test_a_lease_has_one_holder_and_fences_the_one_before(broker, bus):
    async with broker.connect() as rival:
        taking = rival.lease("leader")
        async with bus.lease("leader") as old:
            waiting = asyncio.create_task(asyncio.wait_for(_hold_and_publish(rival, taking), 60))
            for _ in range(5):
                await bus.publish("a.b.c", "OLD", lease=old)
            assert not waiting.done()
        new, event = await waiting
        assert new.fence > old.fence
        assert event.seq == 6
        with pytest.raises(ftbus.LeaseLost):
            await bus.publish("a.b.c", "STALE", lease=old)


async def _hold_and_publish(bus, taking):
    async with taking as lease:
        return lease, await bus.publish("a.b.c", "NEW", lease=lease)


async def test_a_lease_outlives_a_quick_restart(broker, bus):
    async with bus.lease("leader", ttl=600) as lease:
        await broker.restart()
        assert (await bus.publish("a.b.c", "X", lease=lease)).seq == 1


async def test_a_holder_that_cannot_renew_is_stopped(broker, bus):
    with pytest.raises(ftbus.LeaseLost, match="could not be renewed"):
        async with bus.lease("leader", ttl=1):
            stopping = asyncio.create_task(broker.stop())
            await asyncio.Event().wait()
    await stopping
    await broker.start()
    async with bus.lease("leader") as lease:
        await bus.publish("a.b.c", "X", lease=lease)


async def test_a_watch_of_one_kind_does_not_look_at_a_jobs_other_conditions(bus, monkeypatch):
    """At an evacuation's deadline every rank asks for the order, among the bindings of all."""
    await bus.send_batch(
        ftbus.Draft("site.a.b", "BOUND", job="j", node=f"n{rank}", condition="rank")
        for rank in range(200)
    )
    order = await bus.publish("site.a.b", "ORDER", job="j", condition="order")
    looked_at, matches = [], Filter.matches
    monkeypatch.setattr(Filter, "matches", lambda f, e: looked_at.append(e) or matches(f, e))
    async with bus.watch(f"job=j,name=ORDER,id={order.id}") as watch:
        assert list(watch.open.values()) == [order]
    async with bus.watch("job=j,name=BOUND,node=n7|N8") as watch:
        assert [each.node for each in watch.open.values()] == ["n7", "n8"]
    assert len(looked_at) == 3
