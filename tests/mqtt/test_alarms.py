import contextlib
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftbus import Draft, InvalidInput, catalog
from ftbus.wire.events import from_draft
from ftbus_agents.gateways.mqtt import messages
from ftbus_agents.gateways.mqtt.alarms import AllowedSpaces, read_alarm

BMC, SWITCH = "site.bmc.fan", "ftb.switch.ascend"
EVERYTHING = AllowedSpaces(["*.*.*", SWITCH])
SWITCH_FAULT = {"name": "SWITCH_FAULT", "node": "n1", "condition": "c", "payload": {"code": "7"}}


def read(fields, space=BMC, allowed=EVERYTHING):
    body = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
    return read_alarm(space, body, allowed)


def test_an_alarm_becomes_a_draft():
    fields = {"Name": "FAN", "severity": "error", "node": 7, "condition": "fan3", "job": None}
    draft = read(fields | {"time": "2026-01-31T09:30:00Z", "payload": {"rpm": 0}}, "Site.BMC.fan")
    time = datetime(2026, 1, 31, 9, 30, tzinfo=UTC)
    assert draft == Draft(BMC, "FAN", "error", "7", condition="fan3", payload={"rpm": 0}, time=time)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_byte_order_marks_and_terminators_are_forgiven(encoding):
    assert read('{"name": "FAN"}\r\n\0'.encode(encoding)) == Draft(BMC, "FAN")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (b"fan failed", "not valid JSON"),
        (b'{"name": "\xff"}', "not UTF-8"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b" " * 300_000, "the limit is", id="large"),
        ([], "one JSON object"),
        ({}, "needs a name"),
        ({"name": "A", "NAME": "B"}, "twice"),
        ({"name": "A", "rpm": 0}, "no field 'rpm'"),
        ({"name": "A", "job": "llama"}, "no field 'job'"),
        ({"name": "A", "owner": "root"}, "no field 'owner'"),
        ({"name": "A", "space": "ftb.npu.ascend"}, "another space"),
        ({"name": "A", "closes": "false"}, "true or false"),
        ({"name": "A", "time": 5}, "time must be"),
        ({"name": "ftb_mpi_procs_restarted"}, "built-in"),
    ],
)
def test_a_bad_message_is_refused_with_its_cause(fields, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(fields)


def test_no_built_in_event_gets_in_under_any_spelling_or_space():
    for kind in catalog.KINDS.values():
        attempts = [(BMC, kind.name.lower())] * kind.guarded_everywhere
        if kind.space != SWITCH:
            attempts += [(kind.space.upper(), kind.name), (kind.space, "A"), (SWITCH, kind.name)]
        for space, name in attempts:
            with pytest.raises(InvalidInput, match=r"built.in|takes SWITCH_FAULT only"):
                read(SWITCH_FAULT | {"name": name}, space)


def test_a_sites_own_alarm_may_still_be_called_node_fault():
    assert read({"name": "NODE_FAULT"}).space == BMC


def test_only_allowed_spaces_get_in():
    allowed = AllowedSpaces(["SITE.bmc.all"])
    assert read({"name": "A"}, BMC, allowed)
    with pytest.raises(InvalidInput, match="not allowed"):
        read({"name": "A"}, "site.bmc2.fan", allowed)


def test_a_switch_fault_needs_its_space_to_be_named_and_what_an_agent_reads():
    assert read(SWITCH_FAULT, SWITCH).payload == {"code": "7"}
    assert read(SWITCH_FAULT | {"payload": None, "closes": True}, SWITCH).closes
    with pytest.raises(InvalidInput, match="not allowed"):
        read(SWITCH_FAULT, SWITCH, AllowedSpaces(["*.*.*"]))
    for field in ("node", "condition", "payload"):
        with pytest.raises(InvalidInput, match=field):
            read(SWITCH_FAULT | {field: None}, SWITCH)


@pytest.mark.parametrize("pattern", ["site", "site.b*.x", "FTB.npu.ascend", "ftb.*.*", ""])
def test_a_malformed_or_built_in_space_cannot_be_allowed(pattern):
    with pytest.raises(InvalidInput):
        AllowedSpaces([pattern])


def test_nothing_that_a_bridge_says_is_an_alarm():
    event, _ = from_draft(Draft(BMC, "FAN"), "id", "bmc", 0)
    assert read(messages.event_body(event, 10_000)) is None
    assert read(messages.event_body(event, 0)) is None
    assert read(messages.gap_report("b", "why")) is None
    assert read(messages.rejection_report("b", "topic", b"\xff", "why")) is None


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
VALUES = st.recursive(ATOMS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))
KEYS = st.sampled_from(["space", "severity", "node", "condition", "closes", "time", "payload"])


@given(KEYS, VALUES | st.sampled_from(["0001-01-01T00:00+14:00", "2026-01-31", "\ud800", 2**70]))
def test_any_value_is_taken_or_refused_and_never_crashes(key, value):
    with contextlib.suppress(InvalidInput):
        event, _ = from_draft(read({"name": "FAN", key: value}), "id", "bridge", 0)
        assert (event.space, event.name, event.job) == (BMC, "FAN", None)
