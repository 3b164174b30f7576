"""Says where each rank of a grant is, and encodes that in a form that fits into one event."""

import itertools
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from ftbus import catalog
from ftbus.hostlist import compress, expand

scheduling = catalog.scheduling

# Matches a node name that a host list cannot express. Such a node gets no jobs.
UNLISTABLE = re.compile(r"[\[\],]|^\s|\s$")

Devices = tuple[int, ...]


class NodeShare(NamedTuple):
    """One node's part of a placement."""

    node: str
    devices: tuple[Devices, ...]  # of each rank


class Layout:
    """The node and the chips of each of a gang's ranks. It is never changed once made."""

    def __init__(self, nodes: dict[str, dict[int, Devices]]) -> None:
        self.nodes = nodes  # node -> rank -> its chips
        self.count = sum(map(len, nodes.values()))

    @cached_property
    def chips(self) -> dict[str, frozenset[int]]:
        return {node: _chips_of(*ranks.values()) for node, ranks in self.nodes.items()}

    @cached_property
    def seats(self) -> dict[str, tuple[scheduling.Seat, ...]]:
        return {node: _seats_of(*ranks.items()) for node, ranks in self.nodes.items()}

    def without(self, gone: Iterable[int]) -> "Layout":
        """Return the layout without these ranks, and without the nodes that they leave empty."""
        if not (gone := set(gone)):
            return self
        kept = {
            node: {rank: devices for rank, devices in ranks.items() if rank not in gone}
            for node, ranks in self.nodes.items()
        }
        return Layout({node: ranks for node, ranks in kept.items() if ranks})


# Jobs lay their ranks out alike, so they share these two, which would take 5 KiB for each node.
@lru_cache(maxsize=256)
def _chips_of(*ranks: Devices) -> frozenset[int]:
    return frozenset(itertools.chain(*ranks))


@lru_cache(maxsize=8192)
def _seats_of(*ranks: tuple[int, Devices]) -> tuple[scheduling.Seat, ...]:
    return tuple(scheduling.Seat(device=at, rank=rank) for rank, devices in ranks for at in devices)


def decode_placement(placement: Sequence[scheduling.Block]) -> Layout:
    ranks = itertools.count()
    hosts = ((node, block.devices) for block in placement for node in expand(block.hosts))
    return Layout({node: {next(ranks): each for each in devices} for node, devices in hosts})


def encode_placement(shares: Iterable[NodeShare]) -> tuple[scheduling.Block, ...]:
    """Merge the nodes that give the same chips into one block. Ranks are numbered in that order."""
    alike: dict[tuple[Devices, ...], list[str]] = {}
    for share in shares:
        alike.setdefault(share.devices, []).append(share.node)
    return tuple(
        scheduling.Block(hosts=compress(nodes), devices=devices) for devices, nodes in alike.items()
    )
