"""Finds a rank that keeps its peers waiting, from `job.ddp` or `job.waiting`.

- `timer.py` times the program's steps, in the program's own thread, on the host or on its chip.
- `detector.py` decides, purely, when ranks compare their timings and who is slow. Start here.
- `reporter.py` connects the two to the bus, in the guard's thread, and holds RANK_SLOW open.

If a slow rank is killed, its node's agent closes the condition.
"""
