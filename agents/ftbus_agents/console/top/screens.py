"""The screens of `top`: the fleet, a node, and an incident."""

import time
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import Screen
from textual.widgets import Footer, Input, Static

import ftbus
from ftbus.cli.output import plain
from ftbus.events.filters import parse_filter
from ftbus_agents.console import overview
from ftbus_agents.console.explain.report import Subject
from ftbus_agents.console.explain.search import fetch_report
from ftbus_agents.console.explain.text import report_lines
from ftbus_agents.console.summary import JobRow, NodeOverview, summarize_fleet
from ftbus_agents.console.top import cells
from ftbus_agents.console.top.feed import Feed
from ftbus_agents.console.top.grid import Grid

_TICK_S = 0.25
# After a draw, a screen pauses for a multiple of the time that it took, to leave time for keys.
_PAUSE_PER_DRAW, _LONGEST_PAUSE_S = 30, 2.0
_LONGEST_NAME = 20
# What a row is labelled with, by its section of the summary.
_LABELS = {
    "pages": "PAGE", "pauses": "pause", "faults": "fault", "silent": "agent",
    "resets": "reset", "repairs": "repair",
    "deferred": "waits", "planned": "--act", "holds": "hold",
    "scheduler_warnings": "sched", "silences": "quiet", "outages": "many",
    "failed_sources": "probe", "refused_reloads": "file",
    "recoveries": "recov", "slow_ranks": "slow", "flagged": "flaky",
}  # fmt: skip


class BusScreen(Screen[None]):
    """The base of every screen: a banner that says whether the view is live, and a redraw timer.

    A screen remembers which version of the feed it last drew, and draws again when that has
    changed.
    """

    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self.feed = feed
        self._drawn_version, self._next_draw_at, self._banner_text = -1, 0.0, ""

    def compose(self) -> ComposeResult:
        yield Static(id="banner")
        yield from self.parts()
        yield Footer(compact=True)

    def parts(self) -> ComposeResult:
        """Yield the widgets that stand between the banner and the footer."""
        return ()

    def draw(self) -> None:
        """Fill the widgets from the feed. It is called when the fleet has changed."""

    def on_mount(self) -> None:
        self.set_interval(_TICK_S, self.tick)

    def on_resize(self) -> None:
        self.call_after_refresh(self.on_screen_resume)

    def on_screen_resume(self) -> None:
        self._drawn_version, self._next_draw_at = -1, 0.0
        self.tick()

    def tick(self) -> None:
        """Update the banner, and draw if the fleet has changed and the last pause is over."""
        if not self.is_active:
            return
        feed, banner = self.feed, self.query_one("#banner", Static)
        since = feed.stale_since()
        if away := since is not None:
            state = f"!! THE BUS IS AWAY since {since:%H:%M:%S}: all of this may be stale !!"
        else:
            state = f"ftbus top  {'live' if feed.broker else 'loading'}  {feed.bus.url}"
        banner.set_class(away, "away")
        if state != self._banner_text:
            self._banner_text = state
            banner.update(plain(state), layout=False)
        began = time.monotonic()
        if (
            feed.broker is not None
            and self._drawn_version != feed.version
            and began >= self._next_draw_at
        ):
            self._drawn_version = feed.version
            self.draw()
            pause_s = min(_LONGEST_PAUSE_S, _PAUSE_PER_DRAW * (time.monotonic() - began))
            self._next_draw_at = began + pause_s

    def row_line(self, row: Any) -> Text:
        """Return the line for a chip, a job or an open condition."""
        if isinstance(row, cells.ChipView):
            return cells.chip_line(row)
        if isinstance(row, JobRow):
            label, line = "job", overview.job_line(row)
        else:
            label, line = _LABELS[row.section], overview.condition_line(row, self.feed.bus.now())
        return Text.assemble(plain(f"{label:<6}", "bold"), line)

    def explain(self, subject: Subject) -> None:
        self.app.push_screen(IncidentScreen(self.feed, subject))


def _row_key(row: Any) -> Any:
    """Return what identifies a row from one draw to the next, so that the cursor stays on it."""
    if isinstance(row, cells.ChipView):
        return "chip", row.chip.device
    return row.job if isinstance(row, JobRow) else row.seq


class FleetScreen(BusScreen):
    """The first screen: a map of the nodes, the open conditions and jobs, and the latest events."""

    AUTO_FOCUS = "#map"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("tab", "app.focus_next", "Next pane"),
        Binding("slash", "app.focus('filter')", "Filter"),
        Binding("escape", "app.focus('map')", show=False),
    ]

    def parts(self) -> ComposeResult:
        yield Static(id="headline")
        yield Grid("map", lambda view: view.name)
        yield Grid("open", _row_key)
        yield Grid("events", _row_key)
        yield Input(placeholder="/ filters the events: severity>=error,node=n017", id="filter")

    def on_mount(self) -> None:
        self.query_one("#map").border_subtitle = cells.LEGEND

    def tick(self) -> None:
        super().tick()
        pane, newest_first = self.query_one("#events", Grid), [*reversed(self.feed.events)]
        if self.is_active and newest_first != pane.cells:
            pane.show(newest_first, cells.brief_event_line)
        title = "Events, newest first" + "; some were skipped" * self.feed.has_skipped
        if pane.border_title != title:
            pane.border_title = title

    def draw(self) -> None:
        assert self.feed.broker is not None
        summary = summarize_fleet(self.feed.fleet, self.feed.broker, self.feed.bus.now())
        warnings = [plain(f"! {each}", "yellow") for each in summary.warnings]
        self.query_one("#headline", Static).update(
            Text("\n").join(overview.headline(summary) + warnings)
        )
        rows = [item for items in summary.items.values() for item in items]
        pane = self.query_one("#open", Grid)
        pane.show([*rows, *summary.jobs], self.row_line)
        pane.border_title = f"Open problems ({len(rows):,}), then jobs ({len(summary.jobs):,})"
        self._draw_map()

    def _draw_map(self) -> None:
        """Show each node with its name and chips if all fit, and otherwise as a single sign."""
        views = sorted(self.feed.nodes().values(), key=lambda view: view.sort_key)
        grid = self.query_one("#map", Grid)
        few = views[: grid.room.area]  # more could not fit in any case
        names = min(_LONGEST_NAME, max((len(view.name) for view in few), default=0))
        width = names + 3 + max((sum(view.tally.chips) for view in few), default=1)
        if len(views) <= grid.room.width // width * grid.room.height:
            grid.show(views, lambda view: self._node_cell(view, names), width)
        else:
            grid.show(views, lambda view: cells.sign(cells.node_state(self._chips(view))), 1)
        self.on_grid_moved()

    def _chips(self, view: NodeOverview) -> list[cells.ChipView]:
        return self.feed.chips(view.name)

    def _node_cell(self, view: NodeOverview, name_width: int) -> Text:
        return cells.node_cell(view.name, self._chips(view), name_width)

    def on_grid_moved(self) -> None:
        grid, title = self.query_one("#map", Grid), Text("Nodes, worst first")
        if view := grid.selected:
            cell = self._node_cell(view, len(view.name))
            title = Text.assemble(title, ": ", cell, f" {view.tally.state}")
        grid.border_title = title

    def on_grid_chosen(self, chosen: Grid.Chosen) -> None:
        if isinstance(cell := chosen.cell, NodeOverview):
            self.app.push_screen(NodeScreen(self.feed, cell.summary.node))
        else:
            self.explain(
                Subject(job=cell.job) if isinstance(cell, JobRow) else Subject(event=str(cell.seq))
            )

    def on_input_submitted(self, submitted: Input.Submitted) -> None:
        pane = self.query_one("#events", Grid)
        try:
            parse_filter(submitted.value.strip())
        except ftbus.InvalidInput as error:
            pane.border_subtitle = plain(error, "bold red")
            return
        pane.border_subtitle = plain(submitted.value.strip())
        self.feed.set_filter(submitted.value.strip())
        pane.focus()


class NodeScreen(BusScreen):
    """One node: a line for each chip, and then the node's open conditions."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.pop_screen", "Back"),
        Binding("e", "explain_node", "Explain the node"),
    ]

    def __init__(self, feed: Feed, node: str) -> None:
        super().__init__(feed)
        self._node = node

    def parts(self) -> ComposeResult:
        yield Static(id="headline")
        yield Grid("chips", _row_key)

    def draw(self) -> None:
        headline, pane = self.query_one("#headline", Static), self.query_one("#chips", Grid)
        pane.border_title = "Chips and open problems"
        if (view := self.feed.nodes().get(self._node)) is None:
            headline.update(plain(f"{self._node} is no longer on the bus", "bold"))
            pane.show([], self.row_line)
            return
        labels = "".join(f"  {key}={value}" for key, value in sorted(view.summary.labels.items()))
        headline.update(plain(f"{self._node}: {view.summary.state}{labels}", "bold"))
        pane.show([*self.feed.chips(self._node), *view.items], self.row_line)

    def on_grid_chosen(self, chosen: Grid.Chosen) -> None:
        if isinstance(chosen.cell, cells.ChipView):
            self.explain(Subject(node=self._node, device=chosen.cell.chip.device))
        else:
            self.explain(Subject(event=str(chosen.cell.seq)))

    def action_explain_node(self) -> None:
        self.explain(Subject(node=self._node))


class IncidentScreen(BusScreen):
    """What `ftbus explain` says about one subject. It is read once, and again on request."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.pop_screen", "Back"),
        Binding("r", "read", "Read again"),
    ]

    def __init__(self, feed: Feed, subject: Subject) -> None:
        super().__init__(feed)
        self._subject = subject

    def parts(self) -> ComposeResult:
        with VerticalScroll():
            yield Static("Reading the log...", id="incident")

    def on_mount(self) -> None:
        self.action_read()

    def action_read(self) -> None:
        self.run_worker(self._read(), exclusive=True)

    async def _read(self) -> None:
        try:
            found = await fetch_report(self.feed.bus, self._subject)
            lines = report_lines(found, self.app.size.width - 2) if found else []
        except ftbus.BusError as error:
            lines = [plain(error)]
        text = Text("\n").join(lines or [Text("The log has no incident here.")])
        self.query_one("#incident", Static).update(text)
