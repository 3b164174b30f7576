"""`send_batch`: each event of a batch has the outcome that `send` would have given it."""

import asyncio
import gc
import inspect
import weakref

import pytest

import ftbus
from ftbus import limits
from ftbus.cli.publish import _publish_all
from tests.support.cluster import history
from tests.support.waiting import until

MANY = 2 * limits.WINDOW_EVENTS + 100


def drafts(count):
    return [ftbus.Draft("a.b.c", "X", payload={"n": number}) for number in range(count)]


async def failure_of(sending):
    with pytest.raises(ftbus.BatchFailed) as caught:
        await sending
    return caught.value


async def test_a_batch_is_stored_in_order_and_returned_as_subscribers_get_it(bus):
    assert await bus.send_batch([]) == []
    bus.publish_nowait("a.b.c", "FIRST")
    events = await bus.send_batch(iter(drafts(MANY)))
    assert [each.payload["n"] for each in events] == list(range(MANY))
    assert (await history(bus))[1:] == events


async def test_an_event_that_is_bad_or_refused_fails_alone(bus):
    opening = ftbus.Draft("a.b.c", "OPEN", condition="c", expect="absent")
    batch = [opening, ftbus.Draft("no space", "X"), opening, ftbus.Draft("a.b.c", "LAST")]
    failure = await failure_of(bus.send_batch(batch))
    kinds = [ftbus.Event, ftbus.InvalidInput, ftbus.Conflict, ftbus.Event]
    assert [*map(type, failure.outcomes)] == kinds
    assert str(failure).startswith("2 of 4 events failed; drafts[1]: bad event: space must be")
    assert await history(bus) == failure.outcomes[::3]
    only_bad = await failure_of(bus.send_batch(batch[1:2]))
    assert [*map(type, only_bad.outcomes)] == [ftbus.InvalidInput]


async def test_results_do_not_change_with_what_the_caller_gave(bus):
    ranks, payload = [1], {"a": 1}
    sent = await bus.send_batch([ftbus.Draft("a.b.c", "X", "ERROR", ranks=ranks, payload=payload)])
    sent.append(await bus.publish("a.b.c", "X", ranks=ranks, payload=payload))
    ranks[0] = payload["a"] = 2
    assert sent == await history(bus)


async def test_neither_results_nor_errors_keep_their_events_in_memory_for_ever(bus):
    class Marked(dict):
        pass

    async def publish():
        payload = Marked(a=1)
        batch = [ftbus.Draft("a.b.c", "X", payload=payload), ftbus.Draft("no space", "X")]
        await failure_of(bus.send_batch(batch))
        return weakref.ref(payload), weakref.ref(await bus.publish("a.b.c", "X"))

    references = await asyncio.create_task(publish())
    await asyncio.sleep(0)
    gc.collect()
    assert [each() for each in references] == [None, None]


async def test_nothing_is_sent_unless_all_are_drafts(bus):
    with pytest.raises(ftbus.InvalidInput, match="each of the drafts"):
        await bus.send_batch([*drafts(MANY), {"name": "X"}])
    assert (await bus.publish("a.b.c", "X")).seq == 1


async def test_a_lease_fences_every_event(bus):
    async with bus.lease("l") as lease:
        assert len(await bus.send_batch(drafts(3), lease=lease)) == 3
    failure = await failure_of(bus.send_batch(drafts(3), lease=lease))
    assert [*map(type, failure.outcomes)] == [ftbus.LeaseLost] * 3


async def test_a_restart_in_the_middle_neither_loses_nor_doubles(broker, bus):
    sending = asyncio.create_task(bus.send_batch(drafts(3 * MANY), timeout=None))
    while not broker.state.header.head:
        await asyncio.sleep(0)
    assert broker.state.header.head < 3 * MANY
    await broker.restart()
    assert await sending == await history(bus)


async def test_at_the_time_out_what_was_sent_is_unknown_and_the_rest_is_never_sent(broker, bus):
    router = (
        broker.server._term._router if hasattr(broker.server, "_term") else broker.server._router
    )
    gate, router.gate = router.gate, lambda: False
    failure = await failure_of(bus.send_batch(drafts(MANY), timeout=0.05))
    sent = sum(isinstance(each, ftbus.OutcomeUnknown) for each in failure.outcomes)
    assert 0 < sent <= limits.WINDOW_EVENTS
    assert [*map(type, failure.outcomes[sent:])] == [ftbus.Unreachable] * (MANY - sent)
    router.gate = gate
    router.recheck()
    await bus.publish("a.b.c", "X", payload={"n": sent})
    assert [each.payload["n"] for each in await history(bus)] == list(range(sent + 1))


async def test_a_batch_that_is_cancelled_while_the_bus_is_away_is_never_sent(broker, bus):
    await broker.stop()
    await until(lambda: not bus.connected)
    sending = asyncio.create_task(bus.send_batch(drafts(MANY)))
    for _ in range(3):
        await asyncio.sleep(0)
    sending.cancel()
    await broker.start()
    assert (await bus.publish("a.b.c", "X", timeout=None)).seq == 1


@pytest.mark.parametrize("broker", ["embedded"], indirect=True)  # in a cluster it stops serving
async def test_on_a_full_disk_every_event_is_refused_and_none_is_stored_later(
    broker, bus, monkeypatch
):
    def refuse(*_):
        raise ftbus.StoreFull("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(broker.server.broker.replica.store, "commit", refuse)
        failure = await failure_of(bus.send_batch(drafts(MANY)))
    assert [*map(type, failure.outcomes)] == [ftbus.StoreFull] * MANY
    bus.publish_nowait("a.b.c", "LATER")  # it is tried again until there is room
    assert [each.name for each in await until(lambda: history(bus))] == ["LATER"]


async def test_a_file_stops_after_the_window_with_a_refusal_and_names_its_line(broker, bus):
    lines = {f"line {number}": each for number, each in enumerate(drafts(MANY), 1)}
    lines["line 2"] = lines["line 1030"] = ftbus.Draft("a.b.c", "X", condition="c", expect="absent")
    said = "line 1030: .* Up to line 2048, 2047 events were stored and 1 were refused"
    with pytest.raises(ftbus.Conflict, match=said):
        await _publish_all(broker.url, None, lines)
    assert broker.state.header.head == 2047


async def test_a_blocking_bus_sends_batches_too(broker, bus):
    def send():
        with ftbus.connect_blocking(broker.url, timeout=60) as blocking:
            return blocking.send_batch(drafts(3))

    assert await asyncio.to_thread(send) == await history(bus)


def test_publishing_calls_are_real_coroutine_functions_as_tasks_and_mocks_need():
    for call in (ftbus.Bus.publish, ftbus.Bus.send, ftbus.Bus.send_batch):
        assert inspect.iscoroutinefunction(call)
