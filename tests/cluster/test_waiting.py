"""How a broker waits for NATS: what it says meanwhile, and that it wastes no time."""

import asyncio
import contextlib
import json
import logging
import socket
from dataclasses import replace

import pytest
from nats import connect

from ftbus.broker.cluster.connection import NatsConnection, Unavailable
from ftbus.broker.cluster.jetstream import stream_info
from tests.support.nats import LoneNats
from tests.support.waiting import PATIENCE_S, until

pytestmark = pytest.mark.nats


@pytest.fixture
def port():
    """Refuses connections, or after `listen` takes them and says nothing."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def url_of(port):
    return f"nats://127.0.0.1:{port.getsockname()[1]}"


async def test_a_waiting_broker_says_what_for_and_then_reminds(brokers, port, caplog, monkeypatch):
    monkeypatch.setattr("ftbus.broker.cluster.server._REMINDER_S", 0.05)
    brokers.settings = replace(brokers.settings, urls=(url_of(port),))
    awaited = f"waiting for NATS to have a leader: {url_of(port)}"
    starting = asyncio.create_task(brokers.refusal("a"))
    await until(lambda: caplog.text.count(awaited) >= 2)
    assert starting.cancel()
    await asyncio.wait([starting])


async def test_a_broker_that_is_far_behind_says_so(brokers, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("ftbus.broker.cluster.server._FAR_BEHIND_MESSAGES", 0)
    async with brokers.serving("a"):
        assert "catching up" not in caplog.text
        async with brokers.serving("b"):
            assert "catching up on" in caplog.text


@pytest.mark.parametrize("answered", [0, 2], ids=["slow", "lost in an election"])
async def test_a_question_is_put_again_and_any_answer_counts(cluster, answered):
    nats, questions = LoneNats(cluster, "jetstream: disabled"), []
    reply = {
        "config": {"name": "s", "num_replicas": 3, "storage": "file"},
        "state": {"messages": 0, "bytes": 0, "first_seq": 0, "last_seq": 0},
        "cluster": {"leader": "new"},
    }

    async def answer_after_the_third(question):
        questions.append(question)
        if len(questions) == 3:
            await questions[answered].respond(json.dumps(reply).encode())

    async with (
        await connect(nats.url) as leader,
        contextlib.aclosing(NatsConnection(nats.new_bus())) as connection,
    ):
        await leader.subscribe("$JS.API.STREAM.INFO.s", cb=answer_after_the_third)
        await leader.flush(PATIENCE_S)
        info = await stream_info(connection, "s", timeout_s=PATIENCE_S)
    assert info.cluster.leader == "new"


async def test_a_silent_server_misses_some_turns_but_not_all(lone_nats, port):
    port.listen()
    silent, sound = url_of(port), lone_nats.url
    async with contextlib.aclosing(NatsConnection(lone_nats.new_bus(urls=(silent, sound)))) as each:
        with pytest.raises(Unavailable, match="no answer"):
            await stream_info(each, "s", timeout_s=0.05)
        for _ in range(4):
            assert each.url == sound
            await stream_info(each, "s", timeout_s=PATIENCE_S)
            each.try_next_server()
        assert each.url == silent
