"""What an outage means for the faults that it explains.

When a file server or a check fails on many nodes at once, nothing is wrong with those nodes, and
taking them out of service would only stop the cluster. `control/outages.py` decides that there is
such an outage, and records it on the bus. From then on `Fleet` gives its faults as
`ftbus.health.outages` leaves them, so the scheduler, the remedies and the console all spare the
nodes without knowing why.
"""

from ftbus.health import Problem

WINDOW_S = 600.0  # faults that begin within this time count as "at once"
POLLING_PERIOD_S = 60.0
# The nodes that make an outage. In a large fleet, a few can fail alike by chance.
_FEWEST_NODES, _MOST_NODES, _PERCENT = 3, 10, 1


def threshold(fleet_size: int) -> int:
    """Return on how many nodes a fault must be to be an outage.

    This takes no flag, because the scheduler and the repair controller must agree on it.
    """
    if fleet_size < _FEWEST_NODES:
        return 2
    return max(_FEWEST_NODES, min(_MOST_NODES, fleet_size * _PERCENT // 100))


def settles_at(problem: Problem) -> float:
    """Return when the other nodes have had time to report the same fault, if it may be shared.

    What cannot be taken back, such as a page or a reboot, waits until then.
    """
    return problem.since + (POLLING_PERIOD_S if problem.shared_cause else 0.0)
