"""The reset controller's decisions: open conditions and the time in, drafts out. No I/O."""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

from ftbus import Draft, catalog
from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.repair.blame import Blames
from ftbus_agents.repair.breaker import Breaker
from ftbus_agents.repair.handshake import Handshake
from ftbus_agents.repair.isolation import Isolator
from ftbus_agents.repair.nodeview import NodeView
from ftbus_agents.repair.pages import page
from ftbus_agents.repair.settings import ResetSettings
from ftbus_agents.repair.turn import Turn, Wait


class Decision(NamedTuple):
    drafts: list[Draft]
    wake_at: float | None  # on the bus's clock


class Planner:
    """All its state is on the bus. What it keeps only spares it the nodes that have not changed,
    so a new planner on the same fleet decides the same."""

    def __init__(self, settings: ResetSettings, fleet: Fleet) -> None:
        self._settings = settings
        self._fleet = fleet
        self._blames = Blames()
        self._breaker = Breaker()
        self._pause: Wait | None = None
        self._stale = set(fleet.nodes)
        self._wake_at: dict[str, float] = {}
        self._troubled: set[str] = set()  # nodes for which a pause matters
        self._resetting: set[str] = set()
        self._queue: dict[str, float] = {}  # nodes that wait for room, and since when

    def decide(self, changed_nodes: Iterable[str | None], now: float) -> Decision:
        """Call it when the fleet has changed, with each event's `node`, and at `wake_at`.

        Publish the drafts in order. Before the next call, the fleet must show those that were
        stored. Those that were not are drafted again, if they still apply.
        """
        views: dict[str, NodeView] = {}
        self._look_at(views, (name for name in changed_nodes if name is not None))
        self._look_at(views, self._stale)
        self._look_at(views, (name for name, moment in self._wake_at.items() if moment <= now))
        turn = Turn(self._settings, now, self._settings.act)
        self._judge_fleet(views, turn)

        room = self._settings.max_concurrent - len(self._resetting)
        self._look_at(views, heapq.nsmallest(room, self._queue, key=self._place_in_queue))
        self._stale = set()
        for view in sorted(views.values(), key=_seniority):
            room -= self._plan(view, turn, has_room=room > 0)
        wake_at = min([turn.wake_at, *self._wake_at.values()])
        return Decision(turn.drafts, None if wake_at == math.inf else wake_at)

    def _place_in_queue(self, name: str) -> tuple[float, str]:
        return self._queue[name], name

    def _look_at(self, views: dict[str, NodeView], names: Iterable[str]) -> None:
        for name in names:
            if name not in views:
                view = views[name] = NodeView(self._fleet.nodes.get(name) or NodeState(name))
                self._blames.note(view)
                resetting = any(group.under_way for group in view.groups.values())
                _set_member(self._resetting, name, resetting)

    def _judge_fleet(self, views: dict[str, NodeView], turn: Turn) -> None:
        self._look_at(views, self._blames.judge(self._fleet, turn))
        for view in views.values():
            self._breaker.note(view, self._blames)
        pause = self._breaker.judge(self._fleet, turn)
        if pause != self._pause:
            self._pause = pause
            self._look_at(views, self._troubled)

    def _plan(self, view: NodeView, whole: Turn, *, has_room: bool) -> bool:
        """True if it has requested a reset."""
        name, settings = view.name, self._settings
        acts = settings.act and settings.only.matches(name, view.state.labels)
        turn = Turn(settings, whole.now, acts, self._pause)
        handshakes = [Handshake(view, each, self._blames, turn) for each in view.groups.values()]
        spent = [symptom for each in handshakes for symptom in each.spent()]
        suspects = Isolator(view, self._blames, turn).decide(spent)
        requested = False
        for each in handshakes:
            # The driver takes one reset at a time, so a node's other groups wait undrained.
            free = not requested and name not in self._resetting
            each.advance(room=has_room and free, suspects=suspects)
            requested |= each.requested
        _sweep_results(view, turn)
        page(view, turn)

        self._wake_at.pop(name, None)
        if turn.wake_at < math.inf:
            self._wake_at[name] = turn.wake_at
        self._queue.pop(name, None)
        if any(each.queued for each in handshakes) and name not in self._resetting:
            self._queue[name] = _seniority(view)[0]
        _set_member(self._troubled, name, bool(view.symptoms or view.groups))
        _set_member(self._stale, name, bool(turn.drafts))
        whole.drafts += turn.drafts
        return requested


def _sweep_results(view: NodeView, turn: Turn) -> None:
    orders = {each.event.id for each in view.state.all(catalog.resets.RESET_ORDERED)}
    for result in view.results:
        if result.payload.order not in orders:
            turn.close(result, "its order is over")


def _seniority(view: NodeView) -> tuple[float, str]:
    """The node with the oldest fault is reset first."""
    onsets = (each.target.since for group in view.groups.values() for each in group.symptoms)
    return min(onsets, default=math.inf), view.name


def _set_member(names: set[str], name: str, is_member: bool) -> None:
    if is_member:
        names.add(name)
    else:
        names.discard(name)
