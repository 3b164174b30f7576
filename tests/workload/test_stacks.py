"""What a guard says of its main thread, and what the verdict on a hang makes of the answers."""

import json
import threading

import pytest

from ftbus import limits
from ftbus.events.catalog.ranks import FRAME_CHARS, STACK_FRAMES, Hang, Pulse
from ftbus.workload import rules, stacks
from tests.support.waiting import until_blocking

LOADING = Pulse(step=3, stack=("load (train.py:4)", "main (train.py:9)"), waiting=False)
LOGGING = Pulse(step=3, stack=("log (train.py:6)",), waiting=False)
REDUCING = Pulse(step=3, stack=("all_reduce (c10d.py:1)",), waiting=True)
AT_BARRIER = Pulse(step=3, stack=("barrier (c10d.py:2)",), waiting=True)


@pytest.mark.parametrize(
    ("answers", "blamed"),
    [
        ([REDUCING, LOADING], [1]),
        ([LOADING, LOADING, REDUCING], [0, 1]),
        ([REDUCING, AT_BARRIER, LOADING], [2]),
        ([REDUCING, AT_BARRIER, REDUCING], [1]),
        ([LOGGING, LOGGING, LOADING], [2]),
        ([LOGGING, LOADING], []),
        ([REDUCING, REDUCING], []),
        ([REDUCING, REDUCING, LOADING, Pulse(step=3)], []),  # the last, an older guard, may be it
        ([REDUCING.model_copy(update={"step": 2}), LOADING], [0]),
    ],
)
def test_the_rank_that_differs_is_blamed(answers, blamed):
    assert rules.first_to_stop(dict(enumerate(answers)), set())[0] == blamed


def test_the_verdict_fits_an_event_however_many_stacks_there_are_and_however_long():
    def answer(rank):
        return Pulse(stack=(f"{rank % 20}" + "\U0001f600" * 500,) * 50)

    blamed = [rank for rank in range(4096) if rank % 20]
    groups = rules.group_stacks({rank: answer(rank) for rank in range(4096)}, blamed)
    assert [group.ranks[0] for group in groups] == [1, 2, 3, 4, 5, 0]
    assert (groups[0].count, len(groups[0].ranks)) == (205, 128)
    verdict = Hang(stacks=groups).model_dump_json() + json.dumps(blamed, separators=(",", ""))
    assert len(verdict.encode()) < limits.EVENT_BYTES - 4096


def seen_while(line, depth=0):
    """Blocks the main thread in `line`, whose names all stand for a lock's compiled `acquire`."""
    (lock := threading.Lock()).acquire()
    seen = []

    def look():
        try:
            until_blocking(lambda: stacks.main_thread_stack()[0][0].startswith("<module>"))
            seen.append(stacks.main_thread_stack())
        finally:
            lock.release()

    class Anything:
        def __getattr__(self, name):
            return lock.acquire if name not in ("later", "quick") else lambda *_: self

    code = compile(line, "/a/b/" + "c" * depth + "\udcff.py", "exec")
    (thread := threading.Thread(target=look)).start()
    exec(code, {"it": Anything(), "sleep": lock.acquire})
    thread.join()
    return seen[0]


@pytest.mark.parametrize(
    ("line", "waiting"),
    [
        ("it.Allreduce(1)", True),
        ("it.quick().item()", True),
        ("it._broadcast_coalesced(1)", True),
        ("(it\n  .barrier(\n 1))", True),
        ("sleep(1)", False),
        ("it.barrier and sleep(1)", False),
        ("it.later(sleep(1), it.all_reduce)", False),
    ],
)
def test_a_compiled_collective_is_known_by_its_name(line, waiting):
    stack, found = seen_while(line)
    assert (stack[0].partition(":")[0], found) == ("<module> (b/?.py", waiting)


def test_a_stack_is_bounded():
    stack, _ = seen_while("sleep(1)", depth=999)
    assert (len(stack), len(stack[0])) == (STACK_FRAMES, FRAME_CHARS)
