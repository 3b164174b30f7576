"""Waiting for a condition. The limit is generous: it only bounds a failure."""

import asyncio
import inspect
import time

PATIENCE_S = 60


def _pauses(condition, timeout):
    """They grow with the wait, since a long one would otherwise spend a core on its polling."""
    began = time.monotonic()
    while True:
        waited_s = time.monotonic() - began
        assert waited_s < timeout, f"never became true: {inspect.getsource(condition)}"
        yield min(0.005 + waited_s / 20, 0.05)


async def until(condition, timeout=PATIENCE_S):
    """Poll `condition`, plain or async, and return its first true value."""
    pauses = _pauses(condition, timeout)
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        await asyncio.sleep(next(pauses))


def until_blocking(condition, timeout=PATIENCE_S):
    pauses = _pauses(condition, timeout)
    while not (value := condition()):
        time.sleep(next(pauses))
    return value


async def take(stream, count=1):
    """The next `count` items of a subscription or a watch."""
    async with asyncio.timeout(PATIENCE_S):
        return [await anext(stream) for _ in range(count)]
