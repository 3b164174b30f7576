"""Turns the log's events into incidents, for `ftbus explain` and `ftbus report`. No I/O.

- `grouping.py` groups events into incidents. `cost.py` works out what one cost, with the
  arithmetic of `periods.py`. `shared_pages.py` finds the pages for many nodes that cover one.
- `summary.py` defines what is kept of an incident after its events are gone, and `summarize.py`
  makes that from an incident.
- `follower.py` does so for a whole log, one stretch at a time. The broker runs it, and stores what
  it gives: see `ftbus/broker/archive.py`.
"""
