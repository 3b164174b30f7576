"""Joins the informers, the attempt tracker and the API writes into a back end."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import UTC, datetime

from lightkube import ALL_NS, AsyncClient
from lightkube.resources.core_v1 import ConfigMap, Node, Pod

import ftbus
from ftbus.health import PROBLEM_KINDS
from ftbus_agents.fleet.reading import catch_up, over_gaps
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.core import cluster
from ftbus_agents.scheduler.core.history import MEMORY_S
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from ftbus_agents.scheduler.kubernetes import restarts
from ftbus_agents.scheduler.kubernetes.actions import ApiActions
from ftbus_agents.scheduler.kubernetes.api import trying_to
from ftbus_agents.scheduler.kubernetes.attempts import (
    AttemptTracker,
    PodAttempt,
    disruptions,
    is_leftover,
)
from ftbus_agents.scheduler.kubernetes.informer import Informer
from ftbus_agents.scheduler.kubernetes.mindcluster import plugin
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import Version
from ftbus_agents.scheduler.kubernetes.mindcluster.writer import ConfigMapWriter, WriterInputs
from ftbus_agents.scheduler.kubernetes.nodes import CachedNode
from ftbus_agents.scheduler.kubernetes.pods import JobPod, read_pod, seated_by_die_id

_CONDITIONS = (
    f"name={'|'.join(kind.name for kind in PROBLEM_KINDS)}|JOB_MOVING|JOB_EVACUATE"
    "|NPU_INVENTORY|CLIENT_LOST|RESET_REQUESTED|RESET_ORDERED|OUTAGE_DETECTED|FAULTS_SILENCED"
)
_CACHE_POLL_S = 0.05


class KubernetesBackend:
    """Implements `Backend` with watches on the API server.

    It keeps caches of nodes, pods, Volcano's objects and the device plugin's ConfigMaps, and its
    own view of the bus. It also remembers the evictions that it has made and that the cache of pods
    does not show yet.
    """

    def __init__(
        self, client: AsyncClient, settings: SchedulerSettings, mindcluster: Version | None = None
    ) -> None:
        self._client = client
        self._actions = ApiActions(client)
        self._writer = ConfigMapWriter(client, settings, mindcluster) if mindcluster else None
        self._nodes = Informer(client, Node, CachedNode.of)
        self._pods = Informer(client, Pod, read_pod, ALL_NS)
        self._device_maps = Informer(client, ConfigMap, plugin.read_device_map, plugin.NAMESPACE)
        self._pod_groups = Informer(
            client, restarts.PodGroup, restarts.read_pod_group, ALL_NS, optional=True
        )
        self._volcano_jobs = Informer(
            client, restarts.VolcanoJob, restarts.read_volcano_job, ALL_NS, optional=True
        )
        self._fleet = Fleet()
        self._fleet_known = asyncio.Event()
        self._tracker = AttemptTracker()
        self._attempts: dict[cluster.Attempt, PodAttempt] = {}
        self._evicting: dict[cluster.Attempt, cluster.ManagedJob] = {}
        self._evicted: set[str] = set()

    async def follow(self, bus: ftbus.Bus, changed: Callable[[], None]) -> None:
        self._fleet, self._tracker = Fleet(), AttemptTracker()
        try:
            async with asyncio.TaskGroup() as tasks:
                of_volcano = (self._pod_groups, self._volcano_jobs)
                for informer in (self._nodes, self._pods, self._device_maps, *of_volcano):
                    tasks.create_task(informer.run(changed))
                if self._writer:
                    tasks.create_task(self._writer.run())
                await self._retire_moved_attempts(bus)
                await self._follow_conditions(bus, changed)
        finally:
            self._fleet_known.clear()

    async def _retire_moved_attempts(self, bus: ftbus.Bus) -> None:
        since = datetime.fromtimestamp(bus.now() - MEMORY_S, UTC)
        async with bus.subscribe("name=JOB_RESCHEDULED", start=since, follow=False) as events:
            async for event in over_gaps(events):
                self._tracker.retire((event.job or "", event.attempt or ""))

    async def _follow_conditions(self, bus: ftbus.Bus, changed: Callable[[], None]) -> None:
        async with bus.watch_packed(_CONDITIONS) as watch:
            while True:
                await catch_up(self._fleet, watch)
                self._fleet_known.set()
                changed()

    async def look(self) -> cluster.Cluster:
        await self._fleet_known.wait()
        nodes = await self._nodes.items()
        hosts = {node.name: node.host for node in nodes}
        maps = {each.node: each for each in await self._device_maps.items()}
        pods = await self._with_restart_rules(await self._current_pods(), maps.keys())
        attempts = self._tracker.assign(
            map(self._seated, pods), disruptions(self._fleet), self._fleet.nodes
        )
        self._attempts = {attempt.job.key: attempt for attempt in attempts}
        if self._writer:
            self._writer.update(WriterInputs(self._fleet, hosts.keys(), attempts, maps))
        # Pods can be gone before `move` returns, and the core would take the job for cancelled.
        jobs = {key: each.job for key, each in self._attempts.items()} | self._evicting
        return cluster.Cluster(
            hosts,
            plugin.defer_to_plugin(jobs.values(), maps.values()),
            with_chips=frozenset(node.name for node in nodes if node.has_chips),
        )

    async def _current_pods(self) -> list[JobPod]:
        """Return the cached pods, with those that we have evicted shown as leaving.

        The watch can lag behind our evictions, and those pods must not join the next attempt.
        """
        pods = await self._pods.items()
        self._evicted &= {pod.uid for pod in pods if pod.state == "live"}
        return [replace(pod, state="leaving") if pod.uid in self._evicted else pod for pod in pods]

    async def _with_restart_rules(
        self, pods: list[JobPod], mindcluster_nodes: Collection[str]
    ) -> list[JobPod]:
        """Add what the pods' PodGroups and jobs say about who restarts them."""
        if not any(pod.pod_group for pod in pods):
            return restarts.mark_fatal_exits(pods, {})
        pods = restarts.leave_to_huawei(pods, await self._pod_groups.items())
        if self._pod_groups.forbidden:
            pods = restarts.mark_unreadable(pods, mindcluster_nodes)
        return restarts.mark_fatal_exits(pods, dict(await self._volcano_jobs.items()))

    def _seated(self, pod: JobPod) -> JobPod:
        inventory = pod.die_ids and pod.node and self._fleet.node(pod.node).peek_inventory()
        return seated_by_die_id(pod, inventory.chips) if inventory else pod

    async def hold(self, order: cluster.HoldNode) -> None:
        node = await self._actions.taint(order.node, held=True)
        # The core takes the hold as complete once the condition is set. By then the cache must
        # show every pod that was bound before the taint.
        await self._wait_for_pods_of(order.node)
        await self._actions.set_condition(node, order.reason)

    async def _wait_for_pods_of(self, node: str) -> None:
        """Wait until the cache has every pod that the API server lists on the node."""
        with trying_to(f"list the pods of {node}"):
            listing = self._client.list(Pod, namespace=ALL_NS, fields={"spec.nodeName": node})
            there = {member.uid async for pod in listing if (member := read_pod(pod))}
        for _ in range(20):
            if there <= {pod.uid for pod in await self._pods.items() if pod.node == node}:
                return
            await asyncio.sleep(_CACHE_POLL_S)
        raise BackendError(f"the watch of pods does not yet show all those of {node}")

    async def release(self, order: cluster.ReleaseNode) -> None:
        node = await self._actions.taint(order.node, held=False)
        await self._actions.set_condition(node, None)

    async def evict_leftovers(self, order: cluster.EvictLeftovers) -> None:
        attempt = self._attempts.get(order.attempt)
        left = [pod for pod in attempt.pods if is_leftover(pod, order)] if attempt else []
        await self._actions.evict(left, f"its job has left it, and {order.reason}")
        self._evicted |= {pod.uid for pod in left}

    async def move(self, order: cluster.MoveJob) -> None:
        held = {node.name for node in await self._nodes.items() if node.host.held is not None}
        attempt = self._attempts.get(order.attempt)
        if attempt is None:
            raise BackendError("its pods have changed")
        live = [pod for pod in attempt.pods if pod.state == "live"]
        self._evicting[order.attempt] = order.job
        try:
            # A PodDisruptionBudget may allow only some evictions, so held nodes go first.
            await self._actions.evict([pod for pod in live if pod.node in held], order.reason)
            await self._actions.evict([pod for pod in live if pod.node not in held], order.reason)
            self._evicted |= {pod.uid for pod in live}
        finally:
            del self._evicting[order.attempt]
