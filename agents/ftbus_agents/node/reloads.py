"""Reloads the agent's files on SIGHUP, and tells the bus of one that it has to refuse.

Whoever sends SIGHUP to a thousand agents reads none of their logs.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ftbus.errors import InvalidInput
from ftbus.events.catalog import Note
from ftbus.events.catalog.bus import RELOAD_ACCEPTED, RELOAD_REFUSED, ReloadRefusal
from ftbus.events.event import Draft, Event
from ftbus_agents.node.conditions import OwnConditions

log = logging.getLogger(__name__)

_REASON_CHARS = 1000


@dataclass(eq=False)
class Reloader:
    """Calls each file's reader, which raises InvalidInput and changes nothing if it is bad."""

    conditions: OwnConditions
    readers: Mapping[str, Callable[[], None]]  # by what they read, such as "policy"

    def __post_init__(self) -> None:
        for refusal in self.conditions.of(RELOAD_REFUSED):  # the agent has started, so all is well
            self.conditions.publish(RELOAD_ACCEPTED.closing(refusal, Note()))

    def reload(self) -> None:
        for what, read in self.readers.items():
            condition = f"reload/{what}"
            try:
                read()
            except InvalidInput as error:
                log.error("keeping the old %s: %s", what, error)
                refusal = ReloadRefusal(what=what, reason=str(error)[:_REASON_CHARS])
                self.conditions.publish(RELOAD_REFUSED.draft(refusal, condition=condition))
                continue
            log.info("reloaded the %s", what)
            for event in self.conditions.of(RELOAD_REFUSED):
                if event.condition == condition:
                    self.conditions.publish(RELOAD_ACCEPTED.closing(event, Note()))

    def close_stray(self, event: Event) -> Draft | None:
        return RELOAD_ACCEPTED.closing(event, Note()) if RELOAD_REFUSED.matches(event) else None
