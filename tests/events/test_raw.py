import copy
import dataclasses
import enum
import math
import pickle
import sys
from collections import OrderedDict, UserString
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType
from unittest import mock
from uuid import UUID

import msgpack
import pydantic
import pydantic_core
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ftbus
from ftbus.events.deferred import deferred
from ftbus.events.raw import to_event
from ftbus.testing import local_bus
from ftbus.wire import events as wire
from tests.support.raw import body

TEXT_FIELDS = ["id", "space", "name", "node", "client", "job", "attempt", "condition", "cause"]
texts = st.text("a_. \n\x7f\x9f\xa0é\u2028", max_size=6) | st.sampled_from(
    ["a.b.c", "a.b.c\n", "a.b." + "c" * 60, *("x" * size for size in (63, 64, 255, 256, 1025))]
)


def admitted(data):
    return wire.from_publisher([data])[0]


def test_it_has_the_fields_of_an_event_in_their_order():
    for raw in (wire.read(body()), admitted(body())):
        assert list(to_event(raw).model_dump()) == list(ftbus.Event.model_fields)


@settings(max_examples=500)
@given(st.sampled_from(TEXT_FIELDS), texts)
def test_the_bus_admits_just_the_text_that_the_model_does(field, text):
    data = body(**{field: text})
    try:
        expected = ftbus.Event(**msgpack.unpackb(data), stored=msgpack.unpackb(data)["time"])
    except pydantic.ValidationError:
        with pytest.raises(ftbus.InvalidInput, match=f"{field} must be"):
            admitted(data)
    else:
        assert to_event(admitted(data)) == expected


class Word(str):
    pass


ODD = [
    *(None, True, 0, -1, 1.0, 2**31 - 1, 2**31, 2**64, math.inf, math.nan, Decimal(1), Fraction(1)),
    *("", "X", "a.b.c", "ERROR", "a\n", "\xa0", "\ud800", "x" * 64, "x" * 256, "x" * 2**16, b"a"),
    *(Word("X"), UserString("X"), enum.Enum("E", {"X": "error"}).X, enum.IntEnum("N", "a").a),
    *(UUID(int=1), datetime(1969, 1, 1, tzinfo=UTC), datetime(2026, 1, 1), {1}, range(2), object()),
]
ODD += [form for each in ODD for form in ([each], {"k": each}, MappingProxyType({"k": each}))]
ODD += [[], {}, {1: 1}, {Word("k"): 1}, {UUID(int=1): 1}]


@pytest.mark.parametrize("field", [each.name for each in dataclasses.fields(ftbus.Draft)])
def test_a_plain_draft_is_taken_only_as_the_full_check_would_take_it(field):
    plain = ftbus.Draft("a.b.c", "X", node="n", ranks=[1], payload={"a": 0.5})
    assert wire.plain_body(vars(plain), "id", "c", 1.0) == wire.from_draft(plain, "id", "c", 1.0)[1]
    for value in ODD:
        draft = dataclasses.replace(plain, **{field: value})
        if data := wire.plain_body(vars(draft), "id", "c", 1.0):
            assert draft.expect is None
            checked, _ = wire.from_draft(draft, "id", "c", 1.0)
            assert to_event(admitted(data)) == checked, value


class Redacted(dict):
    def __iter__(self):
        return super().__iter__()  # so that dict() asks for each item

    def __getitem__(self, key):
        return "hidden"


async def test_a_subclass_of_dict_is_published_as_it_presents_itself():
    reordered = OrderedDict(a=1, b=2)
    reordered.move_to_end("a")
    async with local_bus() as bus:
        assert [*(await bus.publish("a.b.c", "X", payload=reordered)).payload] == ["b", "a"]
        event = await bus.publish("a.b.c", "X", payload=Redacted(token="secret"))
        assert event.payload == {"token": "hidden"}


def test_an_event_from_the_bus_is_a_whole_pydantic_model():
    event = wire.decode(body(seq=1, stored=2.5, ranks=[1], payload={"a": [1]}))
    assert pickle.loads(pickle.dumps(event)) == copy.deepcopy(event) == event
    assert event.model_copy(update={"job": "j"}).job == "j"
    assert ftbus.Event.model_validate_json(event.model_dump_json()) == event
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        event.job = "j"


class Holder(pydantic.BaseModel):
    event: int | ftbus.Event


@pytest.mark.parametrize(
    "use",
    [
        *(repr, str, dict, hash, vars, dir, copy.copy, copy.deepcopy),
        lambda event: (type(event), event.key, event.payload, event.stored),
        lambda event: (event.model_fields_set, event.model_extra, hasattr(event, "nothing")),
        lambda event: pickle.loads(pickle.dumps(event)),
        lambda event: event.model_dump(exclude_unset=True),
        lambda event: event.model_dump_json(),
        lambda event: event.model_copy(update={"job": "j"}),
        lambda event: Holder(event=event).model_dump_json(),
        lambda event: pydantic.TypeAdapter(list[ftbus.Event]).dump_python([event]),
        lambda event: pydantic_core.to_json({"event": event}),
        lambda event: ftbus.Event.model_validate(event),
    ],
)
def test_an_event_that_is_filled_on_first_use_is_like_any_other_in_that_use(use):
    raw = wire.read(body(seq=1, stored=2.5, ranks=[1], condition="c", payload={"a": [1]}))
    assert use(deferred(ftbus.Event, raw)) == use(ftbus.Event(**raw.as_fields()))


def test_such_an_event_asks_for_its_fields_only_at_its_first_use():
    source = mock.Mock(wraps=wire.read(body()))
    event = deferred(ftbus.Event, source)
    assert source.as_fields.call_count == 0
    assert event.name == event.model_dump()["name"] == "X"
    assert source.as_fields.call_count == 1


def test_a_draft_is_a_frozen_dataclass_whose_constructor_sets_every_field():
    names = [each.name for each in dataclasses.fields(ftbus.Draft)]
    assert dataclasses.asdict(ftbus.Draft(*names)) == {name: name for name in names}
    draft = ftbus.Draft("a.b.c", "X")
    defaults = {each.name: each.default for each in dataclasses.fields(draft)}
    assert vars(draft) == defaults | {"space": "a.b.c", "name": "X", "payload": {}}
    assert pickle.loads(pickle.dumps(draft)) == dataclasses.replace(draft) == draft
    with pytest.raises(dataclasses.FrozenInstanceError):
        draft.job = "j"


def test_a_caller_may_give_subclasses_and_any_sequence_or_mapping():
    class Text(str):
        pass

    class Loss(float):
        pass

    payload = MappingProxyType({"loss": Loss(0.5), "kind": enum.StrEnum("Kind", "a").a, "at": (1,)})
    draft = ftbus.Draft("a.b.c", "X", "ERROR", job=Text("j"), ranks=range(2), payload=payload)
    event, _ = wire.from_draft(draft, "id", None, 0)
    assert (event.job, event.ranks, event.severity) == ("j", (0, 1), "error")
    assert event.payload == {"loss": 0.5, "kind": "a", "at": [1]}


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ({"a": {(1, 2): 3}}, "not valid msgpack"),
        ({"a": float("inf")}, "holds inf"),
        ({"a": msgpack.Timestamp(1)}, "holds a Timestamp"),
        ([1], "must be a map"),
    ],
)
def test_the_broker_checks_a_payload_that_no_client_did(payload, cause):
    with pytest.raises(ftbus.InvalidInput, match=cause):
        admitted(body(payload=payload))


def test_a_value_hidden_behind_a_repeated_key_is_not_passed_on():
    hidden = msgpack.packb(msgpack.Timestamp(2**62))
    data = body(payload="PLACE").replace(b"\xa5PLACE", b"\x82\xa1k" + hidden + b"\xa1k\x01")
    assert wire.decode(wire.write(admitted(data))).payload == {"k": 1}


def test_an_admitted_event_keeps_none_of_what_was_dropped_from_it():
    data = body(payload={"a": 1}, padding="x" * 60_000)
    users = sys.getrefcount(data)
    event = admitted(data)
    assert (sys.getrefcount(data), to_event(event).payload) == (users, {"a": 1})


def test_short_floats_cannot_swell_an_event_past_the_limit():
    floats = msgpack.packb({"a": [0.5] * 12_000}, use_single_float=True)
    with pytest.raises(ftbus.InvalidInput, match="the limit is"):
        admitted(body(payload="PLACE").replace(b"\xa5PLACE", floats))
