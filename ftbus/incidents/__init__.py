"""Turns the log's events into incidents, for `ftbus explain` and `ftbus report`. No I/O.

- `grouping.py` groups events into incidents, and `cost.py` works out what one cost.
"""
