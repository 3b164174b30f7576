"""The back end's writes: taints, node conditions, evictions, and the Events that explain them."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from http import HTTPStatus

from lightkube import ApiError, AsyncClient
from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import DeleteOptions, ObjectMeta, Preconditions
from lightkube.resources.core_v1 import Event, Node, Pod
from lightkube.types import PatchType

from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.kubernetes import nodes
from ftbus_agents.scheduler.kubernetes.api import COMPONENT, ApiStatusError, trying_to
from ftbus_agents.scheduler.kubernetes.pods import JobPod

log = logging.getLogger(__name__)

_EVICTIONS_AT_ONCE = 32


class ApiActions:
    """Makes the writes through the API server, with a limit on the evictions in flight."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._evictions = asyncio.Semaphore(_EVICTIONS_AT_ONCE)

    async def taint(self, name: str, *, held: bool) -> Node:
        """Add or remove our taint, and return the node as it then is."""
        with trying_to(f"{'taint' if held else 'untaint'} {name}"):
            node = await self._client.get(Node, name)
            if patch := nodes.taint_patch(node, held=held):
                return await self._client.patch(Node, name, patch, patch_type=PatchType.MERGE)
            return node

    async def set_condition(self, node: Node, reason: str | None) -> None:
        """Set our condition to this reason, or with None remove it, and emit an Event."""
        assert node.metadata and node.metadata.name
        name = node.metadata.name
        if (patch := nodes.condition_patch(node, reason, datetime.now(UTC))) is None:
            return
        with trying_to(f"write the condition of {name}"):
            await self._client.patch(Node.Status, name, patch)
        subject = ObjectReference(apiVersion="v1", kind="Node", name=name, uid=node.metadata.uid)
        if reason is None:
            await self._emit(subject, "Normal", "NodeReleased", "ftbus holds it no longer")
        else:
            await self._emit(subject, "Warning", "NodeHeld", reason)

    async def evict(self, pods: Sequence[JobPod], reason: str) -> None:
        """Try to evict every pod, and then raise BackendError if any eviction was refused."""
        results = await asyncio.gather(*(self._evict(pod, reason) for pod in pods))
        if refusals := [each for each in results if each]:
            more = f" ({len(refusals)} pods are left)" if len(refusals) > 1 else ""
            raise BackendError(refusals[0] + more)

    async def _evict(self, pod: JobPod, reason: str) -> str | None:
        """Evict one pod. Return why that was refused, or None if the pod is leaving or gone."""
        async with self._evictions:
            try:
                await self._create_eviction(pod)
            except BackendError as error:
                gone = isinstance(error, ApiStatusError) and error.status == HTTPStatus.NOT_FOUND
                return None if gone else str(error)
        subject = ObjectReference(
            apiVersion="v1", kind="Pod", namespace=pod.namespace, name=pod.name, uid=pod.uid
        )
        async with self._evictions:  # queue again, behind the evictions that are waiting
            await self._emit(subject, "Warning", "Evicted", reason)
        return None

    async def _create_eviction(self, pod: JobPod) -> None:
        """Post an Eviction of policy/v1, or of policy/v1beta1 to Kubernetes 1.21 and older.

        The answer is not remembered: during an upgrade, API servers of both kinds share an address.
        """
        eviction = Pod.Eviction(
            metadata=ObjectMeta(name=pod.name, namespace=pod.namespace),
            # A replacement may have the same name.
            deleteOptions=DeleteOptions(preconditions=Preconditions(uid=pod.uid)),
        )
        with trying_to(f"evict {pod.namespace}/{pod.name}"):
            try:
                await self._client.create(eviction, name=pod.name)
            except ApiError as error:
                if error.status.code != HTTPStatus.BAD_REQUEST:
                    raise
                eviction.apiVersion = "policy/v1beta1"
                await self._client.create(eviction, name=pod.name)

    async def _emit(self, subject: ObjectReference, kind: str, reason: str, text: str) -> None:
        """Create a Kubernetes Event. It only informs, so a failure is logged and not raised."""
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
