"""Detects agents that have fallen silent, which the state machine then reports as CLIENT_LOST."""

from collections.abc import Iterable

from ftbus.broker import records
from ftbus.broker.machine import Appended
from ftbus.broker.replica import Replica
from ftbus.broker.state import AgentLocation
from ftbus.events.catalog.bus import NODE_FORGOTTEN
from ftbus.events.catalog.npu import NPU_INVENTORY

# Where the log has the agent of a forgotten node, so that no broker reports it lost.
NO_BROKER = "-"
# Each time that this many awaited agents have turned up, the rest are taken to be queueing behind
# them, and get at least a quarter of the time-out more.
_CROWD = 32


class Presence:
    """Keeps the time at which this broker last heard each of its agents.

    The times are in memory only. A node is lost only after a full time-out during which this
    broker was listening, so the broker's own restart or stall never looks like lost nodes. Nor does
    a fleet that takes longer than the time-out to connect again.
    """

    def __init__(self, replica: Replica, timeout_s: float) -> None:
        self._replica = replica
        self._timeout_s = timeout_s
        self._here = AgentLocation(replica.broker)
        self._last_heard: dict[str, float] = {}  # by node
        self._awaited: dict[str, float] = {}  # since when, for those that have yet to be heard
        self._awaited_before = 0  # how many there were after the last crowd
        self._queueing_until = 0.0
        self._instances: dict[str, str] = {}  # each agent's latest run
        self._proposing: set[str] = set()  # the nodes about which a record is not yet committed

    def heard(self, node: str, instance: str, now: float) -> None:
        self._last_heard[node], self._instances[node] = now, instance
        if self.is_elsewhere(node):
            self._propose(records.AgentHeard(node, self._here.broker, instance))

    def stop_expecting_forgotten(self, appended: Iterable[Appended]) -> None:
        """Stop expecting the agent of each node whose inventory an operator has just closed.

        An agent that is still running is heard again at its next ping. This is said with a record
        that every release applies alike, since a cluster's brokers are upgraded one at a time.
        """
        for stored, previous in appended:
            if previous and (event := stored.event).name == NODE_FORGOTTEN.name and event.node:
                ours = self._replica.state.agents.get(event.node) == self._here
                if ours and NPU_INVENTORY.matches(previous.event):
                    instance = self._instances.pop(event.node, "")
                    self._propose(records.AgentHeard(event.node, NO_BROKER, instance))

    def is_elsewhere(self, node: str) -> bool:
        """Whether the log has this agent at another broker or at none, with no record pending."""
        return self._replica.state.agents.get(node) != self._here and node not in self._proposing

    def restart_timers(self) -> None:
        """Forget the silence until now. The broker was not listening, so it proves nothing."""
        self._last_heard.clear()
        self._awaited.clear()

    def check(self, now: float) -> None:
        """Report each of this broker's agents that has been silent for the time-out."""
        here, heard, awaited = self._here.broker, self._last_heard, self._awaited
        ours = [node for node, at in self._replica.state.agents.data.items() if at.broker == here]
        nodes = (*ours, *self._proposing)
        self._last_heard = {node: heard[node] for node in nodes if node in heard}
        self._awaited = {node: awaited.get(node, now) for node in nodes if node not in heard}
        if self._awaited_before - len(self._awaited) >= _CROWD:
            self._awaited_before, self._queueing_until = 0, now + self._timeout_s / 4
        self._awaited_before = max(self._awaited_before, len(self._awaited))
        are_queueing = now < self._queueing_until
        for times in (self._last_heard,) if are_queueing else (self._last_heard, self._awaited):
            for node, since in times.items():
                if now - since > self._timeout_s and node not in self._proposing:
                    self._propose(records.AgentSilent(node, here, now - since))

    def _propose(self, record: records.AgentHeard | records.AgentSilent) -> None:
        self._proposing.add(record.node)
        self._replica.propose(record, lambda _: self._proposing.discard(record.node))
