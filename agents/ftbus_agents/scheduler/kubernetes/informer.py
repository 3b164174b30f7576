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
    """

    def __init__(
        self,
        client: AsyncClient,
        kind: Any,
        read: Callable[[Any], T | None],
        namespace: str | None = None,
        renew_s: float = 30.0,
    ) -> None:
        self._client = client
        self._kind = kind
        self._read = read
        self._namespace = namespace
        self._renew_s = renew_s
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
        while True:
            try:
                version = await self._list()
                self._error = ""
                self._synced.set()
                changed()
                while True:
                    version = await self._watch(version, changed)
                    backoff.clear()
            except BackendError as error:
                if isinstance(error, ApiStatusError) and error.status == HTTPStatus.GONE:
                    log.info("the watch of %s has expired; listing them again", self._plural)
                else:
                    self._error = str(error)
            finally:
                self._synced.clear()
            changed()
            await asyncio.sleep(random.uniform(0.5, 1) * backoff.failed(time.monotonic()))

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
