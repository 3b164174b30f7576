"""Joins the mirrors, the attempts and the writes into a back end."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from lightkube import ALL_NS, AsyncClient
from lightkube.resources.core_v1 import ConfigMap, Node, Pod

import ftbus
from ftbus_agents.fleet.reading import over_gaps
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.core.cluster import (
    Attempt,
    Cluster,
    HoldNode,
    Job,
    MoveJob,
    ReleaseNode,
)
from ftbus_agents.scheduler.core.evidence import MEMORY_S
from ftbus_agents.scheduler.core.round import Settings
from ftbus_agents.scheduler.kubernetes.api import trying_to
from ftbus_agents.scheduler.kubernetes.attempts import Attempts, Run, strikes
from ftbus_agents.scheduler.kubernetes.changes import Changes
from ftbus_agents.scheduler.kubernetes.marks import read_node
from ftbus_agents.scheduler.kubernetes.mindcluster import plugin
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import Version
from ftbus_agents.scheduler.kubernetes.mindcluster.writer import Scene, Writer
from ftbus_agents.scheduler.kubernetes.mirror import Mirror
from ftbus_agents.scheduler.kubernetes.pods import Member, read_pod

_CONDITIONS = (
    "name=NPU_FAULT|JOB_MOVING|JOB_EVACUATE"
    "|NPU_INVENTORY|CLIENT_LOST|DEVICE_ISOLATED|RESET_REQUESTED|RESET_ORDERED"
)
_CATCH_UP_S = 0.05


class KubernetesBackend:
    def __init__(
        self, client: AsyncClient, settings: Settings, mindcluster: Version | None = None
    ) -> None:
        self._client = client
        self._changes = Changes(client)
        self._writer = Writer(client, settings, mindcluster) if mindcluster else None
        self._nodes = Mirror(client, Node, read_node)
        self._pods = Mirror(client, Pod, read_pod, ALL_NS)
        self._device_maps = Mirror(client, ConfigMap, plugin.read_device_map, plugin.NAMESPACE)
        self._fleet = Fleet()
        self._fleet_known = asyncio.Event()
        self._attempts = Attempts()
        self._runs: dict[Attempt, Run] = {}
        self._evicting: dict[Attempt, Job] = {}
        self._evicted: set[str] = set()

    async def follow(self, bus: ftbus.Bus, changed: Callable[[], None]) -> None:
        self._fleet, self._attempts = Fleet(), Attempts()
        try:
            async with asyncio.TaskGroup() as tasks:
                for mirror in (self._nodes, self._pods, self._device_maps):
                    tasks.create_task(mirror.run(changed))
                if self._writer:
                    tasks.create_task(self._writer.run())
                await self._recall_moves(bus)
                await self._follow_conditions(bus, changed)
        finally:
            self._fleet_known.clear()

    async def _recall_moves(self, bus: ftbus.Bus) -> None:
        since = datetime.fromtimestamp(bus.now() - MEMORY_S, UTC)
        async with bus.subscribe("name=JOB_RESCHEDULED", start=since, follow=False) as events:
            async for event in over_gaps(events):
                self._attempts.spend((event.job or "", event.attempt or ""))

    async def _follow_conditions(self, bus: ftbus.Bus, changed: Callable[[], None]) -> None:
        async with bus.watch(_CONDITIONS) as watch:
            while True:
                for change in await watch.changes():
                    self._fleet.apply(change.event, ended=change.ended)
                self._fleet_known.set()
                changed()

    async def look(self) -> Cluster:
        await self._fleet_known.wait()
        hosts = dict(await self._nodes.items())
        maps = {each.node: each for each in await self._device_maps.items()}
        runs = self._attempts.sort(await self._members(), strikes(self._fleet))
        self._runs = {run.job.key: run for run in runs}
        if self._writer:
            self._writer.show(Scene(self._fleet, hosts.keys(), runs, maps))
        # Pods can be gone before `move` returns, and the core would take the job for cancelled.
        jobs = {run.job.key: run.job for run in runs} | self._evicting
        return Cluster(hosts, plugin.give_way(jobs.values(), maps.values()))

    async def _members(self) -> list[Member]:
        """The watch can lag behind our evictions, and those pods must not join the next attempt."""
        pods = await self._pods.items()
        self._evicted &= {pod.uid for pod in pods if pod.state == "live"}
        return [replace(pod, state="leaving") if pod.uid in self._evicted else pod for pod in pods]

    async def hold(self, order: HoldNode) -> None:
        node = await self._changes.taint(order.node, held=True)
        # The condition makes the hold show, so by then the view must have every pod that got in.
        await self._catch_up(order.node)
        await self._changes.explain(node, order.reason)

    async def _catch_up(self, node: str) -> None:
        with trying_to(f"list the pods of {node}"):
            listing = self._client.list(Pod, namespace=ALL_NS, fields={"spec.nodeName": node})
            there = {member.uid async for pod in listing if (member := read_pod(pod))}
        for _ in range(20):
            if there <= {pod.uid for pod in await self._pods.items() if pod.node == node}:
                return
            await asyncio.sleep(_CATCH_UP_S)
        raise BackendError(f"the watch of pods does not yet show all those of {node}")

    async def release(self, order: ReleaseNode) -> None:
        await self._changes.explain(await self._changes.taint(order.node, held=False), None)

    async def move(self, order: MoveJob) -> None:
        hosts = dict(await self._nodes.items())
        run = self._runs.get(order.attempt)
        if run is None:
            raise BackendError("its pods have changed")
        live = [pod for pod in run.pods if pod.state == "live"]
        held = {name for name, host in hosts.items() if host.held is not None}
        self._evicting[order.attempt] = order.job
        try:
            # What a disruption budget allows must go to the pods that are in harm's way.
            await self._changes.evict([pod for pod in live if pod.node in held], order.reason)
            await self._changes.evict([pod for pod in live if pod.node not in held], order.reason)
            self._evicted |= {pod.uid for pod in live}
        finally:
            del self._evicting[order.attempt]
