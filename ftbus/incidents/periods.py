"""Adds and subtracts periods of time. The end of one that is not over may be infinite."""

from collections.abc import Iterable

Period = tuple[float, float]  # a start and an end


def merged(periods: Iterable[Period]) -> list[Period]:
    """Return the time that the periods cover, as periods that are in order and do not touch."""
    found: list[Period] = []
    for start, end in sorted(periods):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        elif start < end:
            found.append((start, end))
    return found


def without(periods: list[Period], holes: list[Period]) -> list[Period]:
    """Return the parts of the periods that no hole covers. Both lists must be `merged`."""
    left: list[Period] = []
    for start, end in periods:
        for hole_start, hole_end in holes:
            if hole_start < end and hole_end > start:
                left.append((start, hole_start))
                start = hole_end
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]


def overlap_s(start: float, end: float, periods: Iterable[Period]) -> float:
    """Return how much of the time from `start` to `end` lies in the periods, which are `merged`."""
    return sum(max(0.0, min(end, last) - max(start, first)) for first, last in periods)
