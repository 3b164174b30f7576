"""The light models of `ftbus run` read and write the catalog as pydantic's do."""

import pickle
import random
import subprocess
import sys

import msgspec

from ftbus.health import PROBLEM_KINDS
from ftbus.wire import events as wire
from ftbus.workload import rules
from tests.support.odd import KINDS, odd_draft

READER = """
from ftbus.events.catalog import KINDS
from ftbus.wire.events import decode, encode
from ftbus.workload import rules

def read(body):
    event = decode(body)
    kind, meaning = KINDS[event.name], rules.interpret(event)
    payload = kind.read(event)
    said = meaning and [getattr(meaning, name) for name in meaning.__struct_fields__[1:]]
    written = payload and kind.draft(payload).payload
    return getattr(meaning, "status", None), said, written, encode(event)
"""
IN_A_WRAPPER = f"""
import pickle, sys, ftbus.events
ftbus.events.uses_pydantic = False
{READER}
pickle.dump(list(map(read, pickle.load(sys.stdin.buffer))), sys.stdout.buffer)
assert "pydantic" not in sys.modules
"""
MISFITS = (None, "", "3", "fatal", "ABORT", "restartnpu", 3, 3.0, 2.5, -1, [], [1], {}, {"a": 1})


def read_both_ways(drafts):
    bodies = [wire.from_draft(draft, "id", "client", 1e9)[1] for draft in drafts]
    light = subprocess.check_output(
        [sys.executable, "-c", IN_A_WRAPPER], input=pickle.dumps(bodies)
    )
    exec(READER, namespace := {})
    return zip(map(namespace["read"], bodies), pickle.loads(light), strict=True)


def test_every_kind_is_read_and_written_alike():
    chance = random.Random(0)
    for full, light in read_both_ways([odd_draft(chance, kind, 1e9) for kind in KINDS * 8]):
        assert full[2] is not None and light == full


def with_each_field_spoilt(misfits):
    chance = random.Random(0)
    for kind in (*PROBLEM_KINDS, rules.JOB_EVACUATE) * 4:
        while len(msgspec.json.encode((draft := odd_draft(chance, kind, 1e9)).payload)) > 5000:
            pass
        for name in kind.payload.model_fields:
            rest = {key: each for key, each in draft.payload.items() if key != name}
            for payload in (rest, *({**rest, name: each} for each in misfits)):
                yield type(draft)(**vars(draft) | {"payload": payload})


def test_a_malformed_fault_or_order_means_the_same():
    for full, light in read_both_ways(with_each_field_spoilt(MISFITS)):
        assert light == full


def test_what_only_pydantic_takes_for_a_number_or_a_truth_changes_no_ranks_end():
    for full, light in read_both_ways(with_each_field_spoilt((True, " 3", "yes", "null"))):
        assert light[0] == full[0]
