"""Waiting for a condition. The limit is generous: it only bounds a failure."""

import asyncio
import inspect
import time

PATIENCE_S = 60


async def until(condition, timeout=PATIENCE_S):
    """Poll `condition`, plain or async, and return its first true value."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"never became true: {inspect.getsource(condition)}"
        await asyncio.sleep(0.01)


def until_blocking(condition, timeout=PATIENCE_S):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"never became true: {inspect.getsource(condition)}"
        time.sleep(0.01)
    return value


async def take(stream, count=1):
    """The next `count` items of a subscription or a watch."""
    async with asyncio.timeout(PATIENCE_S):
        return [await anext(stream) for _ in range(count)]
