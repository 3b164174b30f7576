"""What passes between a guard and a wrapper, which may be of different releases."""

import json

import msgspec
import pytest

from ftbus.workload.identity import WRAPPED, Identity, Overrides, identify
from ftbus.workload.nesting import GuardAttached, GuardMessage, IncidentHandled
from ftbus.workload.rules import Ending


@pytest.mark.parametrize(
    ("message", "released"),
    [
        (GuardAttached(decides=True, same_rank=False), ["attach", True, False]),
        (IncidentHandled("e1"), ["spare", "e1"]),
        (Ending(77, "rank 1 died: é"), ["end", 77, "rank 1 died: é", None]),
    ],
)
def test_a_guards_messages_keep_their_released_form(message, released):
    assert json.loads(msgspec.json.encode(message)) == released
    assert msgspec.json.decode(json.dumps(released), type=GuardMessage) == message


def test_the_identity_that_a_wrapper_hands_down_keeps_its_released_form():
    released = {
        "job": "train", "attempt": "1", "rank": 0, "size": 2, "devices": [3], "logic_ids": [],
        "attempt_is_unique": True, "scheduled": True, "launcher_sign": "", "origin": "=",
        "inherited": False, "doubts": [],
    }  # fmt: skip
    wrappers = Identity("train", "1", 0, 2, (3,), (), True, True, origin="=")
    assert json.loads(wrappers.as_json()) == released
    guards = identify({WRAPPED: json.dumps(released)}, Overrides(), "fallback")
    assert guards == msgspec.structs.replace(wrappers, inherited=True)
