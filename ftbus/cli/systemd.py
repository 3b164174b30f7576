"""systemd's notify protocol, as in sd_notify(3). Outside systemd it does nothing."""

import asyncio
import functools
import logging
import os
import socket

log = logging.getLogger(__name__)

_PINGS_PER_WATCHDOG = 4


@functools.cache
def _take(variable: str) -> str:
    """Removed from the environment, or an agent's ranks would take it to be meant for them."""
    return os.environ.pop(variable, "")


def notify_started() -> None:
    """The daemon's own set-up has worked. It says nothing of the servers that it talks to."""
    _notify(b"READY=1")


async def feed_watchdog() -> None:
    """Runs in the event loop, so that a loop that is stuck starves the watchdog."""
    address, pid, limit_us = map(_take, ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC"))
    if address and limit_us.isdecimal() and int(limit_us) and pid in ("", str(os.getpid())):
        while True:
            _notify(b"WATCHDOG=1")
            await asyncio.sleep(int(limit_us) / 1e6 / _PINGS_PER_WATCHDOG)


def _notify(state: bytes) -> None:
    if not (address := _take("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            abstract = address.startswith("@")
            sender.sendto(state, socket.MSG_DONTWAIT, f"\0{address[1:]}" if abstract else address)
    except OSError as error:
        log.warning("cannot tell systemd %s: %s", state.decode(), error)
