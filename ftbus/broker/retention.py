"""Forgets the events that are too old, or too many for the store's size."""

from ftbus.broker import records
from ftbus.broker.ledger import Ledger, Outcome
from ftbus.errors import Rejected

# In one commit, so that publishers never wait long.
_TRIM_EVENTS = 10_000


def enforce_retention(ledger: Ledger, now: float) -> None:
    header, store = ledger.state.header, ledger.store
    last = store.history.last_before(now - header.retention_age_s, header)
    if (used := store.used_bytes()) > header.retention_bytes:
        kept = header.head - header.trimmed
        # A little more than the excess, so that a steady flow is trimmed in few commits.
        share = 1 - 0.98 * header.retention_bytes / used
        last = max(last, min(header.head, header.trimmed + 1 + int(kept * share)))
    step = min(last, header.trimmed + _TRIM_EVENTS)

    def go_on(outcome: Outcome) -> None:
        if step < last and not isinstance(outcome, Rejected):
            enforce_retention(ledger, now)

    if step > header.trimmed:
        ledger.propose(records.Trim(step), go_on)
