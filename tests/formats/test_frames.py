"""Frames that released clients, brokers and agents exchanged. Never record them anew.

frames-1.msgpack.xz was recorded at commit 6098323, by a proxy that logged each frame between real
processes. The clients were the SDK, `ftbus keys`, an agent, `ftbus run` and a guard. RawClient
added `post`, which only the C library sends, and the mistakes that no real client makes.

The file maps the name of each conversation to its steps, in order. A step is an action, a
connection such as "agent/2" (the second client, which spoke to the agent), and a frame.

A replay sends the clients' bytes to today's processes, and waits for each recorded answer in turn.
Ids and times differ from run to run, so it compares the answers' keys, their order and their types.
The conversation "a full disk" is only the answer of such a broker, and is not replayed.
"""

import asyncio
import contextlib
import lzma
from collections import defaultdict, deque
from pathlib import Path

import msgpack
import pytest

from ftbus.wire import messages
from ftbus.wire.frames import pack_frames, unpack_frame
from tests.support.nats import lone_nats  # noqa: F401
from tests.support.raw import RawClient
from tests.support.waiting import PATIENCE_S

RECORDED = msgpack.unpackb(
    lzma.decompress(Path(__file__).with_name("frames-1.msgpack.xz").read_bytes())
)
# The fields whose values are the same in every run, and are compared too.
FIXED = {"t", "protocol", "code", "role", "node", "space", "name", "severity", "n", "next", "ping"}


def recorded_frames(action):
    return [frame for steps in RECORDED.values() for each, _, frame in steps if each == action]


def shape(value, key=None):
    """The value with its maps as lists of pairs, so that order counts, and types for leaves."""
    if key in FIXED:
        return value
    if isinstance(value, bytes):  # an event, whose payload belongs to the catalog
        return shape(msgpack.unpackb(value))
    if isinstance(value, dict) and key != "payload":
        return [(name, shape(each, name)) for name, each in value.items()]
    if isinstance(value, list):
        return [shape(each) for each in value]
    return type(value).__name__


def answers(frame):
    """A frame's messages, with a delivery split into one for each event.

    How a broker batches events depends on timing, and so do its reports of a reader's position.
    """
    for message in msgpack.unpackb(frame):
        if message["t"] == "events":
            yield from ({**message, "events": [event]} for event in message["events"])
        elif message["t"] == "changes" and message["events"]:
            for index, event in enumerate(message["events"]):
                yield {**message, "events": [event], "ended": [0] * (index in message["ended"])}
        else:
            yield message


def topic(message):
    """Answers come in a fixed order only if they have the same type, channel and id."""
    return message["t"], message.get("via"), message.get("id")


class ReplayedClient(RawClient):
    """One recorded connection. It keeps today's answers by topic until the replay asks for them."""

    def __init__(self, url):
        super().__init__(url)
        self._received = defaultdict(deque)
        self._cancelled = set()
        self._fences = {}  # a lease's recorded fence, and today's, both packed

    async def resend(self, frame):
        for message in msgpack.unpackb(frame):
            if message["t"] == "cancel":
                self._cancelled.add(("events", message.get("via"), message["stream"]))
        for recorded, todays in self._fences.items():
            frame = frame.replace(recorded, todays)
        await self.socket.send(frame)

    async def compare(self, recorded):
        if topic(recorded) in self._cancelled:  # it crossed the cancel, and need not do so again
            return
        if recorded["t"] == "pong":  # it may have come unasked, after a silence
            await self.send({"t": "ping"})
        answer = await self._next_like(recorded)
        assert shape(answer) == shape(recorded)
        if "fence" in recorded:
            self._fences[msgpack.packb(recorded["fence"])] = msgpack.packb(answer["fence"])

    async def _next_like(self, recorded):
        try:
            async with asyncio.timeout(PATIENCE_S):
                while not self._received[topic(recorded)]:
                    for message in answers(await self.socket.recv()):
                        self._received[topic(message)].append(message)
        except TimeoutError:
            pytest.fail(f"no answer like {recorded} came, only {[*self._received.values()]}")
        return self._received[topic(recorded)].popleft()


async def replay(conversation, cluster, broker):
    urls = {"broker": cluster.url, "agent": cluster.node_url("n1")}
    with contextlib.ExitStack() as stack:
        clients = {}
        for action, connection, frame in RECORDED[conversation]:
            if action == "stop the broker":
                broker.stop()
                continue
            if connection not in clients:
                url = urls[connection.partition("/")[0]]
                clients[connection] = stack.enter_context(ReplayedClient(url))
            if action == "send":
                await clients[connection].resend(frame)
            else:
                for recorded in answers(frame):
                    await clients[connection].compare(recorded)


def test_the_recording_has_every_type_of_message():
    def types(action):
        return {each["t"] for frame in recorded_frames(action) for each in msgpack.unpackb(frame)}

    assert types("send") == {
        *("hello", "ping", "bye", "publish", "subscribe", "watch", "credit", "ack", "cancel"),
        *("lease", "release", "sync", "status", "keys", "add_keys", "revoke_keys"),
        *("post", "bind", "listen", "report", "leave"),
        "frobnicate",  # stands for the request of a newer client
    }
    assert types("answer") == {
        *("welcome", "pong", "refused", "stranger", "reply", "error", "receipts"),
        *("subscribed", "events", "gap", "changes", "node", "away", "hit", "unbound"),
    }


# The SDK sent a lease's time as its caller gave it. A whole number is read as a float.
TTL_AS_FLOAT = b"ttl" + msgpack.packb(3600), b"ttl" + msgpack.packb(3600.0)
REPLIES = {
    "lease": messages.LeaseReply,
    "status": messages.StatusReply,
    "keys": messages.KeysReply,
    "add_keys": messages.AddKeysReply,
    "post": messages.PostReply,
    "bind": messages.BindReply,
    "listen": messages.ListenReply,
}


def through_its_struct(envelope, requests):
    """Read a message as its receiver does, and make it again as its sender does."""
    via = envelope.via
    if envelope.tag == "reply":
        kind = REPLIES.get(requests[via, envelope.id])
        again = messages.reply(envelope.id, kind and envelope.read(kind))
        again.via = via
        return again
    kind = messages.ChannelHello if envelope.tag == "hello" and via else envelope.kind
    if via and "via" not in kind.__struct_fields__:  # a local program's, which its agent relays
        [own] = unpack_frame(*pack_frames([envelope.read(kind)]))
        return own.forward(via)
    return messages.read({**envelope.fields, "via": via}, kind)


@pytest.mark.parametrize("conversation", RECORDED)
def test_each_frame_decodes_and_encodes_again_to_the_same_bytes(conversation):
    requests, by_hand, compared = defaultdict(dict), set(), 0
    for action, connection, frame in RECORDED[conversation]:
        envelopes = unpack_frame(frame) if frame else []
        if action == "send":
            requests[connection] |= {(each.via, each.id): each.tag for each in envelopes}
            if envelopes[0].fields.get("instance") == "raw":
                by_hand.add(connection)
        # RawClient's fields are in no released order, but the answers to it are.
        if envelopes and not (action == "send" and connection in by_hand):
            again = [through_its_struct(each, requests[connection]) for each in envelopes]
            assert pack_frames(again) == [frame.replace(*TTL_AS_FLOAT)], msgpack.unpackb(frame)
            compared += 1
    assert compared


@pytest.mark.parametrize("conversation", ["clients at a broker", "an agent at a broker"])
async def test_a_broker_answers_as_the_released_one_did(cluster, conversation):
    await replay(conversation, cluster, cluster.broker())


async def test_an_agent_answers_as_the_released_one_did(cluster):
    broker = cluster.broker()
    cluster.agent("n1")
    await cluster.ready("n1")
    await replay("ranks at an agent", cluster, broker)


@pytest.mark.nats
async def test_a_broker_of_a_cluster_answers_as_the_released_one_did(cluster, lone_nats):  # noqa: F811
    stream = ("--jetstream-stream", "replay", "--jetstream-replicas", 1)
    await replay("a cluster", cluster, cluster.broker("--jetstream", lone_nats.url, *stream))
