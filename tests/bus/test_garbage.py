import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ftbus
from ftbus import limits
from ftbus.broker.core import Broker
from ftbus.broker.replica import Replica
from ftbus.broker.server import begin_record
from ftbus.broker.session import PeerIdentity
from ftbus.broker.store import Store
from ftbus.wire import events as wire
from ftbus.wire.frames import pack_frames, unpack_frame
from ftbus.wire.messages import Envelope
from tests.support.raw import RawClient, body

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.integers(0, 3)
    | st.floats()
    | st.text(max_size=8)
    | st.binary(max_size=8)
    | st.just(msgpack.ExtType(1, b"x"))
    | st.just(msgpack.Timestamp(1))
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)
bodies = st.dictionaries(st.sampled_from([*ftbus.Event.model_fields]), values, max_size=2).map(
    lambda fields: body(**fields)
)
# A sound message of each type. The fuzzer spoils a field or two, to get past the first check.
SOUND = [
    {"t": "hello", "protocol": 1, "instance": "i", "role": "agent", "node": "n1", "client": "c"},
    {"t": "hello", "via": 1, "as": "eve", "instance": "i"},
    {
        "t": "publish",
        "producer": "p",
        "n": 1,
        "floor": 1,
        "events": [body(condition="c")],
        "as": None,
    },
    {"t": "subscribe", "id": 1, "filter": "", "durable": "d", "after": 0, "log": None, "acked": 0},
    {"t": "subscribe", "id": 2, "filter": "job=j", "since": 1.0, "first": True, "credit": 10},
    {"t": "watch", "id": 3, "filter": ""},
    {"t": "credit", "id": 1, "bytes": 5},
    {"t": "ack", "id": 1, "seq": 1},
    {"t": "cancel", "id": 4, "stream": 1},
    {"t": "lease", "id": 5, "name": "l", "holder": "h", "ttl": 1, "fence": None},
    {"t": "release", "id": 6, "name": "l", "fence": 1},
    {"t": "add_keys", "id": 7, "keys": [{"name": "k", "public_key": "0" * 40, "role": "reader"}]},
    {"t": "revoke_keys", "id": 8, "names": ["k"]},
    {"t": "keys", "id": 9, "skip": 0},
    *({"t": kind, "id": 10} for kind in ("status", "sync", "ping", "bye", "from_the_future")),
]
messages = st.sampled_from(SOUND).flatmap(
    lambda sound: st.dictionaries(
        st.sampled_from([*sound, "via"]), values | st.lists(bodies | values, max_size=2), max_size=2
    ).map(lambda spoilt: sound | spoilt)
)
frames = st.binary(max_size=40) | st.lists(messages, min_size=1, max_size=4).map(msgpack.packb)


@given(st.binary(max_size=200) | values.map(msgpack.packb))
def test_any_bytes_are_a_frame_or_a_clear_refusal(data):
    try:
        assert all(isinstance(message.tag, str) for message in unpack_frame(data))
    except ftbus.InvalidInput as error:
        assert "frame" in str(error) or "message" in str(error)


@settings(max_examples=400)
@given(bodies)
def test_whatever_event_is_admitted_can_be_read_back_and_printed_as_json(data):
    try:
        [admitted] = wire.from_publisher([data])
    except ftbus.InvalidInput:
        return
    event = wire.decode(wire.write(admitted))
    assert ftbus.Event.model_validate_json(event.model_dump_json()) == event


def test_no_run_of_frames_breaks_the_broker_or_its_store(tmp_path):
    store = Store(tmp_path / "store.db")
    Broker(replica := Replica(store, "b"), None).replica.propose(begin_record())
    replica.commit(replica.take_proposals(1.0))

    @settings(max_examples=300)
    @given(st.lists(frames, max_size=8), st.sampled_from([None, "agent"]))
    def fuzz(frames, role):
        broker = Broker(Replica(store, "b"), lambda _: PeerIdentity(trusted_user="fuzzer"))
        for frame in frames:
            if "peer" not in broker.sessions:
                broker.receive(
                    "peer", msgpack.packb([SOUND[0] | {"role": role}, SOUND[1]][: 1 + bool(role)])
                )
            broker.receive("peer", frame)
            broker.tick()
            while entries := broker.replica.take_proposals(1.0):
                broker.commit(entries)
            broker.delivery.replay_some()
            for answers in broker.take_outgoing().values():
                assert all(map(unpack_frame, pack_frames(answers)))

    fuzz()
    assert store.load().header.head > 0


@pytest.mark.parametrize(
    "parts",
    [
        [b""],
        [b"\xc1"],
        [b"\x91" * 5000],
        [b"\xdd\xff\xff\xff\xff"],
        [b"\x90", b"\x90"],
        [b"\x91\x80"],
    ],
)
async def test_garbage_is_refused_and_others_go_on(broker, bus, parts):
    with RawClient(broker.url) as client:
        await client.hello()
        await client.socket.send_multipart(parts)
        assert (await client.expect("refused"))["code"] == "invalid"
    assert (await bus.publish("a.b.c", "X")).seq == 1


async def test_an_oversized_frame_costs_only_its_sender(broker, bus):
    with RawClient(broker.url) as client:
        await client.hello()
        await client.socket.send(b"x" * (limits.FRAME_BYTES + 1))
        assert (await bus.publish("a.b.c", "X")).seq == 1


async def test_the_broker_checks_limits_itself(broker):
    with RawClient(broker.url) as client:
        await client.hello()
        deep = msgpack.unpackb(b"\x81\xa1x" * 100 + b"\x00")
        answer = await client.publish(1, body(payload={"x": "y" * 70_000}), body(payload=deep))
        assert [
            "limit" in answer["receipts"][0]["reason"],
            "deeper" in answer["receipts"][1]["reason"],
        ] == [True, True]
        await client.send({"t": "subscribe", "id": 1, "filter": "job=" + "x" * 5000})
        assert "longer than" in (await client.expect("error"))["reason"]


async def test_another_protocol_version_is_refused_by_name(broker):
    with RawClient(broker.url) as client:
        assert "protocol 2" in (await client.hello("refused", protocol=2))["reason"]


async def test_both_sides_ignore_what_they_do_not_know(broker, bus):
    with RawClient(broker.url) as client:
        await client.hello(from_the_future=1)
        await client.send({"t": "from_the_future"})
        assert (await client.publish(1, body(), from_the_future=1))["receipts"][0]["seq"] == 1
    async with bus.subscribe() as events:
        event = body(seq=2, stored=1.0, role="oracle", from_the_future={"a": 1})
        streams = broker.server.broker.delivery._streams
        [(session, stream)] = ((each, number) for each in streams for number in streams[each])
        session.send(Envelope.of({"t": "from_the_future"}))
        session.send(Envelope.of({"t": "from_the_future", "id": stream}))
        session.send(
            Envelope.of(
                {"t": "events", "id": stream, "events": [event], "seq": 2, "from_the_future": 1}
            )
        )
        assert (await anext(events)).role == "oracle"
