"""What the parts of the repair controller share during one pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ftbus import Event, catalog
from ftbus_agents.control.reconcile import ReconcilePass
from ftbus_agents.control.shared_pages import WantedPage
from ftbus_agents.fleet.state import OpenCondition
from ftbus_agents.repair.settings import ResetSettings


class Deferral(NamedTuple):
    """Why a reset or an isolation must wait, and until when, if that is known."""

    obstacle: catalog.resets.Obstacle
    reason: str
    until: float | None = None


@dataclass(slots=True)
class RepairPass(ReconcilePass):
    """A pass over one node, or over what concerns the whole fleet."""

    settings: ResetSettings
    act: bool  # False also on a node outside --only
    # Whether a verdict lays this fault to its job, so that it does not count against the chip.
    job_is_to_blame: Callable[[catalog.resets.Target | catalog.resets.IncidentFault], bool]
    pause: Deferral | None = None  # by an operator or the breaker
    withholds_pages: bool = False  # this node's, in a storm: see `breaker.py`
    wanted_pages: list[WantedPage] = field(default_factory=list)  # which many nodes may share

    @property
    def pages(self) -> bool:
        """Whether people are paged. With --act they are, on the nodes outside --only too."""
        return (self.settings.act or self.settings.page) and not self.withholds_pages

    def end(self, opened: OpenCondition[Any], reason: str, cause: Event | None = None) -> None:
        """Close one of the controller's plans, requests, orders, results or records."""
        self.close(opened.event, catalog.resets.RESET_CLOSED, reason, cause)
