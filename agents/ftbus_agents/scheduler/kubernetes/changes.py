"""The back end's writes: marks on nodes, evictions, and the Events that explain them."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime

from lightkube import AsyncClient
from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import DeleteOptions, ObjectMeta, Preconditions
from lightkube.resources.core_v1 import Event, Node, Pod
from lightkube.types import PatchType

from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.kubernetes import marks
from ftbus_agents.scheduler.kubernetes.api import COMPONENT, Refused, trying_to
from ftbus_agents.scheduler.kubernetes.pods import Member

log = logging.getLogger(__name__)

_NOT_FOUND = 404
_EVICTIONS_AT_ONCE = 32


class Changes:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._evictions = asyncio.Semaphore(_EVICTIONS_AT_ONCE)

    async def taint(self, name: str, *, held: bool) -> Node:
        with trying_to(f"{'taint' if held else 'untaint'} {name}"):
            node = await self._client.get(Node, name)
            if patch := marks.taint_patch(node, held=held):
                return await self._client.patch(Node, name, patch, patch_type=PatchType.MERGE)
            return node

    async def explain(self, node: Node, reason: str | None) -> None:
        """Set our condition, or with None remove it."""
        assert node.metadata and node.metadata.name
        name = node.metadata.name
        if (patch := marks.condition_patch(node, reason, datetime.now(UTC))) is None:
            return
        with trying_to(f"write the condition of {name}"):
            await self._client.patch(Node.Status, name, patch)
        subject = ObjectReference(apiVersion="v1", kind="Node", name=name, uid=node.metadata.uid)
        if reason is None:
            await self._record(subject, "Normal", "NodeReleased", "ftbus holds it no longer")
        else:
            await self._record(subject, "Warning", "NodeHeld", reason)

    async def evict(self, pods: Sequence[Member], reason: str) -> None:
        """Tries them all, and then raises if any was refused."""
        results = await asyncio.gather(*(self._evict(pod, reason) for pod in pods))
        if refusals := [each for each in results if each]:
            more = f" ({len(refusals)} pods are left)" if len(refusals) > 1 else ""
            raise BackendError(refusals[0] + more)

    async def _evict(self, pod: Member, reason: str) -> str | None:
        eviction = Pod.Eviction(
            metadata=ObjectMeta(name=pod.name, namespace=pod.namespace),
            # A replacement may have the same name.
            deleteOptions=DeleteOptions(preconditions=Preconditions(uid=pod.uid)),
        )
        async with self._evictions:
            try:
                with trying_to(f"evict {pod.namespace}/{pod.name}"):
                    await self._client.create(eviction, name=pod.name)
            except BackendError as error:
                gone = isinstance(error, Refused) and error.status == _NOT_FOUND
                return None if gone else str(error)
        subject = ObjectReference(
            apiVersion="v1", kind="Pod", namespace=pod.namespace, name=pod.name, uid=pod.uid
        )
        async with self._evictions:  # behind the evictions that are waiting
            await self._record(subject, "Warning", "Evicted", reason)
        return None

    async def _record(self, subject: ObjectReference, kind: str, reason: str, text: str) -> None:
        """An Event only informs, so a failure holds nothing up."""
        now = datetime.now(UTC).replace(microsecond=0)
        event = Event(
            metadata=ObjectMeta(generateName="ftbus-", namespace=subject.namespace or "default"),
            involvedObject=subject,
            type=kind,
            reason=reason,
            message=text,
            source=EventSource(component=COMPONENT),
            firstTimestamp=now,
            lastTimestamp=now,
            count=1,
        )
        try:
            with trying_to(f"record an Event for {subject.name}"):
                await self._client.create(event)
        except BackendError as error:
            log.warning("%s", error)
