"""The real broker core, store and outbox, under a network and a disk that misbehave by seed."""

import random
import sqlite3

import msgpack
import pytest

from ftbus.broker import records
from ftbus.broker.core import Broker
from ftbus.broker.replica import Replica
from ftbus.broker.session import PeerIdentity
from ftbus.broker.store import Store
from ftbus.client.outbox import Outbox, PendingEvent
from ftbus.errors import StoreFull
from ftbus.events.event import Draft
from ftbus.wire import events as wire
from ftbus.wire.frames import pack_frames, unpack_frame
from ftbus.wire.messages import Receipts
from tests.support.seeds import seeds


class Crash(Exception):
    pass


class FlakyStore(Store):
    mishap = None

    def __init__(self, path):
        super().__init__(path)
        self._database.execute("PRAGMA synchronous=OFF")  # only the process "dies" here

    def commit(self, state, events):
        mishap, self.mishap = self.mishap, None
        if mishap == "full":
            raise StoreFull("simulated")
        if mishap != "crash before the commit":
            super().commit(state, events)
        if mishap:
            raise Crash


class Client:
    """Each connection is a new peer. What an old one had on its way can still arrive."""

    def __init__(self, world, name):
        self.world, self.name, self.connections = world, name, 0
        self.reconnect()

    def reconnect(self):
        self.connections += 1
        self.peer, self.inbox = (self.name, self.connections), []
        self.send({"t": "hello", "protocol": 1, "instance": self.name})
        self.begin()

    def send(self, *messages):
        self.world.wires.setdefault(self.peer, []).extend(pack_frames(messages))

    def read(self):
        peer = self.peer
        for message in unpack_frame(self.inbox.pop(0)) if self.inbox else ():
            if message.tag == "stranger":
                self.reconnect()
            elif peer == self.peer:
                self.handle(message)


class Producer(Client):
    def __init__(self, world, name):
        self.outbox, self.published, self.acked = Outbox(name), [], {}
        super().__init__(world, name)

    def begin(self):
        self.outbox.rewind()

    def publish(self):
        chance = self.world.chance
        event_id = f"{self.name}-{len(self.published)}"
        condition = chance.choice([None, "a", "b", "c"])
        closes = condition is not None and chance.random() < 0.4
        draft = Draft("a.b.c", chance.choice("XY"), condition=condition, closes=closes)
        event, body = wire.from_draft(draft, event_id, self.name, 0)
        self.published.append(event_id)
        self.outbox.add(PendingEvent(body, event.severity, tag=event_id))

    def act(self):
        if self.world.chance.random() < 0.1:
            self.outbox.rewind()
        self.outbox.number_waiting()
        self.send(*self.outbox.batches())

    def handle(self, message):
        if message.kind is Receipts and not (message := message.read(Receipts)).code:
            for receipt, answered in self.outbox.settle(message):
                for pending in answered:
                    self.acked[pending.tag] = receipt.seq + pending.number - receipt.n


class Reader(Client):
    """A copy of one durable subscriber, with little credit and no memory. It also keeps a watch."""

    def begin(self):
        self.unacked, self.last, self.open, self.synced = [], 0, {}, False
        subscribe = {"t": "subscribe", "id": 1, "filter": "name=X", "durable": "d", "first": True}
        self.send(subscribe | {"credit": 300}, {"t": "watch", "id": 2})

    def act(self):
        if self.unacked:
            event, size = self.unacked.pop(0)
            self.world.handled.add(event.id)
            self.send(
                {"t": "ack", "id": 1, "seq": event.seq}, {"t": "credit", "id": 1, "bytes": size}
            )
        else:
            self.send({"t": "ping"})

    def handle(self, envelope):
        message = envelope.fields
        assert message["t"] not in ("gap", "error", "refused"), message
        for index, data in enumerate(message.get("events", ())):
            event = wire.decode(data)
            self.world.delivered.append(event)
            if message["t"] == "events":
                assert event.seq > self.last
                self.last = event.seq
                self.unacked.append((event, len(data)))
            elif index in message["ended"]:
                del self.open[event.condition]
            else:
                self.open[event.condition] = event.id


class World:
    def __init__(self, path, seed):
        self.path, self.chance, self.now = path, random.Random(seed), 1000.0
        self.wires, self.handled, self.delivered = {}, set(), []
        self.producers = [Producer(self, f"p{n}") for n in range(3)]
        self.readers = [Reader(self, f"r{n}") for n in range(2)]
        self.clients = [*self.producers, *self.readers]
        self.boot()

    def boot(self):
        self.store = FlakyStore(self.path)
        self.broker = Broker(Replica(self.store, "b"), lambda _: PeerIdentity(trusted_user="u"))
        self.broker.replica.propose(records.Begin("log", "", ""))
        self.broker.replica.propose(records.BrokerGone("b", "b"))
        self.turn()

    def turn(self):
        self.now += 0.05
        broker = self.broker
        broker.wall = broker.uptime = self.now
        broker.tick()
        try:
            if entries := broker.replica.take_proposals(self.now):
                broker.commit(entries)
        except Crash:
            self.store.close()
            return self.boot()
        broker.delivery.replay_some()
        outgoing = broker.take_outgoing()
        for client in self.clients:
            client.inbox += pack_frames(outgoing.get(client.peer, ()))
        return None

    def carry(self, peer):
        if self.wires[peer]:
            self.broker.receive(peer, self.wires[peer].pop(0))
        else:
            del self.wires[peer]

    def mangle(self):
        """Publishing must survive even what TCP never does within one connection."""
        producer = self.chance.choice(self.producers)
        frames = self.chance.choice([self.wires.get(producer.peer), producer.inbox])
        if frames:
            frame = frames.pop(self.chance.randrange(len(frames)))
            for _ in range(self.chance.choice([0, 1, 2])):
                frames.insert(self.chance.randint(0, len(frames)), frame)

    def step(self):
        chance, roll = self.chance, self.chance.random()
        if roll < 0.01:
            self.store.mishap = chance.choice(["full", "crash before the commit", "crash after it"])
        elif roll < 0.025:
            chance.choice(self.clients).reconnect()
        elif roll < 0.06:
            self.mangle()
        elif roll < 0.2:
            chance.choice(self.producers).publish()
        elif roll < 0.4:
            chance.choice(self.clients).act()
        elif roll < 0.7 and self.wires:
            self.carry(chance.choice(list(self.wires)))
        elif roll < 0.9:
            chance.choice(self.clients).read()
        else:
            self.turn()

    def calm_round(self):
        for client in self.clients:
            while client.inbox:
                client.read()
            client.act()
        while self.wires:
            self.carry(next(iter(self.wires)))
        self.turn()

    def log(self):
        with sqlite3.connect(self.path) as database:
            blocks = database.execute("SELECT events FROM blocks ORDER BY last")
            return [wire.decode(data) for (block,) in blocks for data in msgpack.unpackb(block)]


@pytest.mark.parametrize("seed", seeds(range(30)))
def test_the_promises_hold_through_drops_duplicates_reordering_and_crashes(tmp_path, seed):
    world = World(tmp_path / "store.db", seed)
    for _ in range(1500):
        world.step()
    for _ in range(300):
        world.calm_round()
    log = world.log()

    assert [event.seq for event in log] == list(range(1, len(log) + 1))
    for producer in world.producers:
        stored = {event.id: event.seq for event in log if event.client == producer.name}
        assert [event.id for event in log if event.client == producer.name] == producer.published
        assert producer.acked == stored
    assert all(event == log[event.seq - 1] for event in world.delivered)
    assert world.handled == {event.id for event in log if event.name == "X"}
    latest = {event.condition: event for event in log if event.condition}
    for reader in world.readers:
        assert reader.open == {name: event.id for name, event in latest.items() if not event.closes}
