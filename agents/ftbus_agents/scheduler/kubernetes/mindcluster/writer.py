"""Stands in for the device plugin as the writer of MindCluster's ConfigMaps."""

import asyncio
import contextlib
import copy
import json
import logging
import time
from collections.abc import Awaitable, Collection, Mapping, Sequence
from dataclasses import dataclass

from lightkube import AsyncClient
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import ConfigMap

from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.core.cluster import Job
from ftbus_agents.scheduler.core.round import Settings
from ftbus_agents.scheduler.kubernetes.api import Refused, trying_to
from ftbus_agents.scheduler.kubernetes.attempts import Run
from ftbus_agents.scheduler.kubernetes.mindcluster import plugin, resetconfig
from ftbus_agents.scheduler.kubernetes.mindcluster.deviceinfo import device_info
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import Version
from ftbus_agents.scheduler.kubernetes.mindcluster.resetconfig import Hit, Recovery

log = logging.getLogger(__name__)

_ATTEMPT = "ftbus/attempt"
_FORBIDDEN, _NOT_FOUND, _CONFLICT = 403, 404, 409
_REFRESH_S = 300
_IDLE_S = 5.0
_PAUSE_S = 0.5
_WRITES_AT_ONCE = 16

_Place = tuple[str, str]  # a namespace, and MindCluster's name for a job


@dataclass(frozen=True, slots=True)
class Scene:
    fleet: Fleet
    hosts: Collection[str]
    runs: Sequence[Run]
    device_maps: Mapping[str, plugin.DeviceMap]


class Writer:
    def __init__(self, client: AsyncClient, settings: Settings, version: Version) -> None:
        self._client = client
        self._settings = settings
        self._version = version
        self._scene: Scene | None = None
        self._shown = asyncio.Event()
        self._slots = asyncio.Semaphore(_WRITES_AT_ONCE)
        self._told: dict[_Place, tuple[str, Hit | None]] = {}

    def show(self, scene: Scene) -> None:
        self._scene = scene
        self._shown.set()

    async def run(self) -> None:
        self._scene = None
        self._told.clear()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_S):
                    await self._shown.wait()
            self._shown.clear()
            if self._scene and (failures := await self._write(self._scene)):
                log.warning("%s (%d ConfigMaps are behind)", failures[0], len(failures))
                await asyncio.sleep(_IDLE_S)
            await asyncio.sleep(_PAUSE_S)

    async def _write(self, scene: Scene) -> list[str]:
        nodes = {node for node in scene.hosts if self._stands_in(node, scene)}
        jobs = {
            (pod.namespace, pod.mindcluster_job): run.job
            for run in scene.runs
            if run.job.state in ("waiting", "running")
            for pod in run.pods
            if pod.mindcluster_job
        }
        self._told = {place: told for place, told in self._told.items() if place in jobs}
        on_node: dict[str, list[Job]] = {node: [] for node in nodes}
        for run in scene.runs:
            for node in run.job.seats.keys() & nodes:
                on_node[node].append(run.job)
        writes = [
            self._tell_job(place, job, scene.fleet, job.seats.keys() <= nodes)
            for place, job in jobs.items()
            if self._settings.act and not job.unmanaged
        ]
        writes += (self._describe(node, there, scene) for node, there in on_node.items())
        return [failure for failure in await asyncio.gather(*map(self._try, writes)) if failure]

    def _stands_in(self, node: str, scene: Scene) -> bool:
        state, known = scene.fleet.nodes.get(node), scene.device_maps.get(node)
        selected = state is not None and self._settings.only.matches(node, state.labels)
        return self._settings.act and selected and (known is None or known.ours is not None)

    async def _try(self, write: Awaitable[None]) -> str | None:
        async with self._slots:
            await asyncio.sleep(0)  # thousands of nodes must not hold up the scheduler
            try:
                await write
            except BackendError as error:
                # Someone else was first. The next round sees whether the map is still ours.
                overtaken = isinstance(error, Refused) and error.status == _CONFLICT
                return None if overtaken else str(error)
        return None

    async def _describe(self, node: str, jobs: list[Job], scene: Scene) -> None:
        state, known = scene.fleet.nodes.get(node), scene.device_maps.get(node)
        if state is None or not state.ready or not (state.inventory and state.inventory.chips):
            return
        devices = [chip.device for chip in state.inventory.chips]
        used = {each for each in devices if any(job.may_use(node, [each]) for job in jobs)}
        now, config = int(time.time()), known and known.ours
        if config and config.data:
            then = json.loads(config.data["DeviceInfoCfg"])["DeviceInfo"]["UpdateTime"]
            same = device_info(state, used, self._version, then) == config.data
            if same and now - then < _REFRESH_S:
                return
            now = max(now, then + 1)  # readers skip a map whose time has not moved on
        meta = ObjectMeta(
            name=plugin.DEVICE_MAP_PREFIX + node,
            namespace=plugin.NAMESPACE,
            labels={"mx-consumer-cim": "true"},
        )
        data = device_info(state, used, self._version, now)
        await self._store(config or ConfigMap(metadata=meta), data, {})

    async def _tell_job(self, place: _Place, job: Job, fleet: Fleet, ours: bool) -> None:
        """On nodes that are not `ours`, it only takes back what it told an earlier attempt."""
        (namespace, name), hit = place, resetconfig.find_hit(job, fleet) if ours else None
        if self._told.get(place) == (job.attempt, hit):
            return
        config = await self._fetch(namespace, f"reset-config-{name}")
        if config and (written := _written(config)):
            attempt, before = written
            after = before if attempt == job.attempt else Recovery()
            after = resetconfig.advance(after, hit) if ours else after
            if after != before or (after.ranks and attempt != job.attempt):
                now = int(time.time())
                await self._tell_ranks(namespace, name, after, now)
                data = resetconfig.reset_config(after, self._version, now)
                await self._store(config, data, {_ATTEMPT: job.attempt})
        self._told[place] = job.attempt, hit

    async def _tell_ranks(self, namespace: str, name: str, recovery: Recovery, now: int) -> None:
        config = await self._fetch(namespace, f"fault-config-{name}")
        if config and (plugin.is_ours(config) or _is_unwritten(config)):
            await self._store(config, resetconfig.fault_config(recovery, now), {})

    async def _fetch(self, namespace: str, name: str) -> ConfigMap | None:
        try:
            with trying_to(f"read the ConfigMap {namespace}/{name}"):
                return await self._client.get(ConfigMap, name, namespace=namespace)
        except Refused as error:
            if error.status == _FORBIDDEN:  # a site may leave a namespace out
                log.warning("%s", error)
            elif error.status != _NOT_FOUND:
                raise
            return None

    async def _store(self, old: ConfigMap, data: dict[str, str], notes: dict[str, str]) -> None:
        """Refused if anyone has written since `old` was read."""
        assert old.metadata
        data = {**(old.data or {}), **data}
        meta = copy.copy(old.metadata)
        meta.annotations = {**(meta.annotations or {}), **notes, plugin.SEAL: plugin.seal(data)}
        new = ConfigMap(metadata=meta, data=data, binaryData=old.binaryData)
        with trying_to(f"write the ConfigMap {meta.namespace}/{meta.name}"):
            await (self._client.replace(new) if meta.resourceVersion else self._client.create(new))


def _is_unwritten(config: ConfigMap) -> bool:
    """As its user created it. Every writer gives a check code."""
    return not (config.data or {}).get("checkCode")


def _written(config: ConfigMap) -> tuple[str | None, Recovery] | None:
    """What a reset-config says, and of which attempt. None if it is another writer's."""
    if _is_unwritten(config):
        return None, Recovery()
    if not (plugin.is_ours(config) and config.metadata and config.metadata.annotations):
        return None
    try:
        recovery = resetconfig.read_reset_config(config.data or {})
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
        return None
    return config.metadata.annotations.get(_ATTEMPT), recovery
