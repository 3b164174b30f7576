"""For your own tests: `local_bus` runs a real broker inside the test's process."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from ftbus.broker.server import embedded_server
from ftbus.client.bus import Bus, connect

__all__ = ["local_bus"]


@contextlib.asynccontextmanager
async def local_bus() -> AsyncIterator[Bus]:
    """Start a private broker with a throw-away store, and connect to it.

    More clients, in this process or another, can connect to the bus's `url`.
    """
    with tempfile.TemporaryDirectory(prefix="ftbus-") as folder:
        url = f"ipc://{folder}/broker.sock"
        async with embedded_server(Path(folder), [url]) as server:
            # Not a TaskGroup, which would wrap a test's own failure in an ExceptionGroup.
            serving = asyncio.create_task(server.run())
            try:
                async with connect(url, timeout=None) as bus:
                    yield bus
            finally:
                serving.cancel()
                await asyncio.wait([serving])
                if not serving.cancelled():
                    serving.result()
