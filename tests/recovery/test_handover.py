"""What needs no PyTorch: who gives what to whom, the slots, and the arguments."""

import collections
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ftbus
from ftbus.workload.recovery.buddies import BuddyLinks
from ftbus.workload.recovery.handover import Offer, SnapshotLabel, assign, choose_buddies
from ftbus.workload.recovery.snapshots import SnapshotSlots
from tests.support.needs import absent, program


def offer(rank, *labels, replica=None):
    return Offer("n1", ("host", rank), labels, replica)


def whole(rank, step):
    return SnapshotLabel(rank, step, whole=True)


@given(st.lists(st.sampled_from("abcd"), min_size=2, max_size=24))
def test_each_rank_has_a_buddy_of_its_own_and_as_few_as_possible_share_its_node(nodes):
    buddies = choose_buddies(nodes)
    assert sorted(buddies) == sorted(buddies.values()) == list(range(len(nodes)))
    assert all(rank != buddy for rank, buddy in buddies.items())
    near = sum(nodes[rank] == nodes[buddy] for rank, buddy in buddies.items())
    assert near == max(0, 2 * max(collections.Counter(nodes).values()) - len(nodes))


def test_a_rank_alone_has_no_buddy():
    [alone] = assign([offer(0, whole(0, 4))])
    assert (alone.step, alone.buddy) == (4, None)


def test_the_furthest_replicas_give_and_share_the_work():
    steps = [None, 16, 15, 16, None]
    assignments = assign([offer(rank, replica=step) for rank, step in enumerate(steps)])
    assert {each.step for each in assignments} == {16}
    assert [each.donor for each in assignments] == [1, None, 3, None, 1]
    assert [each.recipients for each in assignments] == [[], [0, 4], [], [2], []]


def test_shards_go_back_to_the_latest_step_that_every_rank_has_somewhere():
    assignments = assign(
        [
            offer(0, whole(0, 7), whole(0, 8), whole(2, 8), whole(2, 7)),
            offer(1),
            offer(2, whole(2, 7), whole(2, 8), whole(1, 7), whole(1, 6)),
        ]
    )
    assert {each.step for each in assignments} == {7}
    assert [each.awaited for each in assignments] == [None, whole(1, 7), None]
    assert [each.returns for each in assignments] == [[], [], [(whole(1, 7), ("host", 1))]]
    assert [each.buddy_has_copy for each in assignments] == [False, True, True]


def test_a_shard_that_nobody_has_means_the_checkpoint():
    assert {each.step for each in assign([offer(0, whole(0, 7)), offer(1)])} == {None}


@pytest.fixture
def stores():
    made = [SnapshotSlots(lambda *_: None) for _ in range(2)]
    yield made
    for each in made:
        each.close()


def write(store, label, content=b"state", kept_step=None):
    slot = store.slot_for(label, kept_step)
    slot.begin(len(content))[:] = content
    slot.finish(label)
    return slot


def test_the_next_process_finds_a_finished_snapshot_and_no_torn_one(stores):
    first = SnapshotSlots(lambda name, descriptor: kept.update({name: os.dup(descriptor)}))
    kept = {}
    for step in (1, 2):
        write(first, whole(0, step), b"step %d" % step)
    first.slot_for(whole(0, 3), 2).begin(6)[:3] = b"tor"
    first.close()
    for name, descriptor in kept.items():
        stores[0].adopt(name, descriptor)
    assert stores[0].labels() == (whole(0, 2),)
    assert stores[0].find(whole(0, 2)).content == b"step 2"


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=12))
def test_a_replica_always_has_its_own_state_of_the_last_two_steps(steps):
    """A step has some snapshots before its last sums, and maybe one at its end."""
    store = SnapshotSlots(lambda *_: None)
    write(store, SnapshotLabel(0, 0, whole=False))
    for done, (sums, changes_late) in enumerate(steps):
        for final in [False] * sums + [True] * changes_late:
            label = SnapshotLabel(0, done + 1, False, final)
            store.slot_for(label, done).clear()
            needed = {done, done + 1} if final else {max(done - 1, 0), done}
            assert needed <= {each.step for each in store.labels()}
            write(store, label, kept_step=done)
    store.close()


def test_a_buddy_takes_snapshots_only_with_the_secret(stores):
    meeting = "127.0.0.1"
    buddy = BuddyLinks(stores[1], 1, meeting, b"secret")
    for step, secret in enumerate([b"stale!", b"secret"]):
        sender = BuddyLinks(stores[0], 0, meeting, secret)
        sender.connect_to_buddy(buddy.address)
        sender.copy_to_buddy(write(stores[0], whole(0, step), bytes(3_000_000)))
        if step:
            sender.flush()
        else:
            with pytest.raises(ConnectionError):
                sender.flush()
        sender.close()
    buddy.close()
    assert stores[1].labels() == (whole(0, 1),)


def test_a_small_dev_shm_is_a_clear_error_and_no_sigbus():
    unshare = [program("unshare"), "--mount", *(["--map-root-user"] if os.getuid() else [])]
    mount = "mount -t tmpfs -o size=8M tmpfs /dev/shm"
    if subprocess.run([*unshare, "sh", "-c", mount], capture_output=True).returncode:
        absent("this user may not mount a tmpfs")
    code = """
from ftbus.workload.recovery.snapshots import SnapshotSlots
SnapshotSlots(print).reserve(5 * 2**20, own=True)"""
    command = [*unshare, "sh", "-c", f'{mount} && exec "$@"', "sh", sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs about 20 MiB of /dev/shm, which has 8 MiB in all" in done.stderr


async def train_asynchronously(job):
    pass


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda job: job.recover(None), "train must be a function"),
        (lambda job: job.recover(train_asynchronously), "not async"),
        (lambda job: job.recover(print, load="model.pt"), "load must be a function"),
        (lambda job: job.recover(print, backend=1), "backend must be a name"),
        (lambda job: job.recover(print, timeout=60), "timeout must be a timedelta"),
        (lambda job: job.steps(1.5), "count of steps must be a whole number"),
        (lambda job: job.steps(3), "call job.steps in the function"),
    ],
)
def test_a_mistake_is_named_without_pytorch(tmp_path, call, complaint):
    with (
        ftbus.guard(url=f"ipc://{tmp_path}/no-bus") as job,
        pytest.raises(ftbus.InvalidInput, match=complaint),
    ):
        call(job)
    assert "torch" not in sys.modules
