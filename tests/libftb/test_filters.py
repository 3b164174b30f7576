"""One table for C and Python: what the original answered, with its two bugs corrected."""

from datetime import UTC, datetime

import pytest

from ftbus.events.event import Event
from ftbus.events.filters import BadFilter, parse_filter
from tests.libftb.rig import NODE

MATCH, NO_MATCH = "match", "no match"
VECTORS = {
    "": MATCH,
    "SEVERITY = Error": MATCH,
    "severity=all": MATCH,
    "jobid=j1": MATCH,
    "host_name=127.0.0.1": MATCH,
    "client_name=all": MATCH,
    "event_space=ftb.all.agent": MATCH,
    "event_space=FTB.NPU.ALL": MATCH,
    "severity=warning": NO_MATCH,
    "event_space=ftb.npu.ag": NO_MATCH,
    "event_name=EV_*": NO_MATCH,
    "event_name=EV_A,event_space=x.npu.agent": NO_MATCH,
    "  ": -14,
    "jobid": -14,
    "severity=error,": -14,
    "severity=error,severity=error": -14,
    "hostname=x": -15,
    "severity=bad": -16,
    "jobid=0123456789abcdef": -16,
    "client_name=n-1 x": -16,
    "event_space=ftb.npu.*": -2,
    "event_space=ftb.npu.agent.x": -2,
    "jobid=J1=x": MATCH,
    "event_name=EV_A,severity=info,event_space=ftb.os.linux": NO_MATCH,  # the original matched
    "event_space=ftb.npu": -2,  # the original crashed
    # These follow from the original's rules.
    "event_space=FTB.NPU.AGENT , jobid=J1,event_name=EV_A, client_name=SHELL0 ": MATCH,
    "jobid=J2": NO_MATCH,
    "host_name=n2": NO_MATCH,
    "client_name=other": NO_MATCH,
    "=x": -14,
    "jobid=": -14,
    ",".join(["key=value"] * 11): -14,
    "job id=J1": -15,
    f"event_name={'x' * 32}": -16,
    f"host_name={'x' * 64}": -16,
}


@pytest.mark.parametrize(("text", "expected"), VECTORS.items())
def test_python_gives_ftbs_answer(text, expected):
    now = datetime.now(UTC)
    names = {"space": "ftb.npu.agent", "name": "ev_a", "job": "J1", "client": "shell0"}
    event = Event(id="1", time=now, stored=now, severity="error", node=NODE, **names)
    try:
        answer = MATCH if parse_filter(text).matches(event) else NO_MATCH
    except BadFilter as error:
        answer = error.ftb_code
    assert answer == expected


@pytest.mark.cc
@pytest.mark.xdist_group("libftb")
def test_c_gives_ftbs_answers(shell, space):
    shell.connect("ftb.npu.agent", job="J1", ev_a="error", MARK="fatal")
    numbered = list(enumerate(VECTORS.items(), 1))
    for number, (text, expected) in numbered:
        shell.connect(space, client=number)
        code = shell.code("subscribe", number, number, text)
        assert code == (0 if expected in (MATCH, NO_MATCH) else expected), text
        if expected == NO_MATCH:  # once MARK has come to this client, ev_a would have
            shell.subscribe("event_name=MARK", client=number, subscription=64 + number)
    shell.publish("ev_a")
    shell.publish("MARK")
    for number, (text, expected) in numbered:
        if expected == MATCH:
            while (name := shell.next(number).name) != "ev_a":
                assert name != "MARK", text
        elif expected == NO_MATCH:
            shell.next(64 + number)
            assert shell.code("poll", number) == -17, text
