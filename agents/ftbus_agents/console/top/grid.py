"""A scrolling widget that draws only the cells in sight, so that its length costs nothing."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip


class Grid(ScrollView, can_focus=True):
    """Lays cells out in rows, with a cursor that the keys and the mouse move.

    The cursor stays on the first cell until it is moved. From then on it follows its cell when the
    order changes, for which `identify` gives each cell a key.
    """

    DEFAULT_CSS = """
    Grid {
        border: round $panel-lighten-3; border-title-color: $text; border-subtitle-color: $text;
        background: $background; overflow: hidden scroll; scrollbar-size-vertical: 1;
    }
    Grid:focus { border: double $accent; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Open"),
        *(
            Binding(key, f"move({move})", show=False)
            for key, move in {
                "left": "-1, 0, 0", "right": "1, 0, 0", "up": "0, -1, 0", "down": "0, 1, 0",
                "pageup": "0, 0, -1", "pagedown": "0, 0, 1",
                "home": "0, 0, -1000000", "end": "0, 0, 1000000",
            }.items()
        ),
    ]  # fmt: skip

    @dataclass
    class Chosen(Message):
        """The user has opened a cell, with Enter or a double click."""

        cell: Any

    class Moved(Message):
        """The user has moved the cursor."""

    def __init__(self, id: str, identify: Callable[[Any], Hashable]) -> None:
        super().__init__(id=id)
        self.cells: Sequence[Any] = ()
        self._identify = identify
        self._draw: Callable[[Any], Text] = Text
        self._cell_width: int | None = None
        self._cursor = 0
        self._followed: Hashable = None

    @property
    def selected(self) -> Any:
        return self.cells[self._cursor] if self.cells else None

    @property
    def room(self) -> Size:
        return self.scrollable_content_region.size

    @property
    def _columns(self) -> int:
        return max(1, self.room.width // self._cell_width) if self._cell_width else 1

    def show(
        self, cells: Sequence[Any], draw: Callable[[Any], Text], cell_width: int | None = None
    ) -> None:
        """Replace the cells. With no `cell_width`, each cell takes a whole line."""
        self.cells, self._draw, self._cell_width = cells, draw, cell_width
        cursor = max(0, min(self._cursor, len(cells) - 1))
        if self._followed is not None:
            found = (at for at, cell in enumerate(cells) if self._identify(cell) == self._followed)
            cursor = next(found, cursor)
        self.virtual_size = Size(self.room.width, -(-len(cells) // self._columns))
        self._move_cursor(cursor)

    def _move_cursor(self, cursor: int) -> None:
        if cursor != self._cursor:
            self._cursor = cursor
            row = Region(0, cursor // self._columns, 1, 1)
            self.scroll_to_region(row, animate=False, immediate=True)
        self.refresh()

    def render_line(self, y: int) -> Strip:
        first = (y + self.scroll_offset.y) * self._columns
        line = Text()
        for at, cell in enumerate(self.cells[first : first + self._columns], first):
            text = self._draw(cell)
            text.truncate(self._cell_width or self.room.width, overflow="ellipsis", pad=True)
            if at == self._cursor and self.has_focus:
                text.stylize("reverse")
            line.append_text(text)
        strip = Strip(line.render(self.app.console)).apply_style(self.rich_style)
        return strip.adjust_cell_length(self.room.width, self.rich_style)

    def action_move(self, cells: int, rows: int, pages: int) -> None:
        self._select(self._cursor + cells + (rows + pages * self.room.height) * self._columns)

    def _select(self, cursor: int) -> None:
        self._move_cursor(max(0, min(cursor, len(self.cells) - 1)))
        self._followed = self._identify(self.selected) if self._cursor else None
        self.post_message(self.Moved())

    def action_choose(self) -> None:
        if self.cells:
            self.post_message(self.Chosen(self.selected))

    def on_click(self, click: events.Click) -> None:
        if at := click.get_content_offset(self):
            column = min(at.x // self._cell_width, self._columns - 1) if self._cell_width else 0
            self._select((at.y + self.scroll_offset.y) * self._columns + column)
            if click.chain > 1:
                self.action_choose()
