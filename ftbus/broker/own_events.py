"""Events that one broker decides on, and puts in the log as a client would.

The state machine could append them itself, but it would then disagree with that of an older broker
in the same cluster.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ftbus import limits
from ftbus.access import BROKER
from ftbus.broker import records
from ftbus.broker.state import State
from ftbus.events.catalog.bus import CONDITION_DISPLACED
from ftbus.events.catalog.kind import Note
from ftbus.events.event import Draft
from ftbus.wire import events as wire


def to_publish(drafts: Sequence[Draft], now: float) -> Iterator[records.Publish]:
    """Turn the events into records, under a producer used only once."""
    producer = f"broker-{secrets.token_hex(8)}"
    items: list[records.CheckedEvent | records.RefusedEvent] = [
        records.CheckedEvent(wire.from_caller(each, f"{producer}-{n}", "broker", now)[0])
        for n, each in enumerate(drafts)
    ]
    for first in range(0, len(items), limits.BATCH_EVENTS):
        batch = items[first : first + limits.BATCH_EVENTS]
        yield records.Publish(f"{BROKER.scope}/{producer}", BROKER, first, first, batch)


def displacements(batch: records.Publish, state: State) -> list[Draft]:
    """Close the conditions of ordinary local users whose names this batch's author now takes."""
    found = {}
    for item in batch.items:
        if not isinstance(item, records.CheckedEvent) or item.event.condition is None:
            continue
        event, key = item.event, item.event.key
        held = state.conditions.get(key) if key and item.expect is None else None
        if held and not event.closes and batch.author.displaces(event, held.opener):
            note = Note(reason=f"{batch.author} has taken its name")
            draft = CONDITION_DISPLACED.draft(note, node=event.node, condition=event.condition)
            found[key] = replace(draft, space=event.space, closes=True)
    return list(found.values())
