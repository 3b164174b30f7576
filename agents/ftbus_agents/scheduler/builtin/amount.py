"""Arithmetic on chips, cores and memory."""

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple, Self

from ftbus import catalog

_MOST = 2**40 - 1  # that a payload can hold


class Amount(NamedTuple):
    """A quantity of each resource. Its arithmetic and comparisons go resource by resource."""

    chips: int = 0
    cores: int = 0
    memory_mb: int = 0

    @classmethod
    def of(cls, resources: catalog.scheduling.Resources, count: int = 1) -> Self:
        return cls(resources.chips * count, resources.cores * count, resources.memory_mb * count)

    @classmethod
    def total(cls, amounts: Iterable["Amount"]) -> Self:
        return cls(*map(sum, zip(*amounts, strict=True)))

    def payload(self) -> catalog.scheduling.Resources:
        """Convert it for an event or a report. A node may claim any figure, so it is bounded."""
        bounded = {name: min(max(0, each), _MOST) for name, each in self._asdict().items()}
        return catalog.scheduling.Resources(**bounded)

    def plus(self, other: "Amount") -> "Amount":
        return Amount(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def minus(self, other: "Amount") -> "Amount":
        """Subtract, but never go below 0."""
        return Amount(*(max(0, ours - theirs) for ours, theirs in zip(self, other, strict=True)))

    def scaled(
        self, factor: Fraction, rounding: Callable[[Fraction], int] = math.floor
    ) -> "Amount":
        return Amount(*(rounding(each * factor) for each in self))

    def at_most(self, other: "Amount") -> "Amount":
        return Amount(*map(min, self, other))

    def at_least(self, other: "Amount") -> "Amount":
        return Amount(*map(max, self, other))

    def covers(self, other: "Amount") -> bool:
        return all(ours >= theirs for ours, theirs in zip(self, other, strict=True))
