"""What every controller is built on. The scheduler and the repair controller add only decisions.

A controller reconciles: it compares the open conditions with what should be, publishes the
difference, and does so again whenever something changes. All its state is on the bus, so it can
be killed at any point.

- `reconcile.py` is what a controller's pure decisions are written against: one `ReconcilePass`.
- `loop.py` runs those passes on the live bus: read, decide, publish, wait for the echo.
- `follower.py` keeps the view of the fleet, and the thread in which the passes run.
- `election.py` decides which of several copies runs that loop, under a lease.
- `lapses.py` and `outages.py` are the decisions that both controllers make: to end what has run out
  of time, and to take a fault of many nodes at once for an outage.
- `shared_pages.py` opens one page in place of those of many nodes with the same trouble.
- `commands.py` makes a daemon of it, and `metrics.py` times the reactions to a fault.
"""
