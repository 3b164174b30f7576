"""Tells the bus of a file that the agent has refused to reload.

Whoever sends SIGHUP to a thousand agents reads none of their logs.
"""

import contextlib
import logging
from collections.abc import Iterator

from ftbus.errors import InvalidInput
from ftbus.events.catalog import Note
from ftbus.events.catalog.bus import RELOAD_ACCEPTED, RELOAD_REFUSED, ReloadRefusal
from ftbus.events.event import Draft, Event
from ftbus_agents.node.conditions import OwnConditions

log = logging.getLogger(__name__)

_REASON_CHARS = 1000


@contextlib.contextmanager
def reloading(conditions: OwnConditions, what: str) -> Iterator[None]:
    """Report how the block ends, which raises InvalidInput and changes nothing for a bad file."""
    condition = f"reload/{what.replace(' ', '-')}"
    try:
        yield
    except InvalidInput as error:
        log.error("keeping the old %s: %s", what, error)
        refusal = ReloadRefusal(
            what=what, reason=f"it keeps its old {what}: {error}"[:_REASON_CHARS]
        )
        conditions.publish(RELOAD_REFUSED.draft(refusal, condition=condition))
        return
    log.info("reloaded the %s", what)
    for event in conditions.of(RELOAD_REFUSED):
        if event.condition == condition:
            conditions.publish(RELOAD_ACCEPTED.closing(event, Note()))


def forget_refusals(conditions: OwnConditions) -> None:
    """Make strays of an earlier run's refusals. An agent that has started has read its files."""
    for event in conditions.of(RELOAD_REFUSED):
        conditions.forget(event)


def close_stray(event: Event) -> Draft | None:
    return RELOAD_ACCEPTED.closing(event, Note()) if RELOAD_REFUSED.matches(event) else None
