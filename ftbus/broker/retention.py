"""Forgets the events that are too old, or too many for the store's size."""

from ftbus.broker import records
from ftbus.broker.ledger import Ledger, Outcome
from ftbus.errors import Rejected

# In one commit, so that publishers never wait long.
_TRIM_EVENTS = 10_000


def enforce_retention(ledger: Ledger, now: float) -> None:
    header, store = ledger.state.header, ledger.store
    most = min(header.head, header.trimmed + _TRIM_EVENTS)
    last = min(most, store.history.last_before(now - header.retention_age_s, header))
    if (used := store.used_bytes()) > header.retention_bytes:
        # A little more than the excess, so that a steady flow is trimmed in few commits.
        excess = used - int(0.98 * header.retention_bytes)
        last = max(last, store.history.last_to_free(excess, most))

    def go_on(outcome: Outcome) -> None:
        if last == most and not isinstance(outcome, Rejected):
            enforce_retention(ledger, now)

    if last > header.trimmed:
        ledger.propose(records.Trim(last), go_on)
