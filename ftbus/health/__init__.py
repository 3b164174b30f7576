"""The one model of hardware trouble, which stands between those who find it and those who react.

A *source* in the agent finds trouble and publishes it as an event of its own kind. Ranks, the
scheduler, the repair controller and the console never read those payloads. They call
`read_problem`, and act on the `Problem` that it returns, so all of them understand an event alike.

- `problem.py` defines `Problem`, with its `Scope`. `Impact` and `Remedy` are in the catalog.
- `reader.py` turns events into problems. A new kind of event gets a function there.
- `outages.py` lowers a problem that many nodes share.
"""

from ftbus.events.catalog.node import Impact, Remedy
from ftbus.health.problem import INFERRED, Problem, Scope, is_inferred
from ftbus.health.reader import PROBLEM_KINDS, RESET_LEVELS, read_problem

__all__ = [
    "INFERRED",
    "PROBLEM_KINDS",
    "RESET_LEVELS",
    "Impact",
    "Problem",
    "Remedy",
    "Scope",
    "is_inferred",
    "read_problem",
]
