"""Tells when an agent has been silent for a full time-out of the broker's own listening."""

from ftbus.broker import records
from ftbus.broker.replica import Replica
from ftbus.broker.state import Agent


class Presence:
    def __init__(self, replica: Replica, timeout_s: float) -> None:
        self._replica = replica
        self._timeout_s = timeout_s
        self._heard: dict[str, float] = {}
        self._announcing: set[str] = set()

    def heard(self, node: str, instance: str, now: float) -> None:
        self._heard[node] = now
        here = Agent(self._replica.broker)
        if self._replica.state.agents.get(node) != here and node not in self._announcing:
            self._announce(node, records.AgentHeard(node, here.broker, instance))

    def is_elsewhere(self, node: str) -> bool:
        """Whether another broker has the last word on this agent."""
        here = Agent(self._replica.broker)
        return self._replica.state.agents.get(node) != here and node not in self._announcing

    def count_afresh(self) -> None:
        """The broker was not listening, so the silence until now proves nothing."""
        self._heard.clear()

    def check(self, now: float) -> None:
        broker = self._replica.broker
        ours = [
            node for node, agent in self._replica.state.agents.items() if agent.broker == broker
        ]
        self._heard = {node: self._heard.get(node, now) for node in (*ours, *self._announcing)}
        for node, heard in self._heard.items():
            if now - heard > self._timeout_s and node not in self._announcing:
                self._announce(node, records.AgentSilent(node, broker, now - heard))

    def _announce(self, node: str, record: records.Record) -> None:
        self._announcing.add(node)
        self._replica.propose(record, lambda _: self._announcing.discard(node))
