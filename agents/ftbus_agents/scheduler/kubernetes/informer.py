"""Keeps a cache of one kind of object by listing and then watching, like client-go's informer."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Generic, TypeVar

from lightkube import AsyncClient

from ftbus.backoff import Backoff
from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.kubernetes.api import ApiStatusError, trying_to

log = logging.getLogger(__name__)

T = TypeVar("T")

_PAGE = 500
_RELIST_S = 3.0


class Informer(Generic[T]):
    """Caches what `read` makes of each object, and nothing where `read` returns None.

    A dead connection looks like a quiet cluster, so the watch is opened anew every `renew_s`.

    An `optional` kind is a custom resource, which a cluster may not have, or an older ClusterRole
    may not cover. The cache is then empty, and in the second case `forbidden` is set.
    """

    def __init__(
        self,
        client: AsyncClient,
        kind: Any,
        read: Callable[[Any], T | None],
        namespace: str | None = None,
        renew_s: float = 30.0,
        *,
        optional: bool = False,
    ) -> None:
        self._client = client
        self._kind = kind
        self._read = read
        self._namespace = namespace
        self._renew_s = renew_s
        self._optional = optional
        self.forbidden = False
        self._plural = f"{kind.__name__.lower()}s"
        self._items: dict[str, T] = {}  # by UID
        self._synced = asyncio.Event()
        self._error = ""

    async def items(self) -> list[T]:
        """Return the cached items. If the cache is stale, wait a little for it, and then raise."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELIST_S):
                await self._synced.wait()
        if not self._synced.is_set():
            raise BackendError(self._error or f"still listing {self._plural}")
        return list(self._items.values())

    async def run(self, changed: Callable[[], None]) -> None:
        """Keep the cache up to date until cancelled, and call `changed` after each change."""
        backoff = Backoff(first_s=0.25, longest_s=8.0)
        try:
            while True:
                try:
                    version = await self._list()
                    self._error, self.forbidden = "", False
                    self._synced.set()
                    changed()
                    while True:
                        version = await self._watch(version, changed)
                        backoff.clear()
                except BackendError as error:
                    self._note_failure(error)
                changed()
                await asyncio.sleep(random.uniform(0.5, 1) * backoff.failed(time.monotonic()))
        finally:
            self._synced.clear()

    def _note_failure(self, error: BackendError) -> None:
        """Mark the cache as stale, unless the failure only says that an optional kind is absent."""
        status = error.status if isinstance(error, ApiStatusError) else None
        if self._optional and status in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            if status == HTTPStatus.FORBIDDEN and not self.forbidden:
                log.warning("%s; apply deploy/kubernetes/rbac.yaml again", error)
            self._items, self.forbidden = {}, status == HTTPStatus.FORBIDDEN
            self._synced.set()
            return
        self._synced.clear()
        if status == HTTPStatus.GONE:
            log.info("the watch of %s has expired; listing them again", self._plural)
        else:
            self._error = str(error)

    async def _list(self) -> str:
        """Fill the cache anew, and return the resourceVersion to watch from."""
        items = {}
        with trying_to(f"list {self._plural}"):
            listing = self._client.list(self._kind, namespace=self._namespace, chunk_size=_PAGE)
            async for each in listing:
                if (item := self._read(each)) is not None:
                    items[each.metadata.uid] = item
        self._items = items
        return listing.resourceVersion

    async def _watch(self, version: str, changed: Callable[[], None]) -> str:
        """Apply changes for `renew_s`, and return the resourceVersion to go on from."""
        events: Any = self._client.watch(
            self._kind, namespace=self._namespace, resource_version=version
        )
        with trying_to(f"watch {self._plural}"), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._renew_s), contextlib.aclosing(events):
                async for change, each in events:
                    version = each.metadata.resourceVersion
                    item = None if change == "DELETED" else self._read(each)
                    if item != self._items.pop(each.metadata.uid, None):
                        changed()
                    if item is not None:
                        self._items[each.metadata.uid] = item
        return version
