"""Spreads members over places, such as zones or racks, by weight, as a job grows and shrinks.

The scores are those of tidb-operator's topology scheduler, in integers so that ties are exact.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from ftbus import InvalidInput

Labels = Mapping[str, str]
M = TypeVar("M", bound=Hashable)


class Spread(Generic[M]):
    """Tracks which member is in which place, and says where to add or remove the next one.

    A place is referred to by its index in the list that was given.
    """

    def __init__(self, places: Iterable[tuple[Labels, int]]) -> None:
        self._index: dict[frozenset[tuple[str, str]], int] = {}
        self._weights: list[int] = []
        for labels, weight in places:
            if not labels or weight < 1:
                raise InvalidInput("each place to spread over needs labels, and a weight from 1")
            if frozenset(labels.items()) in self._index:
                raise InvalidInput(f"the place {dict(labels)} is given twice")
            self._index[frozenset(labels.items())] = len(self._weights)
            self._weights.append(weight)
        self._total = sum(self._weights)
        self._counts = [0] * len(self._weights)
        self._members: dict[M, int | None] = {}  # None: in none of the places

    def add(self, member: M, labels: Labels) -> None:
        self.remove(member)
        place = self._members[member] = self._index.get(frozenset(labels.items()))
        if place is not None:
            self._counts[place] += 1

    def remove(self, member: M) -> None:
        if (place := self._members.pop(member, None)) is not None:
            self._counts[place] -= 1

    def members(self, place: int | None) -> list[M]:
        return [member for member, at in self._members.items() if at == place]

    def next_add(self, eligible: Container[int] | None = None) -> list[int]:
        """Return the places that tie for the next member: empty ones, else the furthest short."""
        places = [at for at in range(len(self._counts)) if eligible is None or at in eligible]
        empty = [place for place in places if not self._counts[place]]
        return _best(empty or places, self._shortfall())

    def next_remove(self) -> list[int | None]:
        """Return the places that tie to lose a member: those furthest over their share.

        Members in none of the places go first, and a place's only member goes last.
        """
        if None in self._members.values():
            return [None]
        shortfall = self._shortfall()
        crowded = [place for place, count in enumerate(self._counts) if count > 1]
        places = crowded or [place for place, count in enumerate(self._counts) if count]
        return [*_best(places, lambda place: -shortfall(place))]

    def _shortfall(self) -> Callable[[int], int]:
        """Return a function that scores how far a place is below its weighted share."""
        placed, weights, counts = sum(self._counts), self._weights, self._counts
        return lambda place: weights[place] * placed - counts[place] * self._total


def _best(places: list[int], score: Callable[[int], int]) -> list[int]:
    scores = list(map(score, places))
    highest = max(scores, default=0)
    return [place for place, each in zip(places, scores, strict=True) if each == highest]
