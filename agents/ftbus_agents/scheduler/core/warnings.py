"""Says what the scheduler cannot see, and so can do nothing about.

An agent and a cluster manager's node are tied by their name alone. If the names differ, the node is
never held and its jobs never move, and nothing else would show why. A warning is only a report, so
it needs no --act.
"""

import functools
import shlex
import textwrap
from collections.abc import Iterator

from ftbus import Draft, catalog
from ftbus.hostlist import compress
from ftbus_agents.control.shared_pages import SharedPages, WantedPage
from ftbus_agents.fleet import names
from ftbus_agents.fleet.availability import RESTRICTED_NODES
from ftbus_agents.fleet.indexes import FamilyIndex, set_member
from ftbus_agents.scheduler.core.reconcile import SchedulerPass
from ftbus_agents.scheduler.core.scope import PassScope

bus, scheduling = catalog.bus, catalog.scheduling

_PAGES = FamilyIndex(bus.OPERATOR_NEEDED, names.UNKNOWN_NODE_PAGE)
_HOST_LIST_CHARS = 200
_REWORD_AFTER_S = 10.0  # while a fleet's agents start, each would change the list of nodes


class NameWarnings:
    """Reports the agents that have no node in the cluster manager, and the nodes with no agent."""

    def __init__(self) -> None:
        self._unknown: set[str] = set()  # the former
        self._pages = SharedPages(names.SHARED_NAME_PAGES)

    def reconcile(self, run: SchedulerPass, scope: PassScope) -> None:
        fleet, cluster = run.fleet, run.cluster
        for name in scope.nodes:
            is_known = name in cluster.hosts or name in cluster.switched_off
            node = None if is_known else fleet.nodes.get(name)
            # A silent agent is reported as that. It may have been renamed, or its node removed.
            set_member(self._unknown, name, node and node.outline and not node.lost)
        unknown, current = sorted(self._unknown), fleet.all(scheduling.SCHEDULER_WARNING)
        self._pages.keep_open(run, _PAGES.of(fleet), _pages(run, unknown) if unknown else ())
        if not (unknown or scope.agentless or current):
            return
        # Where the manager does not say which nodes have chips, any may be the one that is meant.
        if cluster.with_chips:
            agentless = cluster.with_chips & scope.agentless
        else:
            agentless = frozenset(scope.agentless if unknown else ())
        warnings = [*map(_unknown_node_warning, unknown), *_no_agent_warning(run, agentless)]
        run.keep_open(current, warnings, scheduling.SCHEDULING_CLOSED)


def warn_unreadable(run: SchedulerPass, error: str) -> None:
    """Report that the cluster manager cannot be read. The next full pass closes the warning."""
    warning = bus.Page(
        reason=f"the scheduler cannot read the cluster manager, and decides nothing: {error}"
    )
    kind, name = scheduling.SCHEDULER_WARNING, names.UNREADABLE_WARNING.name()
    old = run.fleet.get(kind, None, name)
    if not old or (old.payload != warning and run.reached(old.stored_at + _REWORD_AFTER_S)):
        run.put(kind.draft(warning, condition=name), replacing=old)


@functools.lru_cache(maxsize=4096)
def _unknown_node_warning(node: str) -> Draft:
    name = names.UNKNOWN_NODE_WARNING.name()
    return scheduling.SCHEDULER_WARNING.draft(_unknown_node(node), node=node, condition=name)


def _unknown_node(node: str) -> catalog.bus.Page:
    return bus.Page(
        reason=f"the cluster manager has no node {node}, so it cannot be held or drained",
        remedy="restart its agent with the cluster manager's name for it as --node, and then run:"
        f" ftbus node forget {shlex.quote(node)}",
    )


def _no_agent_warning(run: SchedulerPass, nodes: frozenset[str]) -> Iterator[Draft]:
    """Yield one warning for all such nodes, since a site may have agents on only a few."""
    if not nodes:
        return
    kind, name = scheduling.SCHEDULER_WARNING, names.NO_AGENT_WARNING.name()
    warning, old = _no_agent(nodes), run.fleet.get(kind, None, name)
    if old and old.payload != warning and not run.reached(old.stored_at + _REWORD_AFTER_S):
        warning = old.payload
    yield kind.draft(warning, condition=name)


@functools.lru_cache(maxsize=1)
def _no_agent(nodes: frozenset[str]) -> catalog.bus.Page:
    spaced = compress(sorted(nodes)).replace(",", ", ")
    listed = textwrap.shorten(spaced, _HOST_LIST_CHARS, placeholder=" ...")
    return bus.Page(
        reason=f"no agent reports for {len(nodes):,} of the cluster manager's nodes: {listed}",
        remedy="start an agent on each that has chips, with that name as --node",
    )


def _pages(run: SchedulerPass, unknown: list[str]) -> Iterator[tuple[str, WantedPage]]:
    """Page for an unknown node only once it has chips that --act should keep work off."""
    restricted = RESTRICTED_NODES.of(run.fleet)
    for node in unknown:
        holds = restricted[node].found if node in restricted and run.acts_on(node) else ()
        if cause := next((hold.cause for hold in holds if hold.kind != "agent"), None):
            name, page = names.UNKNOWN_NODE_PAGE.name(), _unknown_node(node)
            draft = bus.OPERATOR_NEEDED.draft(page, node=node, condition=name, cause=cause.id)
            yield node, WantedPage("unknown-node", cause.stored.timestamp(), draft)
