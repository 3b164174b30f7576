"""Carries out RESET_ORDERED: one order at a time, each at most once, and each answered."""

import asyncio
import contextlib
import logging
import time
from typing import Any

from ftbus.client.watch import Change
from ftbus.events.catalog import Kind
from ftbus.events.catalog.resets import (
    RESET_DONE,
    RESET_FAILED,
    RESET_REFUSED,
    Holder,
    ResetOrder,
)
from ftbus_agents.fleet.state import Fleet, NodeState, OpenCondition
from ftbus_agents.node.bindings import ids_of
from ftbus_agents.node.node import Node
from ftbus_agents.node.remedies.reset_checks import Call, NodeFacts, OrderBook, refusal, unmended
from ftbus_agents.npu.driver.reset import ResetFailed, ResetOutcome, ResetRefused
from ftbus_agents.npu.policy.codes import CARD_DROP, format_code

log = logging.getLogger(__name__)

# Above the longest reset that a policy allows: an A3's two boots of 180 s, and a driver call.
LONGEST_STOP_S = 380.0

_BOOK_NOTE = "resets"
_LOOK_S = 0.02
_LAST_ANSWER_S = 2.0
_MOST_HOLDERS = 32
_LONGEST_REASON = 2000


class Resets:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._chips = node.chips
        self._book = OrderBook.model_validate(node.spool.recall(_BOOK_NOTE) or {})
        self._bus_changed = asyncio.Event()
        self._watching_since = time.monotonic()
        self._heard: set[int] = set()  # chips that have answered since then
        self._was_in_maintenance = False
        self._under_way = False  # a reset for which this run has called the driver
        self._stopping = False
        if self._book.calling:
            node.chips.left_resetting = set(self._book.calling.order.devices)
        node.on_bus_change.append(self._on_bus_change)
        node.chips.on_inventory.append(self._note_answers)
        node.before_stop.append(self._finish)

    async def run(self) -> None:
        if call := self._book.calling:
            log.warning("the last run ended during a reset: waiting for the chips")
            deadline = time.time() + self._boot_wait_s(call.order)
            self._conclude(call, await self._chips.monitor.verify(call.order.devices, deadline))
        while True:
            await self._bus_changed.wait()
            self._bus_changed.clear()
            while order := self._next_order():
                await self._carry_out(order)

    async def _finish(self) -> None:
        """A container ends with its agent, and a call that is cut short can strand the chips."""
        self._stopping = True
        if not self._under_way:
            return
        log.warning("stopping once the reset has ended")
        while self._under_way:
            await asyncio.sleep(_LOOK_S)
        with contextlib.suppress(TimeoutError):  # the answer then waits for the next run
            async with asyncio.timeout(_LAST_ANSWER_S):
                while not self._node.spool.own_events_stored:
                    await asyncio.sleep(_LOOK_S)

    def _next_order(self) -> OpenCondition[ResetOrder] | None:
        bus = None if self._stopping else self._view()
        return self._book.next_order(bus) if bus else None

    def _on_bus_change(self, _: list[Change]) -> None:
        self._bus_changed.set()
        self._note_answers()

    async def _carry_out(self, order: OpenCondition[ResetOrder]) -> None:
        call = Call(order_id=order.event.id, order=order.payload)
        if reason := refusal(order, self._facts()):
            self._conclude(call, ResetRefused(reason))
            return

        def veto() -> str | None:
            return refusal(order, self._facts()) or self._begin(call)

        began = time.time()
        time_left_s = call.order.deadline - self._node.connection.now()
        deadline = began + min(time_left_s, self._boot_wait_s(call.order))
        try:
            outcome = await self._chips.monitor.reset(call.order.faults[0].device, deadline, veto)
        finally:
            self._under_way = False
        self._conclude(call, outcome, round(time.time() - began, 3))

    def _begin(self, call: Call) -> str | None:
        self._book.begin(call)
        self._node.spool.remember(_BOOK_NOTE, self._book.model_dump(mode="json"))
        if not self._node.spool.sync():
            return "the agent cannot record the order on its disk"
        self._under_way = True
        log.warning("resetting devices %s", ", ".join(map(str, call.order.devices)))
        self._chips.apply(self._chips.health.begin_reset(call.order.devices, time.time()))
        return None

    def _conclude(self, call: Call, outcome: ResetOutcome, took_s: float | None = None) -> None:
        if self._book.calling:
            self._chips.apply(self._chips.health.end_reset(call.order.devices, time.time()))
        if isinstance(outcome, ResetRefused):
            holders = [
                Holder(device=each.device, pid=each.pid, command=each.command)
                for each in outcome.holders[:_MOST_HOLDERS]
            ]
            self._answer(call, RESET_REFUSED, outcome.reason, holders=holders)
        elif isinstance(outcome, ResetFailed):
            self._answer(call, RESET_FAILED, outcome.reason, took_s=took_s)
        else:
            active = {at: [*map(format_code, codes)] for at, codes in outcome.remaining.items()}
            left = unmended(call.order, active)
            reason = left or ("reset out of band" if outcome.out_of_band else "")
            self._answer(call, RESET_FAILED if left else RESET_DONE, reason, took_s=took_s)

    def _answer(self, call: Call, kind: Kind[Any], reason: str, **details: Any) -> None:
        """The answer and the record reach the disk in one transaction.

        It is not one of the agent's own conditions: those are opened again when others close them.
        """
        log.info("%s%s", kind.name, f": {reason}" if reason else "")
        reason = reason[:_LONGEST_REASON]
        spool = self._node.spool
        spool.publish(self._book.answer(call, kind, self._node.name, reason=reason, **details))
        spool.remember(_BOOK_NOTE, self._book.model_dump(mode="json"))

    def _boot_wait_s(self, order: ResetOrder) -> float:
        """An A3 has a second try, out of band."""
        health = self._chips.health
        is_a3 = any(chip.family == "910A3" for chip in health.chips if chip.device in order.devices)
        return health.policy.boot_s * (2 if is_a3 else 1) + self._node.settings.probe_timeout_s

    def _view(self) -> NodeState | None:
        if not self._node.on_bus.current:
            return None
        name = self._node.name
        return Fleet(self._node.on_bus.open.values()).nodes.get(name) or NodeState(name)

    def _note_answers(self) -> None:
        health = self._chips.health
        if self._was_in_maintenance:  # a new driver boots the chips too
            self._watching_since, self._heard = time.monotonic(), set()
        self._was_in_maintenance = health.in_maintenance
        if health.all_read:
            dropped = {device for device, code in health.faults if code == format_code(CARD_DROP)}
            present = {chip.device for chip in health.chips}
            self._heard |= present - dropped - health.probe_failures.keys()

    def _facts(self) -> NodeFacts:
        self._note_answers()
        health = self._chips.health
        just_started = time.monotonic() - self._watching_since < health.policy.boot_s
        silent = {chip.device for chip in health.chips} - self._heard
        return NodeFacts(
            now=self._node.connection.now(),
            bus=self._view(),
            chips=health.chips,
            faults=list(health.faults.values()),
            unreadable=list(health.probe_failures),
            maybe_booting=silent if just_started else (),
            # A rank table names no process, and its file outlives its job.
            jobs=[
                (chip.device, seat.job)
                for chip in health.chips
                for seat in self._node.bindings
                if seat.pid and seat.device in ids_of(chip)
            ],
            in_maintenance=health.in_maintenance,
        )
