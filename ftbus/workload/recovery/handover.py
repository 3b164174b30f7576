"""Decides from which step a new process group goes on, and who sends what to whom.

It is pure. Each rank makes an `Offer` of what it holds, and rank 0 turns the offers into one
`Assignment` for each rank. A step is named by the count of steps that are finished.
"""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

Address = tuple[str, int]


class SnapshotLabel(Struct, frozen=True, array_like=True):
    """This says whose state a snapshot holds, and of which step."""

    rank: int
    step: int
    whole: bool  # it holds all of the rank's state, and not just what differs between replicas
    final: bool = True  # it was taken at the step's end, and not after its last backward pass


class Offer(Struct):
    """This is what one rank brings to a new group."""

    node: str
    address: Address  # where it receives snapshots
    snapshots: tuple[SnapshotLabel, ...] = ()  # its own, and its copies of another rank's
    replica_step: int | None = None  # of its replicated state, if that is intact


class Assignment(Struct):
    """This is what one rank does before it trains."""

    step: int | None  # None: no copy is intact, so the rank loads the program's checkpoint
    buddy: Address | None = None  # keeps the copy of this rank's snapshots
    buddy_is_near: bool = False  # it is on this rank's node, and would be lost with it
    buddy_has_copy: bool = False
    donor: int | None = None  # sends this rank the replicated state
    recipients: list[int] = []  # get the replicated state from this rank
    awaited: SnapshotLabel | None = None  # this rank's snapshot, which another rank sends back
    returns: list[tuple[SnapshotLabel, Address]] = []  # the copies that this rank sends back


def assign(offers: Sequence[Offer]) -> list[Assignment]:
    """Return each rank's part in going on from the latest step that can be restored."""
    holders = defaultdict[SnapshotLabel, list[int]](list)
    for holder, offer in enumerate(offers):
        for label in offer.snapshots:
            holders[label].append(holder)
    replica_step = max((o.replica_step for o in offers if o.replica_step is not None), default=None)
    whole = replica_step is None
    step = _latest_whole_step(list(holders), len(offers)) if whole else replica_step
    assignments = [Assignment(step) for _ in offers]
    for rank, buddy in choose_buddies([offer.node for offer in offers]).items():
        own = assignments[rank]
        own.buddy, own.buddy_is_near = (
            offers[buddy].address,
            offers[buddy].node == offers[rank].node,
        )
        if step is None:
            continue
        own.buddy_has_copy = buddy in holders[SnapshotLabel(rank, step, whole)]
        labels = (SnapshotLabel(rank, step, whole, final) for final in (True, False))
        best = next((label for label in labels if holders[label]), None)
        if best and rank not in holders[best]:
            own.awaited = best
            assignments[holders[best][0]].returns.append((best, offers[rank].address))
    if not whole:
        donors = [rank for rank, offer in enumerate(offers) if offer.replica_step == step]
        behind = [rank for rank, offer in enumerate(offers) if offer.replica_step != step]
        for turn, rank in enumerate(behind):
            donor = assignments[rank].donor = donors[turn % len(donors)]
            assignments[donor].recipients.append(rank)
    return assignments


def _latest_whole_step(labels: Sequence[SnapshotLabel], size: int) -> int | None:
    ranks_by_step = defaultdict[int, set[int]](set)
    for label in labels:
        if label.whole:
            ranks_by_step[label.step].add(label.rank)
    everyone = set(range(size))
    return max((step for step, ranks in ranks_by_step.items() if ranks >= everyone), default=None)


def choose_buddies(nodes: Sequence[str]) -> dict[int, int]:
    """Give each rank a buddy of its own, on another node for as many ranks as possible.

    With the ranks lined up by node, a shift by the largest node's count leads out of every node,
    unless that node has more than half of the ranks.
    """
    by_node = defaultdict[str, list[int]](list)
    for rank, node in enumerate(nodes):
        by_node[node].append(rank)
    line = [rank for ranks in by_node.values() for rank in ranks]
    shift = max(map(len, by_node.values())) if len(by_node) > 1 else 1
    pairs = zip(line, line[shift:] + line[:shift], strict=True)
    return {rank: buddy for rank, buddy in pairs if buddy != rank}
