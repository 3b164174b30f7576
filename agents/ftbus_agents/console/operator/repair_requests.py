"""Submits, follows and withdraws an operator's requests for a remedy (REPAIR_ASKED).

The reset controller carries a request out, and closes it with the outcome. A request that nothing
would carry out is not left open, or it could be obeyed long after its author has gone.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ftbus import Event, InvalidInput, catalog
from ftbus.hostlist import ranges
from ftbus_agents.console.broker import ask_broker
from ftbus_agents.console.operator import nodes
from ftbus_agents.console.operator.drains import scheduler_mode, why_scheduler_is_no_help
from ftbus_agents.console.operator.session import OperatorSession
from ftbus_agents.fleet.names import RESET_LEASE
from ftbus_agents.fleet.reading import over_gaps
from ftbus_agents.fleet.repairs import boot_id_of, progress_of, reboot_under_way, why_not_possible
from ftbus_agents.fleet.state import NodeState, OpenCondition

resets, repairs = catalog.resets, catalog.repairs

AskedRemedy = Literal["reset", "reboot", "burn-in"]

_FIRST_ANSWER_S = 15.0
_LOOK_S = 0.2
_SETTLE_S = 1.0  # for the scheduler to drop the holds that the repair had
_REQUESTS: tuple[catalog.Kind[Any], ...] = (resets.RESET_REQUESTED, repairs.REPAIR_REQUESTED)
_PLANS: tuple[catalog.Kind[Any], ...] = (resets.RESET_DEFERRED, repairs.REPAIR_DEFERRED)


@dataclass(frozen=True, slots=True)
class AskProgress:
    """Where one request stands. Its fields are keys of the commands' JSON."""

    node: str
    remedy: AskedRemedy
    devices: tuple[int, ...]  # the reset group; none for the whole node
    state: Literal["pending", "done", "failed", "declined", "withdrawn"] = "pending"
    reason: str = "it waits for the reset controller"
    output: str = ""  # the end of what a failed burn-in printed
    still_held_by: list[str] = field(default_factory=list)

    @property
    def subject(self) -> str:
        return f"{self.node} chips {ranges(self.devices)}" if self.devices else self.node

    @property
    def condition(self) -> str:
        """A node has one request for all of it at a time, and one for each reset group."""
        return f"asked/{min(self.devices, default='node')}"


class RepairRequests:
    """Holds the requests of one command, and the event of each that is open."""

    def __init__(
        self,
        session: OperatorSession,
        remedy: AskedRemedy,
        states: list[NodeState],
        chip: int | None,
    ) -> None:
        self._session = session
        self._all = [
            AskProgress(node.name, remedy, group)
            for node in states
            for group in (_reset_groups(node, chip) if remedy == "reset" else [()])
        ]
        self._asks: dict[int, Event] = {}  # by the place in `_all`
        self._heard: set[int] = set()  # those that the controller has taken up

    def _node(self, each: AskProgress) -> NodeState:
        return self._session.fleet.node(each.node)

    def _open_ask(self, each: AskProgress) -> OpenCondition[repairs.RepairAsk] | None:
        return self._node(each).get(repairs.REPAIR_ASKED, each.node, each.condition)

    def _set(self, at: int, **changes: Any) -> None:
        self._all[at] = replace(self._all[at], **changes)

    async def submit(self, reason: str) -> None:
        """Publish each request that can be carried out. One that is open already is followed."""
        mode = (await ask_broker(self._session.bus)).mode(RESET_LEASE)
        no_controller = None
        if not mode.startswith("acts"):
            is_down = mode == "DOWN"
            no_controller = "no reset controller is running" if is_down else (
                "the reset controller only observes: it was started without --act"
            )  # fmt: skip
        drafts = []
        for at, each in enumerate(self._all):
            node, old = self._node(each), self._open_ask(each)
            ask = repairs.RepairAsk(
                remedy=each.remedy, reason=reason, devices=each.devices, boot_id=boot_id_of(node)
            )
            if old and old.payload.remedy == each.remedy:
                self._heard.add(at)
            elif old:
                why = f"{old.event.user}'s request for a {old.payload.remedy} is still open"
                self._set(at, state="declined", reason=why)
            elif obstacle := no_controller or why_not_possible(node, ask, self._session.user):
                self._set(at, state="declined", reason=obstacle)
            else:
                about: dict[str, Any] = {"node": each.node, "condition": each.condition}
                drafts.append(repairs.REPAIR_ASKED.draft(ask, expect="absent", **about))
        await self._session.send(drafts)
        for at, each in enumerate(self._all):
            if each.state == "pending" and (opened := self._open_ask(each)):
                self._asks[at] = opened.event

    async def follow(
        self, wait_s: float | None, show: Callable[[AskProgress], None]
    ) -> list[AskProgress]:
        """Return once each request is over, or with no `wait_s` once it has been taken up."""
        began = time.monotonic()
        while True:
            waited_s = time.monotonic() - began
            await self._read_answers()
            await self._read_progress(is_late=waited_s > _FIRST_ANSWER_S)
            for each in self._all:
                if each.state == "pending":
                    show(each)
            is_over = self._asks.keys() <= self._heard if wait_s is None else waited_s >= wait_s
            if is_over or not self._asks:
                return await self._with_holds()
            await self._session.until(lambda: False, _LOOK_S)

    async def _read_answers(self) -> None:
        """Take the outcome of each request that has been closed from the log."""
        ended = {
            ask.key: at
            for at, ask in self._asks.items()
            if not (opened := self._open_ask(self._all[at])) or opened.event.id != ask.id
        }
        if not ended:
            return
        start = min(self._asks[at].seq for at in ended.values())
        filter = f"name={repairs.REPAIR_ANSWERED.name}"
        for at in ended.values():
            self._set(at, state="withdrawn", reason="the request was closed with no answer")
        async with self._session.bus.subscribe(filter, start=start, follow=False) as events:
            async for event in over_gaps(events):
                place, answer = ended.get(event.key), repairs.REPAIR_ANSWERED.read(event)
                if place in self._asks and answer and event.seq > self._asks[place].seq:
                    self._set(
                        place, state=answer.outcome, reason=answer.reason, output=answer.output
                    )
                    del self._asks[place]
        for at in ended.values():
            self._asks.pop(at, None)

    async def _read_progress(self, *, is_late: bool) -> None:
        for at, ask in list(self._asks.items()):
            node, why_vain = self._node(self._all[at]), None
            steps = [e for kind in (*_REQUESTS, *_PLANS) for e in node.all(kind)]
            step = next((each for each in steps if each.payload.asked == ask.id), None)
            if step:
                self._set(at, reason=progress_of(node, step))
            elif any(map(node.all, _REQUESTS)):
                self._set(at, reason="it waits for the repair that is under way")
            elif at not in self._heard and is_late:
                why_vain = "the reset controller does not answer: it may be of an older release"
            else:
                continue
            # The controller wants a drain only if it relies on a scheduler.
            if at not in self._heard and step and step.payload.evacuate:
                mode = scheduler_mode(await ask_broker(self._session.bus))
                if why := why_scheduler_is_no_help(node, mode):
                    why_vain = f"{why}, so nothing would drain the node"
            self._heard.add(at)
            if why_vain:
                await self._close(at, ask, "declined", why_vain)

    async def _with_holds(self) -> list[AskProgress]:
        """Say what still keeps work off each node whose request has been carried out."""
        done = [at for at, each in enumerate(self._all) if each.state == "done"]

        def holds(at: int) -> list[nodes.ListedHold]:
            return nodes.summarize(self._node(self._all[at])).holds

        await self._session.until(lambda: not any(map(holds, done)), _SETTLE_S)
        for at in done:
            self._set(at, still_held_by=list(map(nodes.describe_hold, holds(at))))
        return self._all

    async def withdraw(self, reason: str) -> list[AskProgress]:
        """Close each open request. A burn-in is stopped, but no reset or reboot that has begun."""
        session, closed = self._session, {}
        for at, each in enumerate(self._all):
            if (opened := self._open_ask(each)) and opened.payload.remedy == each.remedy:
                await self._close(at, opened.event, "withdrawn", f"by {session.user}: {reason}")
                closed[at] = opened.event
            else:
                self._set(at, state="withdrawn", reason=f"no request for a {each.remedy} was open")
        # Once the watch shows the withdrawals, it also shows all that was begun before them.
        keys = {ask.key for ask in closed.values()}
        await session.until(lambda: keys.isdisjoint(session.watch.open), _FIRST_ANSWER_S)
        for at, ask in closed.items():
            each, node = self._all[at], self._node(self._all[at])
            resetting = any(e.payload.asked == ask.id for e in node.all(resets.RESET_ORDERED))
            if resetting or (each.remedy == "reboot" and reboot_under_way(node)):
                self._set(at, state="pending", reason="it has been ordered, and may have begun")
        return self._all

    async def _close(
        self, at: int, ask: Event, outcome: Literal["declined", "withdrawn"], reason: str
    ) -> None:
        answer = repairs.RepairAnswer(outcome=outcome, reason=reason)
        await self._session.send(
            [replace(repairs.REPAIR_ANSWERED.closing(ask, answer), expect=None)]
        )
        self._set(at, state=outcome, reason=reason)
        self._asks.pop(at, None)


def _reset_groups(node: NodeState, chip: int | None) -> Iterator[tuple[int, ...]]:
    chips = node.inventory.chips if node.inventory else ()
    wanted = [each for each in chips if chip in (None, each.device)]
    if not wanted:
        raise InvalidInput(f"{node.name} has no chip{'s' if chip is None else f' {chip}'}")
    yield from dict.fromkeys(tuple(sorted({each.device, *each.reset_group})) for each in wanted)
