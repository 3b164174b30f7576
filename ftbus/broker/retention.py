"""Trims the events that are too old, or too many for the store's size."""

from ftbus.broker import records
from ftbus.broker.replica import Outcome, Replica
from ftbus.errors import Rejected

# The most that one commit trims, so that publishers never wait long.
_TRIM_EVENTS = 10_000


def enforce_retention(replica: Replica, now: float) -> None:
    """Propose one bounded trim if any is due, and after it the next, until none is."""
    header, store = replica.state.header, replica.store
    most = min(header.head, header.trimmed + _TRIM_EVENTS)
    last = min(most, store.history.last_before(now - header.retention_age_s, header))
    if (used := store.used_bytes()) > header.retention_bytes:
        used -= store.archive.backlog_bytes()  # which trimming fills, and the archiver empties
    if used > header.retention_bytes:
        # A little more than the excess, so that a steady flow is trimmed in few commits.
        excess = used - int(0.98 * header.retention_bytes)
        last = max(last, store.history.last_to_free(excess, most))

    def trim_more(outcome: Outcome) -> None:
        if last == most and not isinstance(outcome, Rejected):
            enforce_retention(replica, now)

    if last > header.trimmed:
        replica.propose(records.Trim(last), trim_more)
