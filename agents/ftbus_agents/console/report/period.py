"""Reads the period of a report, and writes times. Days and months are those of the local zone."""

import contextlib
import re
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta

import typer

from ftbus import InvalidInput
from ftbus.cli.options import duration
from ftbus.incidents.periods import Period

_USUAL_S = 30 * 86400
_YEARS = range(1971, 2200)
_FORMS = "a date, a month, a time or an age, such as 2027-03-01, 2027-03, 2027-03-01T08:00 or 7d"


def read_period(since: str | None, until: str | None, month: str | None, now: float) -> Period:
    """Return the period's start and end. It includes a day or a month that is named as its end."""
    if month is not None:
        if since is not None or until is not None:
            raise InvalidInput("give a month, or since and until, but not both")
        start, end = _read_month(month, now)
    else:
        end = now if until is None else _read_time(until, "until", now)[1]
        start = min(end, now) - _USUAL_S if since is None else _read_time(since, "since", now)[0]
    if start >= now:
        raise InvalidInput(f"the period begins at {zoned(start)}, which is not in the past")
    if start >= end:
        raise InvalidInput(f"the period begins at {zoned(start)}, and must end later than that")
    return start, min(end, now)


def _read_month(text: str, now: float) -> Period:
    this = _first_of_month(datetime.fromtimestamp(now))
    first = {"this": this, "last": _first_of_month(this - timedelta(days=1))}.get(text)
    if first is None and re.fullmatch(r"[0-9]{4}-[0-9]{2}", text):
        with contextlib.suppress(ValueError):
            first = datetime.fromisoformat(f"{text}-01")
    if first is None or first.year not in _YEARS:
        raise InvalidInput(f"a month is `last`, `this` or such as 2027-03, not {text[:40]!r}")
    return first.timestamp(), _next_month(first).timestamp()


def _read_time(text: str, what: str, now: float) -> Period:
    """Return the first and the last moment that the text stands for."""
    if re.fullmatch(r"[0-9]{4}-[0-9]{2}", text := text.strip()):
        return _read_month(text, now)
    with contextlib.suppress(ValueError, OverflowError, typer.BadParameter):
        if re.match(r"[0-9]{4}-[0-9]{2}-[0-9]{2}($|[Tt ])", text):
            first = datetime.fromisoformat(text)
            last = first + timedelta(days=len(text) == len("2027-03-01"))
        else:  # a bare number may be meant as a year, so an age needs its unit
            first = last = datetime.fromtimestamp(now - duration(text if text[-1:] > "9" else ""))
        if first.year in _YEARS:
            return first.timestamp(), last.timestamp()
    raise InvalidInput(f"{what} must be {_FORMS}, not {text[:40]!r}")


def _first_of_month(time: datetime) -> datetime:
    return datetime(time.year, time.month, 1)


def _next_month(first: datetime) -> datetime:
    return _first_of_month(first + timedelta(days=32))


def slices(start: float, end: float) -> tuple[str, list[tuple[str, Period]]]:
    """Cut a period along the calendar, for a chart. Return the unit, and each slice's label."""
    days, first = (end - start) / 86400, datetime.fromtimestamp(start)
    midnight = datetime(first.year, first.month, first.day)
    if days > 4 * 365:
        unit, form = "year", "%Y"
        edges = _edges(datetime(first.year, 1, 1), lambda at: at.replace(year=at.year + 1))
    elif days > 200:
        unit, form, edges = "month", "%Y-%m", _edges(_first_of_month(first), _next_month)
    elif days > 63:
        monday = midnight - timedelta(first.weekday())
        unit, form, edges = "week", "%m-%d", _edges(monday, lambda at: at + timedelta(7))
    elif days > 2.5:
        unit, form, edges = "day", "%m-%d", _edges(midnight, lambda at: at + timedelta(1))
    else:  # counted in seconds, since the clock may repeat an hour
        unit, size = ("hour", 3600) if days > 1 / 12 else ("minute", 60)
        form, edges = "%H:%M", map(float, range(int(midnight.timestamp()), 2**40, size))
    found, left = [], next(edges)
    while left < end:
        if (right := next(edges)) > start:
            label = datetime.fromtimestamp(max(left, start) if unit == "week" else left)
            found.append((f"{label:{form}}", (max(left, start), min(right, end))))
        left = right
    return unit, found


def _edges(first: datetime, following: Callable[[datetime], datetime]) -> Iterator[float]:
    while True:
        yield first.timestamp()
        first = following(first)


def local(time: float) -> datetime:
    return datetime.fromtimestamp(time).astimezone()


def utc_offset(time: datetime) -> str:
    """Return such as "UTC+08:00". A zone's short name will not do: CST is three zones."""
    return "UTC" + time.isoformat(timespec="minutes")[16:22]


def zoned(time: float) -> str:
    return f"{(at := local(time)):%Y-%m-%d %H:%M} {utc_offset(at)}"


def zoned_period(start: float, end: float) -> str:
    """Return both times, with one offset if it is the same for both."""
    first, last = zoned(start), zoned(end)
    return f"{first.removesuffix(last[last.index(' UTC') :])} to {last}"
