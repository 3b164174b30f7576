"""Lets one page stand for those of many nodes that get the same trouble together.

A switch or a power feed takes thousands of nodes with it. The breaker pages once for the faults
that it counts, but it does not count silent agents, failed probes or faults that keep no work away,
and a rack is too few to trip it. So each node's page passes through here before it is opened.

A shared page pauses nothing. It stays open until the last of its nodes is out of that trouble.
`ftbus/incidents/shared_pages.py` tells from its name which incidents it covered.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ftbus import Draft, catalog
from ftbus.incidents.shared_pages import COVERS_S
from ftbus_agents.control.reconcile import ReconcilePass
from ftbus_agents.fleet.indexes import FamilyIndex
from ftbus_agents.fleet.names import ConditionFamily
from ftbus_agents.fleet.selector import first_few
from ftbus_agents.fleet.state import AnyCondition, Fleet

bus = catalog.bus

LULL_S = 3.0  # with no new trouble, after which a storm's first nodes can be told from lone ones
LONGEST_WAIT_S = 60.0  # for a lull, which one flapping chip can keep from coming
_SMALL_FLEET = 60  # with no more nodes than this, each gets its own page
_FEWEST_NODES = 10  # that share a page


class WantedPage(NamedTuple):
    """A node's trouble that has no page of its own, and will need one if it lasts."""

    trouble: str  # the same on all nodes that may share a page, such as a fault's code
    since: float
    draft: Draft | None  # the node's own page, while that is due


class SharedPages:
    """Opens the pages that nodes want, or one for many. It keeps what each node last wanted."""

    def __init__(self, family: ConditionFamily) -> None:
        self._family = family
        self._index = FamilyIndex(bus.OPERATOR_NEEDED, family)
        # These are all by topic, which is how the names of a trouble's shared pages begin.
        self._wanted: dict[str, dict[str, list[WantedPage]]] = {}  # then by node, the oldest first
        self._open: dict[str, list[AnyCondition]] = {}
        self._unsettled: set[str] = set()  # those that the next pass must look at
        self._topics: dict[str, set[str]] = {}  # of each node that wants a page

    def update(self, node: str, wanted: Sequence[WantedPage]) -> None:
        """Replace what one node wants.

        A trouble that goes on keeps its onset, although its event is replaced, as for a reset that
        stalls again. Else it would outgrow its shared page, and people would be paged anew.
        """
        onsets = {}
        for topic in self._topics.pop(node, ()):
            self._unsettled.add(topic)
            onsets[topic] = self._wanted[topic].pop(node)[0].since
            if not self._wanted[topic]:
                del self._wanted[topic]
        for each in sorted(wanted, key=lambda each: each.since) if wanted else ():
            topic = self._family.name(each.trouble)
            if (since := onsets.pop(topic, math.inf)) < each.since:
                each = each._replace(since=since)
            self._unsettled.add(topic)
            self._topics.setdefault(node, set()).add(topic)
            self._wanted.setdefault(topic, {}).setdefault(node, []).append(each)

    def keep_open(
        self,
        run: ReconcilePass,
        current: Sequence[AnyCondition],
        wanted: Iterable[tuple[str, WantedPage]],
    ) -> None:
        """Do all the work, for a caller that lists every node's wants in each pass.

        `current` are the nodes' own open pages. Those that are still wanted stay open.
        """
        if not (current or wanted or self._topics):  # as it mostly is
            self.reconcile(run)
            return
        open_keys, kept = {each.event.key for each in current}, []
        unpaged: dict[str, list[WantedPage]] = {node: [] for node in self._topics}
        for node, each in wanted:
            if each.draft and each.draft.key in open_keys:
                kept.append(each.draft)
            else:
                unpaged.setdefault(node, []).append(each)
        run.keep_open(current, kept, bus.INCIDENT_CLOSED)
        for node, pages in unpaged.items():
            self.update(node, pages)
        self.reconcile(run)

    def covered_until(self, fleet: Fleet, trouble: str) -> float:
        """Return the latest onset of this trouble for which an open page stands."""
        pages = self._open_pages(fleet).get(self._family.name(trouble), ())
        return max(map(_covers_until, pages), default=-math.inf)

    def reconcile(self, run: ReconcilePass) -> None:
        if not (self._unsettled or self._open or self._index.of(run.fleet)):
            return
        last, self._open = self._open, self._open_pages(run.fleet)
        changed = {each for each in (*last, *self._open) if last.get(each) != self._open.get(each)}
        topics, self._unsettled = self._unsettled | changed, set()
        for topic in sorted(topics):
            before = len(run.decision.drafts)
            is_waiting = self._reconcile_topic(run, topic)
            if is_waiting or len(run.decision.drafts) > before:  # the broker may refuse them
                self._unsettled.add(topic)

    def _open_pages(self, fleet: Fleet) -> dict[str, list[AnyCondition]]:
        pages: dict[str, list[AnyCondition]] = {}
        for page in sorted(self._index.of(fleet), key=lambda each: each.event.seq):
            pages.setdefault((page.event.condition or "").rpartition("/")[0], []).append(page)
        return pages

    def _reconcile_topic(self, run: ReconcilePass, topic: str) -> bool:
        """Close and open the topic's pages. Return whether any that is due waits for a lull."""
        by_node = self._wanted.get(topic, {})
        left = [(node, each) for node, wanted in by_node.items() for each in wanted]
        for page in self._open.get(topic, ()):
            until = _covers_until(page)
            later = [(node, each) for node, each in left if each.since > until]
            if len(later) == len(left):
                run.close(page.event, bus.INCIDENT_CLOSED, "none of its nodes needs it any more")
            left = later
        left.sort(key=lambda each: (each[1].since, each[0]))
        if not (due := [each for _, each in left if each.draft]):
            return False
        drafts = [each.draft for each in due if each.draft]
        if len(run.fleet.nodes) > _SMALL_FLEET:
            if not run.reached(min(left[-1][1].since + LULL_S, due[0].since + LONGEST_WAIT_S)):
                return True
            if len(nodes := sorted({node for node, _ in left})) >= _FEWEST_NODES:
                name = run.fleet.free_name(bus.OPERATOR_NEEDED, f"{topic}/page")
                drafts = [_for_all(nodes, drafts[0], name)]
        for draft in drafts:
            run.put(draft)
        return False


def _covers_until(page: AnyCondition) -> float:
    """A page also stands for the nodes that follow soon after it, as in an outage."""
    return page.stored_at + COVERS_S


def _for_all(nodes: list[str], first: Draft, name: str) -> Draft:
    page = bus.Page(
        reason=f"{len(nodes):,} nodes have the same trouble ({first_few(nodes)})."
        f" On {first.node}: {first.payload['reason']}",
        remedy="find what these nodes share, such as a switch or a power feed; this page stands for"
        f" them all, and `ftbus status --all` lists them. For {first.node} alone:"
        f" {first.payload['remedy']}",
    )
    return bus.OPERATOR_NEEDED.draft(page, condition=name, cause=first.cause)
