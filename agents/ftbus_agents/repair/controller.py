"""Runs the planner on the live bus."""

import functools
import logging

import ftbus
from ftbus_agents.control.copies import mandate, run_copy
from ftbus_agents.control.loop import Term
from ftbus_agents.repair.planner import Planner
from ftbus_agents.repair.settings import ResetSettings

log = logging.getLogger(__name__)

LEASE = "reset-controller"
_ECHO_S = 10.0
_RETRY_S = 1.0


async def run_controller(bus: ftbus.Bus, settings: ResetSettings, lease_ttl_s: float) -> None:
    """Runs until cancelled."""
    log.info("acting" if settings.act else "observing: without --act, resets are only planned")
    manner = "drained" if settings.scheduler else "idle"
    acts_under = mandate(settings.only, manner) if settings.act else None
    await run_copy(bus, LEASE, functools.partial(_serve, settings), acts_under, lease_ttl_s)


async def _serve(settings: ResetSettings, term: Term) -> None:
    changes = await term.changes()
    planner = Planner(settings, term.fleet)
    while True:
        drafts, wake_at = planner.decide((each.key.node for each in changes), term.bus.now())
        published = [event for event in await term.publish(drafts) if event]
        for event in published:
            _log(event)
        if published:
            if (echoed := await _changes_up_to(term, published[-1].seq)) is None:
                return
            changes = echoed
        else:
            changes = await term.changes(term.bus.now() + _RETRY_S if drafts else wake_at)


async def _changes_up_to(term: Term, seq: int) -> list[ftbus.Change] | None:
    """The planner must see its own last step before the next. None: start a term afresh.

    A reconnect can swallow the echo, and only a new view is then known to be whole.
    """
    deadline = term.bus.now() + _ECHO_S
    changes: list[ftbus.Change] = []
    while not any(each.event.seq >= seq for each in changes):
        if term.bus.now() >= deadline:
            return None
        changes += await term.changes(deadline)
    return changes


def _log(event: ftbus.Event) -> None:
    about, reason = event.node or event.job or "fleet", event.payload.get("reason")
    log.info("%s: %s %s%s", about, event.name, event.condition, f": {reason}" if reason else "")
