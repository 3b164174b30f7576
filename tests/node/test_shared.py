"""Local subscriptions that the agent serves from one of its own."""

import asyncio
import contextlib
import random

import pytest

import ftbus
from ftbus.client.connection import Connection
from ftbus.client.subscription import SharedSubscription
from ftbus.wire import messages
from ftbus_agents.node import socket
from tests.support.waiting import take, until
from tests.workload.large_job import BusWork, sharing
from tests.workload.rig import broker_here


@contextlib.asynccontextmanager
async def shared(cluster, filter="job=j"):
    connection = Connection(cluster.node_url("n1"))
    async with (
        connection.running(),
        SharedSubscription(connection, filter, "first", None, True) as events,
    ):
        yield events


@pytest.mark.parametrize("seed", range(3))
async def test_each_reader_gets_every_event_once_however_it_joins_and_lags(cluster, seed):
    chance, sent, readers = random.Random(seed), [], {}
    async with contextlib.AsyncExitStack() as stack:
        broker = await stack.enter_async_context(contextlib.AsyncExitStack())
        await broker.enter_async_context(broker_here(cluster))
        node = await stack.enter_async_context(cluster.agent_here("n1"))
        bus = await stack.enter_async_context(cluster.connect())
        for turn in range(40):
            if turn % 8 == 0:
                readers[await stack.enter_async_context(shared(cluster))] = []
            if turn == 30:
                await broker.aclose()
                await broker.enter_async_context(broker_here(cluster))
            payload = {"text": "x" * chance.choice([1, 500, 30_000])}
            jobs = chance.choices(["j", "other"], k=chance.randint(1, 8))
            drafts = [ftbus.Draft("a.b.c", "X", job=job, payload=payload) for job in jobs]
            events = await asyncio.gather(*map(bus.send, drafts))
            sent += [each.seq for each in events if each.job == "j"]
            # The second reader never reads, and so is handed back to the broker.
            events, got = chance.choice(
                [each for at, each in enumerate(readers.items()) if at != 1]
            )
            got += [each.seq for each in await take(events, len(sent) - len(got))]
        sent.append((await bus.publish("a.b.c", "X", job="j")).seq)
        for events, got in readers.items():
            assert got + [each.seq for each in await take(events, len(sent) - len(got))] == sent

        async def all_have_joined_again():
            await bus.publish("a.b.c", "X", job="j")
            await asyncio.gather(*map(take, readers))
            return sharing([node]) == len(readers)

        await until(all_have_joined_again)


async def test_a_reader_that_cancels_as_it_exits_costs_the_broker_only_its_bye(cluster):
    async with broker_here(cluster) as broker, cluster.agent_here("n1") as node, shared(cluster):
        async with shared(cluster):
            await until(lambda: sharing([node]) == 2)
            await node.connection.request(messages.SyncRequest())
            work, [agent] = BusWork(broker), broker.sessions.values()
        await until(lambda: len(agent.channels) == 1)
        assert work.requests["cancel"] == 0


async def test_a_user_is_not_passed_another_users_events(cluster, monkeypatch):
    users = iter(["ann", "bob"])
    monkeypatch.setattr(socket, "user_name", lambda _: next(users))
    async with (
        broker_here(cluster),
        cluster.agent_here("n1") as node,
        cluster.connect() as bus,
        shared(cluster) as anns,
        shared(cluster) as bobs,
    ):
        await until(lambda: sharing([node]) == 2)
        private = await bus.send(ftbus.Draft("a.b.c", "X", job="j", owner="ann"))
        public = await bus.send(ftbus.Draft("a.b.c", "X", job="j"))
        assert await take(anns, 2) == [private, public]
        assert await take(bobs) == [public]


async def test_past_the_limit_a_subscription_is_not_shared_and_still_works(cluster, monkeypatch):
    monkeypatch.setattr("ftbus_agents.node.shared._MOST_UPSTREAMS_PER_USER", 1)
    async with broker_here(cluster), cluster.agent_here("n1") as node, cluster.connect() as bus:
        async with shared(cluster, "job=j") as first, shared(cluster, "name=X") as second:
            sent = await bus.publish("a.b.c", "X", job="j")
            assert await take(first) == await take(second) == [sent]
            await until(lambda: sharing([node]) == 1)
        await until(lambda: sharing([node]) == 0)
