"""The parts of cluster mode that need no server."""

import functools
import itertools
import random
import struct
import sys
from pathlib import Path
from typing import get_args
from zlib import crc32

import pytest
from msgspec import convert
from msgspec.structs import asdict

import ftbus
from ftbus.access import Principal
from ftbus.broker import records, requests
from ftbus.broker.cluster import batches, members, safety
from ftbus.broker.cluster.batches import Batch, Batcher
from ftbus.broker.cluster.replies import RaftGroup, ServerInfo, StreamConfig
from ftbus.broker.cluster.settings import jetstream_settings
from ftbus.broker.machine import StateMachine
from ftbus.broker.records import LogEntry
from ftbus.broker.state import ClusterMember, Retention, State
from ftbus.database import Damaged
from ftbus.events.event import Role
from ftbus.events.raw import RawEvent
from ftbus.wire.credentials import Key
from ftbus.wire.messages import PublishBatch
from tests.support.raw import body
from tests.support.seeds import seeds

CONTROLLER = Principal(Role.CONTROLLER, "c")


def publish(*events, author=CONTROLLER):
    record = requests.publish(author, PublishBatch("p", 1, 1, [*events]))
    for item in record.items:
        if isinstance(item, records.CheckedEvent):
            item.event = RawEvent(**asdict(item.event))  # a subclass would never compare equal
    return record


def batcher(message_bytes=2**20):
    tickets = itertools.count(100)
    return Batcher("b", message_bytes, lambda _: next(tickets))


def message_of(*entries):
    waiting = batcher()
    assert all(map(waiting.add, entries))
    return waiting.take()[1]


def one_of_each():
    event = functools.partial(body, time=1e9)
    fenced = {"event": event(condition="c"), "expect": 0, "lease": "l", "fence": 7}
    proposed = [
        publish(event(job="j", owner="ann", payload={"é": [1.5, None]}), fenced, b"garbage"),
        publish(event(), author=Principal(Role.PUBLISHER, "p", None, ("a.*.*",))),
        publish(event(), author=Principal(Role.LOCAL, "ann", "n1")),
        records.Begin("log", "public", "secret"),
        records.Configure(Retention(1.5, 2**40)),
        records.ClaimCursor("s", "n", "job=a", 3, "b", "i/1"),
        records.MoveCursor("s", "n", 4),
        records.ReleaseCursor("s", "n", "b", "i/1"),
        records.TakeLease("s", "n", "h", 2.5),
        records.ReleaseLease("s", "n", 2**50),
        records.AgentHeard("n1", "b", "i"),
        records.AgentSilent("n1", "b", 20.5),
        records.BrokerGone("a", "b"),
        records.AddKeys((Key("k", "public", "publisher", None, ("a.b.*",), created_by="root"),)),
        records.RevokeKeys(("k",)),
        records.Trim(9),
    ]
    return [LogEntry(each, 1e9 + n / 3, "b", n or None) for n, each in enumerate(proposed)]


def test_a_message_that_format_1_wrote_is_still_read_and_written():
    message = (Path(__file__).parents[1] / "formats" / "stream-1.message").read_bytes()
    batches.checksum(message)
    assert batches.decode(message) == Batch("b", 0, one_of_each())
    assert message_of(*one_of_each()) == message


def test_every_kind_of_record_reaches_another_broker_as_it_was_proposed():
    newer = records.DeleteCursor("s", "n", "root"), records.GrowQuotas()
    entries = [*one_of_each(), *(LogEntry(record, 2e9, "b") for record in newer)]
    assert {type(each.record) for each in entries} == set(get_args(records.Record))
    arrived = batches.decode(message_of(*entries))
    assert arrived == Batch("b", 0, entries)
    assert arrived.entries[0].record.items[0].event.owner == "ann"


def test_any_flipped_bit_or_lost_tail_is_damage():
    message = message_of(LogEntry(publish(body()), 1.0, "b", 1))
    batches.checksum(message)
    for at in range(len(message)):
        flipped = message[:at] + bytes([message[at] ^ 1 << at % 8]) + message[at + 1 :]
        for damaged in (flipped, message[:at]):
            with pytest.raises(Damaged):
                batches.checksum(damaged)


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(ftbus.BusError, match=r"format 3.*upgrade"):
        batches.checksum(b"FTB\3" + struct.pack(">I", crc32(b"body", 3)) + b"body")


def test_a_large_publish_is_split_to_fit_and_a_large_request_is_refused():
    waiting, machine = batcher(256 * 1024), StateMachine(State())
    events = [body(id=str(n), payload={"x": "y" * 60_000}) for n in range(15)]
    assert waiting.add(LogEntry(publish(*events), 1.0, "b", 1))
    assert not waiting.add(LogEntry(records.RevokeKeys(("x" * 200,) * 2000), 1.0, "b", 2))
    tickets = []
    while waiting.waiting_bytes:
        _, message = waiting.take()
        assert len(message) <= 256 * 1024
        for entry in batches.decode(message).entries:
            machine.apply(entry)
            tickets.append(entry.ticket)
    assert [stored.event.id for stored, _ in machine.appended] == [*map(str, range(15))]
    assert len(set(tickets)) == len(tickets) > 1


def admitted(state, stream):
    for batch in stream:
        state.header.position += 1
        if members.admit(state, batch):
            yield batch


@pytest.mark.parametrize("seed", seeds(range(20)))
def test_doubled_and_late_batches_are_applied_once_and_in_order(seed):
    chance, stream = random.Random(seed), []
    for number in range(30):
        for broker in "ab":
            stream += [
                Batch(broker, number, []),
                *chance.choices([*stream, Batch("a", 0, [])], k=2),
            ]
    applied = list(admitted(State(), stream))
    for broker in "ab":
        assert [each.number for each in applied if each.broker == broker] == list(range(30))


def test_of_two_brokers_that_bury_each_other_one_lives_and_the_other_stays_dead():
    def burying(broker, other):
        return Batch(broker, 1, [LogEntry(records.BrokerGone(other, broker), 0, broker)])

    state = State()
    stream = [Batch("a", 0, []), Batch("b", 0, []), burying("a", "b"), burying("b", "a")]
    assert list(admitted(state, [*stream, *stream])) == stream[:3]
    assert list(members.living(state)) == ["a"]


def test_silence_counts_only_as_far_as_the_judge_is_known_to_be_current():
    state, liveness = State(), members.FailureDetector()
    state.members.update(a=ClusterMember(1), b=ClusterMember(1))
    assert liveness.silent(state, current_as_of=0, now=0) == []
    assert liveness.silent(state, current_as_of=1, now=3600) == []
    state.members["a"] = ClusterMember(2)
    assert liveness.silent(state, current_as_of=3600, now=3600) == ["b"]


def test_only_a_later_session_of_its_holder_takes_a_cursor_from_another_broker():
    machine = StateMachine(State())

    def claims(broker, holder):
        claim = records.ClaimCursor("s", "d", "", 0, broker, holder)
        return bool(machine.apply(LogEntry(claim, 0, broker)))

    assert claims("a", "me/5")
    assert not claims("a", "me/6")
    assert not claims("b", "you/6")
    assert claims("b", "me/10")
    assert not claims("a", "me/7")


SOUND_STREAM = {"name": "s", "num_replicas": 3, "storage": "file", "max_age": 0, "max_bytes": -1}


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"num_replicas": 1}, "1 of the 3"),
        ({"storage": "memory"}, "in memory"),
        ({"persist_mode": "async"}, "before it writes"),
        ({"max_age": 5}, "max_age"),
    ],
)
def test_an_unsafe_stream_is_named(change, warning):
    assert not list(safety.stream_risks(convert(SOUND_STREAM, StreamConfig)))
    [risk] = safety.stream_risks(convert(SOUND_STREAM | change, StreamConfig))
    assert warning in risk


def test_an_unsafe_server_is_named():
    def server(name, version, **config):
        return ServerInfo(name, version, {"config": config})

    servers = [
        server("sound", "2.11.0-beta", sync_always=True),
        server("old", "2.9.25", sync_always=True),
        server("mute", "2.10.27", sync_always=True),
        server("lazy", "2.12.1", sync_interval=120e9),
    ]
    old, mute, lazy = safety.server_risks("url", "2.11.0", servers)
    assert old.startswith("old runs nats-server 2.9.25, which can lose a stream")
    assert mute.startswith("mute runs nats-server 2.10.27") and "never replicates" in mute
    assert lazy.startswith("lazy does not sync")
    old, unknown = safety.server_risks("url", "2.10.22", [])
    assert "2.10.22" in old and "cannot tell" in unknown


def test_a_replica_is_silent_if_long_unheard_or_never_and_not_if_it_only_lags():
    heard_ns = {"lagging": 5 * 10**8, "gone": 60 * 10**9, "mute": 0}
    replicas = [{"name": name, "current": False, "active": ns} for name, ns in heard_ns.items()]
    assert safety.silent_replicas(convert({"replicas": replicas}, RaftGroup)) == {"gone", "mute"}
    assert not safety.silent_replicas(None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"urls": ["nats://ann:hunter2@host"]}, "must not hold a password"),
        ({"urls": ["nats://a,hunter2"]}, "expected nats://"),
        ({"urls": ["nats://a:70000"]}, "expected nats://"),
        ({"stream": "a.>"}, "letters, digits"),
        ({"credentials": '{"user": "ann", "pass": "hunter2"}'}, "must hold"),
        ({"credentials": "hunter2"}, "not valid JSON"),
        ({"credentials": "-----BEGIN NATS USER JWT-----\nhunter2"}, "not a whole .creds"),
        ({"ca": "hunter2"}, "cannot read PEM"),
        ({"cert": "hunter2"}, "cannot read a PEM"),
        ({"key": "hunter2"}, "needs --jetstream-cert"),
    ],
)
def test_a_bad_setting_is_explained_and_no_secret_is_echoed(tmp_path, flags, message):
    for name in flags.keys() - {"urls", "stream"}:
        (tmp_path / name).write_text(flags[name])
        flags = flags | {name: tmp_path / name}
    with pytest.raises(ftbus.InvalidInput, match=message) as caught:
        jetstream_settings(**{"urls": ["nats://host"], **flags})
    assert "hunter2" not in str(caught.value)


def test_without_the_extra_the_flag_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "nats", None)
    with pytest.raises(ftbus.InvalidInput, match=r"pip install 'ftbus\[nats\]'"):
        jetstream_settings(["nats://host"])
