"""What the broker's core answers to malformed messages, and what passes through a relay."""

import msgpack
import pytest

from ftbus.broker.core import Broker
from ftbus.broker.replica import Replica
from ftbus.broker.session import PeerIdentity
from ftbus.broker.store import Store
from ftbus.wire.frames import pack_frames, unpack_frame
from ftbus.wire.messages import LeaseRequest

HELLO = {"t": "hello", "protocol": 1, "instance": "i"}
LEASE = {"t": "lease", "id": 1, "name": "l", "holder": "h", "ttl": 5}


@pytest.fixture
def answers(tmp_path):
    """Gives what a broker says after its welcome, to one frame that begins with a hello."""

    def exchange(*messages, hello=HELLO):
        broker = Broker(Replica(store, "b"), lambda _: PeerIdentity(trusted_user="u"))
        broker.receive("peer", msgpack.packb([hello, *messages]))
        [frame] = pack_frames(broker.take_outgoing()["peer"])
        return [each for each in msgpack.unpackb(frame) if each["t"] != "welcome"]

    store = Store(tmp_path / "store.db")
    yield exchange
    store.close()


@pytest.mark.parametrize(
    "spoilt",
    [
        *({"ttl": ttl} for ttl in (-1, float("nan"), float("inf"), "5", True, None)),
        *({"fence": fence} for fence in (-1, 2**62, 1.0)),
        {"name": b"l"},
        {"t": "from_the_future"},
    ],
    ids=str,
)
def test_a_bad_request_is_invalid_and_the_rest_of_its_frame_is_read(answers, spoilt):
    error, reply = answers(LEASE | spoilt, {"t": "sync", "id": 0})
    assert (error["t"], error["id"], error["code"]) == ("error", 1, "invalid")
    assert reply == {"t": "reply", "id": 0}


def test_a_request_that_the_role_may_not_make_is_forbidden_however_malformed(answers):
    [error] = answers(LEASE | {"ttl": "5"}, hello=HELLO | {"role": "reader"})
    assert error["code"] == "forbidden"


def test_another_versions_hello_is_refused_for_its_version_whatever_its_fields(answers):
    [refusal] = answers(hello={"t": "hello", "protocol": 2, "instance": [1]})
    assert (refusal["code"], "protocol 2" in refusal["reason"]) == ("rejected", True)


def test_a_bin_as_a_key_is_ignored_and_a_number_is_refused(answers):
    assert answers({"t": "sync", "id": 1, b"id": 2}) == [{"t": "reply", "id": 1}]
    [refusal] = answers({"t": "sync", "id": 1, 7: 2})
    assert (refusal["t"], refusal["code"]) == ("refused", "invalid")


def test_a_relayed_message_keeps_all_but_the_user_and_channel_that_it_claims():
    novelty = {"t": "x", "y": [msgpack.ExtType(1, b"z"), msgpack.Timestamp(1), None]}
    [envelope] = unpack_frame(msgpack.packb([novelty | {"as": "root", "via": 9}]))
    assert pack_frames([envelope.forward(3)]) == [msgpack.packb([novelty | {"via": 3}])]


def test_a_subclass_of_float_is_sent_as_a_float():
    class Seconds(float):
        pass

    assert pack_frames([LeaseRequest("l", "h", Seconds(5), id=1)]) == [
        msgpack.packb([{"t": "lease", "name": "l", "holder": "h", "ttl": 5.0, "id": 1}])
    ]
