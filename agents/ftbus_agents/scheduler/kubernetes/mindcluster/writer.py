"""Writes MindCluster's ConfigMaps on nodes where the device plugin does not."""

import asyncio
import contextlib
import copy
import functools
import itertools
import logging
import time
from collections.abc import Awaitable, Collection, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

from lightkube import AsyncClient
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import ConfigMap

from ftbus_agents.fleet.state import Fleet, NodeState
from ftbus_agents.scheduler.backend import BackendError, ReadFleet
from ftbus_agents.scheduler.core.cluster import ManagedJob
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from ftbus_agents.scheduler.kubernetes.api import ApiStatusError, trying_to
from ftbus_agents.scheduler.kubernetes.attempts import PodAttempt
from ftbus_agents.scheduler.kubernetes.mindcluster import plugin, resetconfig
from ftbus_agents.scheduler.kubernetes.mindcluster.deviceinfo import device_info, read_device_info
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import Version
from ftbus_agents.scheduler.kubernetes.mindcluster.resetconfig import JobFault, ResetInfo

log = logging.getLogger(__name__)

_ATTEMPT = "ftbus/attempt"
_REFRESH_S = 300
_IDLE_S = 5.0
_PAUSE_S = 0.5
_WRITES_AT_ONCE = 16

_NamespacedName = tuple[str, str]  # a namespace, and MindCluster's name for a job


class WriterInputs(NamedTuple):
    """The latest view of the bus and the cluster, from which the ConfigMaps are built."""

    read_fleet: ReadFleet
    hosts: Collection[str]
    attempts: Sequence[PodAttempt]
    device_maps: Mapping[str, plugin.DeviceInfoMap]


class ConfigMapWriter:
    """Brings the ConfigMaps up to date in a task of its own, so that it delays no decision.

    It holds the latest inputs, and the attempt and fault that it last handled for each job. It
    never overwrites what another writer has written.
    """

    def __init__(self, client: AsyncClient, settings: SchedulerSettings, version: Version) -> None:
        self._client = client
        self._settings = settings
        self._version = version
        self._inputs: WriterInputs | None = None
        self._updated = asyncio.Event()
        self._last_written: dict[_NamespacedName, tuple[str, JobFault | None]] = {}

    def update(self, inputs: WriterInputs) -> None:
        self._inputs = inputs
        self._updated.set()

    async def run(self) -> None:
        self._inputs = None
        self._last_written.clear()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_S):
                    await self._updated.wait()
            self._updated.clear()
            if self._inputs and (failures := await self._write(self._inputs)):
                log.warning("%s (%d ConfigMaps are behind)", failures[0], len(failures))
                await asyncio.sleep(_IDLE_S)
            await asyncio.sleep(_PAUSE_S)

    async def _write(self, inputs: WriterInputs) -> list[str]:
        """Write each ConfigMap that is out of date, and return the failures."""
        jobs, on_node = await inputs.read_fleet(functools.partial(self._plan, inputs))
        self._last_written = {key: last for key, last in self._last_written.items() if key in jobs}
        # There is a write for each node, so each is made only when one of a few tasks takes it.
        writes = itertools.chain(
            (
                self._write_reset_config(key, job, inputs, job.seats.keys() <= on_node.keys())
                for key, job in jobs.items()
                if self._settings.act and not job.unmanaged
            ),
            (self._write_device_info(node, there, inputs) for node, there in on_node.items()),
        )

        async def write_some() -> list[str]:
            return [failure for write in writes if (failure := await self._try(write))]

        failures = await asyncio.gather(*(write_some() for _ in range(_WRITES_AT_ONCE)))
        return list(itertools.chain(*failures))

    def _plan(
        self, inputs: WriterInputs, fleet: Fleet
    ) -> tuple[dict[_NamespacedName, ManagedJob], dict[str, list[ManagedJob]]]:
        """Return MindCluster's jobs, and the jobs on each node where we replace the plugin."""
        jobs = {
            (pod.namespace, pod.mindcluster_job): attempt.job
            for attempt in inputs.attempts
            if attempt.job.state in ("waiting", "running")
            for pod in attempt.pods
            if pod.mindcluster_job and pod.seats is not None
        }
        on_node: dict[str, list[ManagedJob]] = {
            node: [] for node in inputs.hosts if self._replaces_plugin(node, inputs, fleet)
        }
        for attempt in inputs.attempts:
            for node in filter(on_node.__contains__, attempt.job.seats):
                on_node[node].append(attempt.job)
        return jobs, on_node

    def _replaces_plugin(self, node: str, inputs: WriterInputs, fleet: Fleet) -> bool:
        """Whether we may act on the node, and no device plugin has written its ConfigMap."""
        state, known = fleet.nodes.get(node), inputs.device_maps.get(node)
        selected = state is not None and self._settings.only.matches(node, state.labels)
        return self._settings.act and selected and (known is None or known.ours is not None)

    async def _try(self, write: Awaitable[None]) -> str | None:
        await asyncio.sleep(0)  # thousands of jobs must not hold up the event loop
        try:
            await write
        except BackendError as error:
            # Someone else was first. The next round sees whether the map is still ours.
            conflict = isinstance(error, ApiStatusError) and error.status == HTTPStatus.CONFLICT
            return None if conflict else str(error)
        return None

    def _new_device_info(
        self, state: NodeState, jobs: list[ManagedJob], config: ConfigMap | None
    ) -> dict[str, str] | None:
        """Return the node's ConfigMap data if that has changed, or is due for a refresh."""
        if state.lost or not (state.devices and state.outline and state.outline.state == "ready"):
            return None
        used = {at for at in state.devices if any(job.may_use(state.name, [at]) for job in jobs)}
        now = int(time.time())
        if config and config.data:
            then = read_device_info(config.data).update_time
            same = device_info(state, used, self._version, then) == config.data
            if same and now - then < _REFRESH_S:
                return None
            now = max(now, then + 1)  # readers skip a map whose time has not moved on
        return device_info(state, used, self._version, now)

    async def _write_device_info(
        self, node: str, jobs: list[ManagedJob], inputs: WriterInputs
    ) -> None:
        config = known.ours if (known := inputs.device_maps.get(node)) else None
        data = await inputs.read_fleet(
            lambda fleet: self._new_device_info(fleet.node(node), jobs, config)
        )
        if data is None:
            return
        meta = ObjectMeta(
            name=plugin.DEVICE_INFO_PREFIX + node,
            namespace=plugin.NAMESPACE,
            labels={"mx-consumer-cim": "true"},
        )
        await self._store(config or ConfigMap(metadata=meta), data, {})

    async def _write_reset_config(
        self, key: _NamespacedName, job: ManagedJob, inputs: WriterInputs, ours: bool
    ) -> None:
        """Advance the job's `reset-config`, and its `fault-config` with it.

        `ours` says that we replace the plugin on all of the job's nodes. If we do not, this only
        clears what we wrote for an earlier attempt.
        """
        namespace, name = key
        find_fault = functools.partial(resetconfig.find_job_fault, job)
        fault = await inputs.read_fleet(find_fault) if ours else None
        if self._last_written.get(key) == (job.attempt, fault):
            return
        config = await self._fetch(namespace, f"reset-config-{name}")
        if config and (written := _read_own_reset_config(config)):
            attempt, before = written
            after = before if attempt == job.attempt else ResetInfo()
            after = resetconfig.advance(after, fault) if ours else after
            if after != before or (after.ranks and attempt != job.attempt):
                now = int(time.time())
                ranks = await self._fetch(namespace, f"fault-config-{name}")
                if ranks and (plugin.is_ours(ranks) or _is_unwritten(ranks)):
                    await self._store(ranks, resetconfig.fault_config(after, now), {})
                data = resetconfig.reset_config(after, self._version, now)
                await self._store(config, data, {_ATTEMPT: job.attempt})
        self._last_written[key] = job.attempt, fault

    async def _fetch(self, namespace: str, name: str) -> ConfigMap | None:
        """Read a ConfigMap. Return None if there is none, or if we may not read it."""
        try:
            with trying_to(f"read the ConfigMap {namespace}/{name}"):
                return await self._client.get(ConfigMap, name, namespace=namespace)
        except ApiStatusError as error:
            if error.status == HTTPStatus.FORBIDDEN:  # a site may leave a namespace out
                log.warning("%s", error)
            elif error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def _store(self, old: ConfigMap, data: dict[str, str], extra: dict[str, str]) -> None:
        """Write the data and `extra` annotations, unless `old` has changed since it was read."""
        assert old.metadata
        data = {**(old.data or {}), **data}
        meta = copy.copy(old.metadata)
        meta.annotations = {**(meta.annotations or {}), **extra}
        meta.annotations[plugin.HASH_ANNOTATION] = plugin.data_hash(data)
        new = ConfigMap(metadata=meta, data=data, binaryData=old.binaryData)
        with trying_to(f"write the ConfigMap {meta.namespace}/{meta.name}"):
            await (self._client.replace(new) if meta.resourceVersion else self._client.create(new))


def _is_unwritten(config: ConfigMap) -> bool:
    """Whether the ConfigMap is still as its user created it. Every writer adds a check code."""
    return not (config.data or {}).get("checkCode")


def _read_own_reset_config(config: ConfigMap) -> tuple[str | None, ResetInfo] | None:
    """Return the attempt and content of a `reset-config`, or None if it is another writer's."""
    if _is_unwritten(config):
        return None, ResetInfo()
    if not (plugin.is_ours(config) and config.metadata and config.metadata.annotations):
        return None
    info = resetconfig.read_reset_config(config.data or {})
    return None if info is None else (config.metadata.annotations.get(_ATTEMPT), info)
