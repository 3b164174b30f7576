"""Says why a gang did not get the hosts or racks that it prefers."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from ftbus.hostlist import compress
from ftbus_agents.fleet.availability import RESTRICTED_NODES
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.builtin.jobs import Gang
from ftbus_agents.scheduler.builtin.layout import UNLISTABLE, NodeShare
from ftbus_agents.scheduler.builtin.nodes import SchedulerNode
from ftbus_agents.scheduler.builtin.placement import room_on, suitable

_MOST_CHARS = 500


@dataclass
class Preferences:
    """One gang's `hosts` and `racks`, beside the nodes as this pass has left them."""

    gang: Gang
    fleet: Fleet
    nodes: Mapping[str, SchedulerNode]
    suspects: Collection[str]  # the nodes where a fault has lately hit the job

    def why_passed_over(self, shares: list[NodeShare]) -> str | None:
        """Explain a placement that went beyond the preferred nodes. Return None if it did not."""
        need, used = self.gang.need, {share.node for share in shares}
        if not (need.hosts or need.racks) or used <= set(need.hosts):
            return None
        in_racks = all(at in need.hosts or self.nodes[at].spec.rack in need.racks for at in used)
        if in_racks and not need.hosts:
            return None
        user = self.nodes[shares[0].node].spec.user

        def why(name: str) -> str:
            return self._why_unusable(name, user) or self._why_not_now(self.nodes[name], used)

        return self._summary(why, with_racks=not in_racks)

    def why_unusable(self) -> str:
        """Say which preferred nodes could not take the gang even if they were empty."""
        return self._summary(lambda name: self._why_unusable(name, self.gang.job.owner))

    def _summary(self, why: Callable[[str], str], *, with_racks: bool = True) -> str:
        """Name the preferred nodes, with those that have the same reason together."""
        racks = dict.fromkeys(self.gang.need.racks if with_racks else (), False)
        names = dict.fromkeys(self.gang.need.hosts)
        for name, node in self.fleet.nodes.items() if racks else ():
            if (rack := node.labels.get("rack")) in racks:
                names[name], racks[rack] = None, True
        by_reason: dict[str, list[str]] = {}
        for name in names:
            by_reason.setdefault(why(name), []).append(name)
        parts = [f"{_listed(each)} {reason}" for reason, each in by_reason.items() if reason]
        parts += [f"no node is in the rack {rack}" for rack, found in racks.items() if not found]
        text = "; ".join(parts)
        return text if len(text) <= _MOST_CHARS else f"{text[:_MOST_CHARS]}…"

    def _why_unusable(self, name: str, user: str | None) -> str:
        inventory, partition = self.fleet.node(name).outline, self.gang.job.spec.partition
        if inventory is None:
            return "is not a known node"
        if not inventory.runs_jobs_as:
            return "has an agent with no --run-as"
        node, availability = self.nodes.get(name), RESTRICTED_NODES.of(self.fleet).get(name)
        holds = availability.holds if availability else ()
        if holds and (node is None or len(node.healthy) < self.gang.need.each.chips):
            return f"is held: {holds[0].reason}"
        if node is None:
            return "takes no jobs: see its name, and the scheduler's --only"
        if node.spec.partition != partition:
            return f"is in the partition {node.spec.partition!r}, not {partition!r}"
        if user not in (None, node.spec.user):
            return f"runs jobs as {node.spec.user}, and this job runs as {user}"
        if not any(suitable(self.gang.need, [node])):
            return "does not suit the job's labels, --avoid or --spread"
        return ""

    def _why_not_now(self, node: SchedulerNode, used: Collection[str]) -> str:
        need = self.gang.need
        if not room_on(node, need):
            return "has no more room" if node.name in used else "has no room"
        if node.name in self.suspects and node.name not in used:
            return "had a fault that hit this job"
        if not room_on(node, need, avoided_too=False):
            return "has only chips free that have a fault, or may soon be reset"
        if need.spread is not None:
            return "is reserved for an earlier job, or would unbalance the spread"
        return "is reserved for an earlier job"


def _listed(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed) if any(map(UNLISTABLE.search, listed)) else compress(listed)
