"""Prints lines, tables and JSON. Text from a user, a file or the bus goes through `plain`."""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ftbus.cli.text import escape_controls

SEVERITY_STYLES = {
    "info": "green",
    "warning": "yellow",
    "error": "red",
    "fatal": "bold white on red",
}


def plain(text: object, style: str = "") -> Text:
    """Make text that Rich shows literally, with no markup, emoji codes or terminal escapes."""
    return Text(escape_controls(text), style)


@cache
def console() -> Console:
    # Into a pipe or a file, a row stays on one line for grep.
    width = None if Console().is_terminal else 1000
    return Console(highlight=False, markup=False, emoji=False, width=width)


def say(*parts: Text | str) -> None:
    """Print one line, made of the parts with a blank between them."""
    line = Text(" ").join(part if isinstance(part, Text) else plain(part) for part in parts)
    console().print(line, soft_wrap=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, with no borders and no blanks at the ends of lines."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        cells = ("" if cell is None else cell for cell in row)
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in cells))
    for line in console().render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console().print(text, soft_wrap=True)


def print_json(value: Any) -> None:
    """Print JSON as one line of ASCII, which is safe in any terminal and locale."""
    print(json.dumps(value, separators=(",", ":")).replace("\x7f", "\\u007f"), flush=True)
