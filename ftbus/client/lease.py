"""A lease: the right to act, for one holder at a time, with a number that the broker checks."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ftbus import limits
from ftbus.arguments import bad_argument, checked_seconds
from ftbus.client.connection import Connection
from ftbus.errors import BusError, LeaseLost, OutcomeUnknown, StoreFull
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import LeaseReply, LeaseRequest, ReleaseRequest

_RENEWALS_PER_TTL = 3
_POLL_S = 0.5
_RELEASE_S = 2.0


@dataclass(frozen=True, slots=True)
class Lease:
    """A lease that you hold. An event published with it is stored only while it lasts."""

    name: str
    fence: int  # greater for each new holder


@contextlib.asynccontextmanager
async def hold(connection: Connection, name: str, ttl: float) -> AsyncIterator[Lease]:
    """Wait for the lease, renew it during the block, and cancel the block if it runs out."""
    checked_name(name, "a lease's name")
    if not 0 < (seconds := checked_seconds(ttl, "ttl")) <= limits.LEASE_SECONDS:
        raise bad_argument("ttl", f"more than 0 and at most {limits.LEASE_SECONDS} seconds", ttl)
    holder = f"{connection.name[:64]}@{socket.gethostname()}/{os.urandom(4).hex()}"
    request = LeaseRequest(name, holder, seconds)
    fence, expires = await _acquire(connection, request)
    try:
        async with asyncio.timeout_at(expires) as deadline:
            request.fence = fence
            renewing = asyncio.create_task(_renew(connection, request, deadline))
            try:
                yield Lease(name, fence)
            finally:
                renewing.cancel()
    except TimeoutError:
        if deadline.expired():
            raise LeaseLost(f"the lease {name!r} could not be renewed") from None
        raise
    finally:
        if connection.up:
            with contextlib.suppress(BusError):  # it runs out by itself
                await connection.request(ReleaseRequest(name, fence), _RELEASE_S)


async def _acquire(connection: Connection, request: LeaseRequest) -> tuple[int, float]:
    """Poll until the lease is granted, and return its fencing number and when it expires.

    The time counts from before the request, so the lease ends here before it does on the broker.
    """
    loop = asyncio.get_running_loop()
    while True:
        await connection.wait_up(None)
        asked = loop.time()
        with contextlib.suppress(OutcomeUnknown, StoreFull):
            fence = (await connection.request(request)).read(LeaseReply).fence
            if fence is not None and loop.time() - asked < request.ttl / 2:
                return fence, asked + request.ttl
        await asyncio.sleep(min(_POLL_S, request.ttl / _RENEWALS_PER_TTL))


async def _renew(connection: Connection, request: LeaseRequest, deadline: asyncio.Timeout) -> None:
    """Move the deadline on with each renewal, and to now if the broker refuses one."""
    loop = asyncio.get_running_loop()
    pause = period = request.ttl / _RENEWALS_PER_TTL
    while True:
        await asyncio.sleep(pause)
        try:
            await connection.wait_up(None)
            asked = loop.time()
            await connection.request(request)
            expires, pause = asked + request.ttl, period
        except (OutcomeUnknown, StoreFull):
            pause = min(_POLL_S, period)
            continue
        except BusError:
            expires = loop.time()
        if deadline.expired():
            return
        deadline.reschedule(expires)
