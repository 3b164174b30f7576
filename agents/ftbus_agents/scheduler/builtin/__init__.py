"""The built-in back end, for sites with no cluster manager. Its only state is on the bus.

All here is pure, except `driver` and `queuefile`. Start at `scheduler`.
"""
