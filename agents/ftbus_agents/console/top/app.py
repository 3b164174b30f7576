"""The Textual application of `ftbus top`."""

import os
import select
import signal
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

import ftbus
from ftbus_agents.console.top.feed import Feed
from ftbus_agents.console.top.screens import FleetScreen

_TERMINAL_CHECK_S = 0.5


def _exit_if_terminal_is_gone() -> None:
    """Die of SIGHUP, which the kernel sends only to some of a lost terminal's processes.

    Textual would read the end of its input again and again, on a whole core.
    """
    terminal = select.poll()
    terminal.register(0, select.POLLHUP)
    if terminal.poll(0):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGHUP)


class Top(App[ftbus.BusError]):
    """The application, which runs the feed for as long as its screens are shown.

    Its result is the error that ended it, such as a revoked key, or None if the user quit.
    """

    TITLE = "ftbus top"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]
    CSS = """
    #banner { height: 1; background: $panel; text-style: bold; }
    #banner.away { background: $error; text-style: bold reverse; }
    #map, #open, #events, #chips { height: 1fr; }
    #filter, #filter:focus { height: 1; border: none; padding: 0 1; }
    """

    def __init__(self, bus: ftbus.Bus) -> None:
        # Under NO_COLOR, Textual would otherwise still paint in shades of grey.
        super().__init__(ansi_color="NO_COLOR" in os.environ or None)
        self.feed = Feed(bus)

    def get_default_screen(self) -> FleetScreen:
        return FleetScreen(self.feed)

    def on_mount(self) -> None:
        self.run_worker(self._follow())
        if not self.is_headless:
            self.set_interval(_TERMINAL_CHECK_S, _exit_if_terminal_is_gone)

    async def _follow(self) -> None:
        try:
            await self.feed.run()
        except* ftbus.BusError as errors:
            error = errors.exceptions[0]
            self.exit(error if isinstance(error, ftbus.BusError) else ftbus.BusError(error))
