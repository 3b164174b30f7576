"""Joins the informers, the attempt tracker and the API writes into a back end."""

import asyncio
import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

from lightkube import ALL_NS, AsyncClient
from lightkube.resources.core_v1 import ConfigMap, Node, Pod

import ftbus
from ftbus.health import PROBLEM_KINDS
from ftbus_agents.fleet.reading import over_gaps
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.backend import BackendError, ReadFleet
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

_CONDITIONS = frozenset({
    *(kind.name for kind in PROBLEM_KINDS), "JOB_MOVING", "JOB_EVACUATE", "NPU_INVENTORY",
    "CLIENT_LOST", "RESET_REQUESTED", "RESET_ORDERED", "OUTAGE_DETECTED", "FAULTS_SILENCED",
})  # fmt: skip
_CACHE_POLL_S = 0.05


class _Caches(NamedTuple):
    """A copy of what the back end knows at one moment, for another thread to make a view of."""

    nodes: list[CachedNode]
    device_maps: list[plugin.DeviceInfoMap]
    pods: list[JobPod]
    pod_groups: list[Any] | None  # None: no pod has one
    volcano_jobs: list[Any]
    evicted: set[str]
    evicting: dict[cluster.Attempt, cluster.ManagedJob]
    tracker: AttemptTracker  # no copy. The thread may get to this only during the next lease


class _View(NamedTuple):
    """The cluster as the scheduler's core sees it, with what the back end's writes need of it."""

    cluster: cluster.Cluster
    attempts: dict[cluster.Attempt, PodAttempt]
    device_maps: dict[str, plugin.DeviceInfoMap]
    seen_leaving: set[str]  # the evicted pods that the cache no longer shows as live


class KubernetesBackend:
    """Implements `Backend` with watches on the API server.

    It keeps caches of nodes, pods, Volcano's objects and the device plugin's ConfigMaps. It also
    remembers the evictions that it has made and that the cache of pods does not show yet.
    """

    kinds_read: Collection[str] = _CONDITIONS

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
        self.read_fleet: ReadFleet = _no_fleet_yet
        self._knows_retired = asyncio.Event()
        self._tracker = AttemptTracker()
        self._attempts: dict[cluster.Attempt, PodAttempt] = {}
        self._evicting: dict[cluster.Attempt, cluster.ManagedJob] = {}
        self._evicted: set[str] = set()

    async def follow(self, bus: ftbus.Bus, changed: Callable[[], None]) -> None:
        self._tracker = AttemptTracker()
        try:
            async with asyncio.TaskGroup() as tasks:
                of_volcano = (self._pod_groups, self._volcano_jobs)
                for informer in (self._nodes, self._pods, self._device_maps, *of_volcano):
                    tasks.create_task(informer.run(changed))
                if self._writer:
                    tasks.create_task(self._writer.run())
                await self._retire_moved_attempts(bus)
                self._knows_retired.set()
        finally:
            self._knows_retired.clear()

    async def _retire_moved_attempts(self, bus: ftbus.Bus) -> None:
        since = datetime.fromtimestamp(bus.now() - MEMORY_S, UTC)
        async with bus.subscribe("name=JOB_RESCHEDULED", start=since, follow=False) as events:
            async for event in over_gaps(events):
                self._tracker.retire((event.job or "", event.attempt or ""))

    async def look(self) -> cluster.Cluster:
        await self._knows_retired.wait()
        nodes, maps = await self._nodes.items(), await self._device_maps.items()
        pods, evicted = await self._pods.items(), set(self._evicted)
        has_groups = any(pod.pod_group for pod in pods)
        caches = _Caches(
            nodes,
            maps,
            pods,
            await self._pod_groups.items() if has_groups else None,
            await self._volcano_jobs.items() if has_groups else [],
            evicted,
            dict(self._evicting),
            self._tracker,
        )
        # This walks the whole cluster, which must not hold up the event loop.
        view = await self.read_fleet(functools.partial(self._view, caches))
        self._attempts = view.attempts
        self._evicted -= view.seen_leaving
        if self._writer:
            attempts, hosts = list(view.attempts.values()), view.cluster.hosts.keys()
            self._writer.update(WriterInputs(self.read_fleet, hosts, attempts, view.device_maps))
        return view.cluster

    def _view(self, caches: _Caches, fleet: Fleet) -> _View:
        maps = {each.node: each for each in caches.device_maps}
        # The watch can lag behind our evictions, and those pods must not join the next attempt.
        lagging = caches.evicted & {pod.uid for pod in caches.pods if pod.state == "live"}
        pods = [replace(pod, state="leaving") if pod.uid in lagging else pod for pod in caches.pods]
        if caches.pod_groups is not None:  # what these and the jobs say about who restarts a pod
            pods = restarts.leave_to_huawei(pods, caches.pod_groups)
            if self._pod_groups.forbidden:
                pods = restarts.mark_unreadable(pods, maps.keys())
        pods = restarts.mark_fatal_exits(pods, dict(caches.volcano_jobs))
        seated = (_seated(pod, fleet) for pod in pods)
        assigned = caches.tracker.assign(seated, disruptions(fleet), fleet.nodes)
        attempts = {each.job.key: each for each in assigned}
        # Pods can be gone before `move` returns, and the core would take the job for cancelled.
        jobs = {key: each.job for key, each in attempts.items()} | caches.evicting
        whole = cluster.Cluster(
            {node.name: node.host for node in caches.nodes},
            plugin.defer_to_plugin(jobs.values(), maps.values()),
            with_chips=frozenset(node.name for node in caches.nodes if node.has_chips),
        )
        return _View(whole, attempts, maps, caches.evicted - lagging)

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


async def _no_fleet_yet(read: Callable[[Fleet], Any]) -> Any:
    raise BackendError("the scheduler has not begun")


def _seated(pod: JobPod, fleet: Fleet) -> JobPod:
    inventory = pod.die_ids and pod.node and fleet.node(pod.node).peek_inventory()
    return seated_by_die_id(pod, inventory.chips) if inventory else pod
