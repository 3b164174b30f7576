"""Charts as inline SVG, for the pages of `ftbus report` and `ftbus backtest`.

A page's style sheet gives them their look. `STYLE` is the backtest's, in which two series differ
in dashes and hatching as well as colour.
"""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 860, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 24, 12, 44
_SERIES = ("first", "second")  # classes, which the page styles
_TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))

STYLE = """
svg { width: 100%; height: auto; font-size: 13px; }
svg.key { width: 44px; height: 14px; vertical-align: middle; margin-right: 6px; }
.grid { stroke: #ddd; }
polyline { fill: none; stroke-width: 2; stroke-linejoin: round; }
polyline.first { stroke: #b45309; stroke-dasharray: 6 3; }
polyline.second { stroke: #123f7a; }
rect.first { fill: url(#hatch); stroke: #b45309; }
rect.second { fill: #123f7a; }
rect.shared { fill: #666; }
"""
DEFINITIONS = (
    '<svg style="position:absolute;width:0;height:0" aria-hidden="true">'
    '<pattern id="hatch" width="5" height="5" patternUnits="userSpaceOnUse" '
    'patternTransform="rotate(45)"><path d="M1 0V5" stroke="#b45309" stroke-width="2"/></pattern>'
    "</svg>"
)


def key(series: int, *, for_bars: bool = False) -> str:
    """Return the sample that a legend shows for the first or the second configuration."""
    shape = 'rect x="1" y="1" width="42" height="12"' if for_bars else 'polyline points="0,7 44,7"'
    return f'<svg class="key" aria-hidden="true"><{shape} class="{_SERIES[series]}"/></svg>'


def lines(title: str, series: Sequence[Sequence[tuple[float, float]]], duration_s: float) -> str:
    """Draw a line for each series. A point is a share of the duration, and a value."""
    top, axes = _axes(max(value for each in series for _, value in each), duration_s)
    for style, points in zip(_SERIES, series, strict=True):
        path = " ".join(f"{_x(share):.1f},{_y(value / top):.1f}" for share, value in points)
        axes.append(f'<polyline class="{style}" points="{path}"/>')
    return _svg(title, _HEIGHT, axes)


def columns(title: str, values: Sequence[int], duration_s: float) -> str:
    """Draw a column for each of the equal periods of the duration."""
    top, parts = _axes(max(5, *values), duration_s)
    width = _x(1 / len(values)) - _x(0) - 1
    parts += (
        f'<rect class="shared" x="{_x(at / len(values)):.1f}" y="{_y(value / top):.1f}" '
        f'width="{width:.1f}" height="{_y(0) - _y(value / top):.1f}"/>'
        for at, value in enumerate(values)
        if value
    )
    return _svg(title, _HEIGHT, parts)


def bars(title: str, groups: Mapping[str, Sequence[float]]) -> str:
    """Draw a pair of horizontal bars for each label."""
    left, room, row = 130, _WIDTH - 230, 54
    largest = max(value for each in groups.values() for value in each) or 1
    parts = []
    for at, (label, values) in enumerate(groups.items()):
        parts.append(_text(left - 10, at * row + 28, label, "end"))
        for series, value in enumerate(values):
            y, width = at * row + 4 + series * 21, room * value / largest
            parts.append(
                f'<rect class="{_SERIES[series]}" x="{left}" y="{y}" '
                f'width="{width:.1f}" height="18"/>'
            )
            parts.append(_text(left + width + 6, y + 14, f"{value:,.1f}", "start"))
    return _svg(title, row * len(groups), parts)


class StackedColumn(NamedTuple):
    """A column whose main part is drawn darker than the rest of its total."""

    label: str
    main: int
    total: int
    lacks_data: bool
    description: str


def stacked_columns(title: str, columns: Sequence[StackedColumn]) -> str:
    """Draw the columns. Places are percentages, so the text keeps its size at any width."""
    largest = max(4, *(each.total for each in columns))
    step = _step(largest, 4)
    top, width = step * math.ceil(largest / step), 100 / len(columns)
    parts = [
        '<pattern id="no-data-hatch" width="6" height="6" patternUnits="userSpaceOnUse" '
        'patternTransform="rotate(45)"><path d="M1 0V6"/></pattern>'
    ]
    for value in range(0, round(top) + 1, round(step)):
        y = f"{100 - 100 * value / top:.2f}%"
        parts.append(f'<line class="grid" x2="100%" y1="{y}" y2="{y}"/>')
        parts.append(f'<text x="-8" y="{y}" dy="4" text-anchor="end">{value:,}</text>')

    def bar(style: str, at: int, share: float, margin: float, inside: str = "") -> str:
        across = f'x="{(at + margin) * width:.2f}%" width="{(1 - 2 * margin) * width:.2f}%"'
        down = f'y="{100 - 100 * share:.2f}%" height="{100 * share:.2f}%"'
        return f'<rect class="{style}" {across} {down}>{inside}</rect>'

    every = math.ceil(len(columns) / 12)
    for at, each in enumerate(columns):
        parts += [bar("unknown", at, 1, 0)] * each.lacks_data
        parts += [bar("rest", at, each.total / top, 0.16), bar("main", at, each.main / top, 0.16)]
        tip = escape(f"{each.label}: {each.description}")
        parts.append(bar("hover", at, 1, 0, f"<title>{tip}</title>"))
        if at % every == 0:  # a narrow screen hides the minor labels
            place = f'x="{(at + 0.5) * width:.2f}%" y="100%" dy="18" text-anchor="middle"'
            style = ' class="minor"' * bool(at // every % 3 and len(columns) > 4)
            parts.append(f"<text {place}{style}>{escape(each.label)}</text>")
    head = f'<svg height="170" role="img" aria-label="{escape(title)}">'
    return "\n".join((head, *parts, "</svg>"))


def cell_bar(share: float) -> str:
    """Draw a bar for a table's cell, beside the number that it shows."""
    bar = f'<rect class="main" width="{100 * share:.1f}%" height="10" rx="2"/>'
    return f'<svg height="10" aria-hidden="true">{bar}</svg>'


def _axes(largest: float, duration_s: float) -> tuple[float, list[str]]:
    """Return the value at the top of the chart, and the SVG of its grid and labels."""
    step = _step(largest or 1, 5)
    count = max(1, math.ceil(largest / step))
    parts = []
    for at in range(count + 1):
        y = _y(at / count)
        parts.append(f'<path class="grid" d="M{_x(0)} {y:.1f}H{_x(1)}"/>')
        parts.append(_text(_LEFT - 8, y + 4, f"{at * step:,.10g}", "end"))
    unit, size = next((each for each in _TIME_UNITS if duration_s >= 2 * each[1]), ("seconds", 1))
    length = duration_s / size
    tick = _step(length, 10)
    for at in range(int(length / tick) + 1):
        parts.append(_text(_x(at * tick / length), _y(0) + 18, f"{at * tick:,.10g}", "middle"))
    parts.append(_text(_x(0.5), _HEIGHT - 6, f"{unit} from the start", "middle"))
    return count * step, parts


def _step(largest: float, most: int) -> float:
    """Return the least round step that reaches `largest` in `most` steps."""
    power: float = 10.0 ** math.floor(math.log10(largest / most))
    return next((each * power for each in (1, 2, 5) if each * power * most >= largest), 10 * power)


def _x(share: float) -> float:
    return _LEFT + share * (_WIDTH - _LEFT - _RIGHT)


def _y(share: float) -> float:
    return _TOP + (1 - share) * (_HEIGHT - _TOP - _BOTTOM)


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(title: str, height: int, parts: list[str]) -> str:
    head = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}">'
    return "\n".join((head, *parts, "</svg>"))
