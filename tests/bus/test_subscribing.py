import asyncio

import pytest

import ftbus
from ftbus import limits
from ftbus.broker.state import Retention
from ftbus.client.bus import broker_status
from tests.support.cluster import history
from tests.support.waiting import take, until


async def publish(bus, count, name="X", **fields):
    return await asyncio.gather(*(bus.publish("a.b.c", name, **fields) for _ in range(count)))


def seqs(events):
    return [event.seq for event in events]


async def test_reading_starts_now_at_the_first_at_a_seq_or_at_a_time(bus):
    sent = [await bus.publish("a.b.c", "X") for _ in range(3)]
    async with (
        bus.subscribe() as now,
        bus.subscribe(start="first") as first,
        bus.subscribe(start=2) as second,
        bus.subscribe(start=5) as future,
        bus.subscribe(start=sent[1].stored + (sent[2].stored - sent[1].stored) / 2) as since,
    ):
        await publish(bus, 2)
        starts = [(await anext(each)).seq for each in (now, first, second, future, since)]
    assert starts == [4, 1, 2, 5, 3]


@pytest.mark.parametrize(
    "wanted", ["job=B", "job=b|c", "node=n1,severity>=error", "name=y", "rank=1"]
)
async def test_replay_and_live_delivery_agree(bus, wanted):
    async with bus.subscribe(wanted) as events:
        await publish(bus, 600, job="a")
        matching = await publish(bus, 300, "Y", job="b", node="N1", severity="fatal", ranks=[1])
        await publish(bus, 10, job="a", node="n1")
        assert await take(events, 300) == matching == await history(bus, wanted)


async def test_a_replay_finds_a_rare_event_in_a_long_history_of_its_job(bus):
    await publish(bus, 4500, job="a")
    rare = await publish(bus, 1, "RARE", job="a")
    assert await history(bus, "job=a,name=RARE") == await history(bus, "name=RARE") == rare


async def test_a_subscription_resumes_across_a_restart_with_no_gap_or_repeat(broker, bus):
    async with bus.subscribe() as events:
        await publish(bus, 3)
        before = await take(events, 1)
        await broker.restart()
        async with broker.connect() as other:
            await publish(other, 3)
        assert seqs(before + await take(events, 5)) == [1, 2, 3, 4, 5, 6]


async def test_a_durable_subscriber_gets_again_what_it_did_not_acknowledge(broker, bus):
    async with bus.subscribe(durable="d") as events:
        await publish(bus, 4)
        one, _, three = await take(events, 3)
        await events.ack(three)
        await events.ack(one)
    await broker.restart()
    async with bus.subscribe(durable="d", start="now") as events:
        assert seqs(await take(events, 3)) == [2, 3, 4]


async def test_a_cursor_moves_past_what_its_filter_leaves_out(broker, bus):
    async with bus.subscribe("name=RARE", durable="d") as events:
        await publish(bus, 1, "RARE")
        await events.ack(await anext(events))
        await publish(bus, 2000)
    status, _ = await broker_status(bus)
    [subscriber] = status.subscribers
    assert (subscriber.name, subscriber.lag) == ("d", 0)
    await broker.restart()
    async with bus.subscribe("name=RARE", durable="d", follow=False) as events:
        assert [event async for event in events] == []


async def test_an_idle_cursor_moves_while_its_subscriber_is_connected(broker, bus):
    await broker.restart(timeout_s=2)
    async with bus.subscribe("name=RARE", durable="d"):
        await publish(bus, 50)
        await until(lambda: broker.state.cursors["operator", "d"].seq == 50)


async def test_one_copy_of_a_durable_subscriber_reads_and_another_takes_over(broker, bus):
    async with broker.connect() as other:
        standby = other.subscribe(durable="d")
        async with bus.subscribe(durable="d") as active:
            await standby.__aenter__()
            await publish(bus, 3)
            await active.ack((await take(active, 2))[0])
        assert seqs(await take(standby, 2)) == [2, 3]


async def test_a_stalled_subscriber_is_sent_little_delays_nobody_and_misses_nothing(broker, bus):
    payload = {"filler": "x" * 4000}
    async with broker.connect() as other, other.subscribe() as stalled, bus.subscribe() as lively:
        await publish(bus, 1000, payload=payload)
        assert seqs(await take(lively, 1000)) == list(range(1, 1001))
        await other.publish("a.b.c", "ROUND_TRIP")
        assert stalled._inbox_bytes < limits.CREDIT_BYTES + 5000
        assert seqs(await take(stalled, 1001)) == list(range(1, 1002))


async def test_retention_by_size_frees_little_more_than_it_must(broker, bus):
    await publish(bus, 30, payload={"filler": "x" * 50_000})
    await publish(bus, 1000)
    await broker.restart(retention=Retention(size_bytes=2**20), timeout_s=5)
    await until(lambda: broker.server.broker.replica.store.used_bytes() <= 2**20)
    assert 10 < broker.state.header.trimmed < 20


async def test_retention_by_size_keeps_conditions_and_tells_an_overtaken_cursor(broker, bus):
    await broker.restart(retention=Retention(size_bytes=2**20), timeout_s=5)
    async with bus.subscribe(durable="d"):
        fault = await bus.publish("a.b.c", "FAULT", condition="fault")
    await publish(bus, 400, payload={"filler": "x" * 8000})
    await until(lambda: broker.server.broker.replica.store.used_bytes() <= 2**20)
    await broker.restart()
    kept = await history(bus)
    assert 50 < len(kept) < 130
    async with bus.subscribe(durable="d") as events, bus.watch() as conditions:
        with pytest.raises(ftbus.EventsMissed, match=f"events 1 to {kept[0].seq - 1}"):
            await anext(events)
        assert await take(events, len(kept)) == kept
        assert list(conditions.open.values()) == [fault]


async def test_retention_by_age_empties_the_log_and_numbers_go_on(broker, bus):
    await broker.restart(retention=Retention(age_s=0.1), timeout_s=5)
    await publish(bus, 3)
    await until(lambda: broker.state.header.trimmed == 3)
    await broker.restart()
    assert await history(bus) == []
    assert (await bus.publish("a.b.c", "X")).seq == 4


async def test_too_many_subscriptions_are_refused_and_the_rest_go_on(bus):
    held = [await bus.subscribe().__aenter__() for _ in range(limits.STREAMS_PER_CLIENT)]
    with pytest.raises(ftbus.InvalidInput, match="at most 256 subscriptions"):
        await bus.watch().__aenter__()
    await publish(bus, 1)
    assert seqs(await take(held[-1])) == [1]


async def test_reading_after_the_connection_has_closed_raises_rather_than_hangs(broker):
    async with broker.connect() as bus:
        events = await bus.subscribe().__aenter__()
        reading = asyncio.create_task(anext(events))
    with pytest.raises(ftbus.BusError, match="closed"):
        await reading
