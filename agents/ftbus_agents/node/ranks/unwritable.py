"""Pages an operator while the agent cannot write the files of the ranks that it would start.

Without them it could not tell whether a rank has run, or how it ended. The page also keeps new work
off the node (fleet/availability.py), and it closes by itself once there is room.
"""

import asyncio
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ftbus.events.catalog import Note
from ftbus.events.catalog.bus import INCIDENT_CLOSED, OPERATOR_NEEDED, Page
from ftbus.events.event import Draft, Event
from ftbus_agents.fleet.names import UNWRITABLE_PAGE
from ftbus_agents.node.conditions import OwnConditions

log = logging.getLogger(__name__)

_POLL_S = 2.0
_LEAST_BYTES = 64 * 1024
_RETURN_BYTES = 1024 * 1024  # more, so that a disk at its edge does not page again and again


@dataclass(eq=False)
class UnwritableWatch:
    """Tries the folder with real writes, which also meet quotas and read-only mounts."""

    folder: Path
    conditions: OwnConditions

    @property
    def page(self) -> Event | None:
        return next(filter(UNWRITABLE_PAGE.has, self.conditions.of(OPERATOR_NEEDED)), None)

    def failed(self, error: OSError) -> None:
        """Open the page, unless it is open."""
        if self.page is None:
            reason = f"the agent cannot write to {self.folder}: {error.strerror}"
            log.error("taking no work: %s", reason)
            remedy = "make room there; the node then takes work again by itself"
            page = Page(reason=reason, remedy=remedy)
            self.conditions.publish(OPERATOR_NEEDED.draft(page, condition=UNWRITABLE_PAGE.name()))

    def close_stray(self, event: Event) -> Draft | None:
        """Close a page that the last run opened, and could not note on its full disk."""
        is_ours = OPERATOR_NEEDED.matches(event) and UNWRITABLE_PAGE.has(event)
        return _closing(event) if is_ours else None

    def close_page(self) -> None:
        if page := self.page:
            self.conditions.publish(_closing(page))

    async def run(self) -> None:
        while True:
            page = self.page
            try:
                await asyncio.to_thread(self._write, _RETURN_BYTES if page else _LEAST_BYTES)
            except OSError as error:
                self.failed(error)
            else:
                if page:
                    self.close_page()
            await asyncio.sleep(_POLL_S)

    def _write(self, size: int) -> None:
        self.folder.mkdir(exist_ok=True)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            file.write(bytes(size))


def _closing(page: Event) -> Draft:
    return INCIDENT_CLOSED.closing(page, Note(reason="the agent can write again"))
