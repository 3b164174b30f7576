"""A wrong argument to any public call is named at once, and the connection is none the worse."""

import asyncio
import inspect
from datetime import UTC, datetime, time, timedelta
from fractions import Fraction

import pytest

import ftbus
import ftbus.testing
from ftbus.client.bus import connection_of
from tests.support.arguments import check_refusals
from tests.support.waiting import PATIENCE_S

EVENT = {"space": "a.b.c", "name": "X"}
AS_TEXT = timedelta(seconds=5)  # like a UUID or a date, it has a standard text, which is taken
NO_SUCH_FILE = "\udcff"
NUMBERS = [1.5, -1, 7]
FIELDS = {
    **dict.fromkeys(["space", "severity"], ()),
    "name": [AS_TEXT],
    "expect": [None],
    **dict.fromkeys(["node", "job", "attempt", "condition", "cause"], (None, AS_TEXT)),
    "ranks": [None],
    "payload": [None],
    "closes": [None],
}


@pytest.fixture
async def bus():
    """A bus that must still have its first session when the test ends."""
    async with ftbus.testing.local_bus() as bus:
        session = connection_of(bus).welcome
        yield bus
        await bus.publish("a.b.c", "LAST")
        assert connection_of(bus).welcome is session


async def enter(manager):
    async with manager:
        pass


def in_thread(function):
    return lambda **arguments: asyncio.to_thread(function, **arguments)


def covers(function, arguments):
    """A new parameter must be added to its test."""
    return set(inspect.signature(function).parameters) == set(arguments)


async def test_publishing(bus):
    allowed = FIELDS | {"lease": [None], "timeout": [None, *NUMBERS]}
    assert covers(bus.publish, allowed)
    await check_refusals(bus.publish, EVENT, allowed)
    allowed = {"draft": [], "lease": [None], "timeout": [None, *NUMBERS]}
    assert covers(bus.send, allowed)
    await check_refusals(bus.send, {"draft": ftbus.Draft(**EVENT)}, allowed)
    allowed = {"drafts": [], "lease": [None], "timeout": [None, *NUMBERS]}
    assert covers(bus.send_batch, allowed)
    await check_refusals(bus.send_batch, {"drafts": [ftbus.Draft(**EVENT)]}, allowed)
    allowed = FIELDS | {"owner": [None, AS_TEXT], "time": [None]}
    assert covers(ftbus.Draft, allowed)
    await check_refusals(lambda **fields: bus.send(ftbus.Draft(**fields)), EVENT, allowed)


async def test_publishing_without_waiting_logs_the_cause_instead(bus, caplog):
    async def publish(**fields):
        if not bus.publish_nowait(**fields):
            raise ftbus.InvalidInput(caplog.messages[-1])

    await check_refusals(publish, EVENT, FIELDS)


async def test_terms_that_are_of_the_right_class_but_not_from_the_bus(bus):
    sent = await bus.publish(**EVENT, condition="c")
    for terms in (
        {"expect": sent.model_copy(update={"seq": -1})},
        {"expect": sent.model_copy(update={"seq": 2**70})},
        {"lease": ftbus.Lease({1: 2}, 1)},
        {"lease": ftbus.Lease("l", "1")},
    ):
        with pytest.raises(ftbus.InvalidInput, match=next(iter(terms))):
            await bus.publish(**EVENT, condition="c", **terms)
    with pytest.raises(ftbus.InvalidInput, match="time must be a datetime"):
        await bus.send(ftbus.Draft(**EVENT, time=time(tzinfo=UTC)))


async def test_subscribing_and_watching(bus):
    allowed = {"filter": [], "start": [7], "durable": [None], "follow": [None]}
    assert covers(bus.subscribe, allowed)
    await check_refusals(lambda **given: enter(bus.subscribe(**given)), {}, allowed)
    await check_refusals(lambda **given: enter(bus.watch(**given)), {}, {"filter": []})
    with pytest.raises(ftbus.InvalidInput, match="not valid Unicode"):
        bus.watch("job=\udcff")
    with pytest.raises(ftbus.InvalidInput, match="with its zone"):
        bus.subscribe(start=datetime(2026, 1, 1))
    async with bus.subscribe(durable="d") as events:
        await check_refusals(events.ack, {}, {"event": []})


async def test_leases(bus):
    allowed = {"name": [], "ttl": [1.5, 7]}
    assert covers(bus.lease, allowed)
    await check_refusals(lambda **given: enter(bus.lease(**given)), {"name": "l"}, allowed)
    with pytest.raises(ftbus.InvalidInput, match=r"ttl must be a number of seconds, not .*delta"):
        await enter(bus.lease("l", ttl=timedelta(seconds=5)))
    await enter(bus.lease("l", ttl=Fraction(121, 2)))


async def test_declaring(bus):
    given = {"space": "a.b.c", "events": {"X": "info"}}
    await check_refusals(
        in_thread(bus.declare), given, {"space": [], "events": [NO_SUCH_FILE]}, "name"
    )
    await check_refusals(bus.declare(**given).publish, {}, {"name": []}, "event")


async def test_connecting(bus):
    allowed = dict.fromkeys(["name", "role"], (None,))
    allowed |= {"credentials": [None, NO_SUCH_FILE], "url": [None], "timeout": [None, *NUMBERS]}
    assert covers(ftbus.connect, allowed) and covers(ftbus.connect_blocking, allowed)
    given = {"url": bus.url, "timeout": PATIENCE_S}
    await check_refusals(lambda **given: enter(ftbus.connect(**given)), given, allowed)
    await check_refusals(in_thread(ftbus.connect_blocking), given, allowed)


async def test_the_blocking_bus(bus):
    blocking = await asyncio.to_thread(ftbus.connect_blocking, bus.url, timeout=PATIENCE_S)
    try:
        timeouts = {"timeout": [None, *NUMBERS]}
        await check_refusals(in_thread(blocking.publish), EVENT, FIELDS | timeouts)
        draft = {"draft": ftbus.Draft(**EVENT)}
        await check_refusals(in_thread(blocking.send), draft, {"draft": []} | timeouts)
        await check_refusals(in_thread(blocking.watch), {}, {"filter": []})
        allowed = {"filter": [], "start": [7], "durable": [None], "follow": [None]}
        await check_refusals(in_thread(blocking.subscribe), {}, allowed)
        events = await asyncio.to_thread(blocking.subscribe(durable="d").__enter__)
        await check_refusals(in_thread(events.get), {}, timeouts)
        await check_refusals(in_thread(events.ack), {}, {"event": []})
        assert (await asyncio.to_thread(blocking.publish, **EVENT)).seq == 1
    finally:
        await asyncio.to_thread(blocking.close)


async def test_the_guard(bus):
    def guarded(**given):
        with ftbus.guard(**given):
            pass

    allowed = dict.fromkeys(["job", "attempt", "observe"], (None,))
    allowed |= dict.fromkeys(["url", "credentials"], (None, "a\0b", NO_SUCH_FILE))  # it warns
    allowed |= dict.fromkeys(["on_checkpoint", "on_redo", "on_fault"], (None,))
    allowed |= {"rank": [None, 7], "devices": [], "hang_timeout": [None, 1.5, 7]}
    assert covers(ftbus.guard, allowed)
    await check_refusals(in_thread(guarded), {"url": bus.url}, allowed, "hang time-out|device")
    guard = ftbus.guard(url=bus.url, job="j", observe=True)
    job = await asyncio.to_thread(guard.__enter__)
    try:
        await check_refusals(
            in_thread(job.report), {"kind": "other"}, {"kind": [], "peer": [None, 7]}
        )
        await check_refusals(in_thread(job.resumed), {}, {"step": [-1, 7]})
    finally:
        await asyncio.to_thread(guard.__exit__, None, None, None)
