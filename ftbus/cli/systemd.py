"""systemd's notify protocol, as in sd_notify(3). Outside systemd it does nothing."""

import asyncio
import functools
import logging
import os
import socket

log = logging.getLogger(__name__)

_PINGS_PER_WATCHDOG = 4


@functools.cache
def _pop_env(variable: str) -> str:
    """Read a variable and remove it, so that the ranks that an agent starts do not inherit it."""
    return os.environ.pop(variable, "")


def notify_started() -> None:
    """Tell systemd that the daemon has started, whether or not it has reached its servers yet."""
    _notify(b"READY=1")


async def feed_watchdog() -> None:
    """Ping systemd's watchdog from the event loop, so that systemd notices a stuck loop."""
    address, pid, limit_us = map(_pop_env, ("NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC"))
    if address and limit_us.isdecimal() and int(limit_us) and pid in ("", str(os.getpid())):
        while True:
            _notify(b"WATCHDOG=1")
            await asyncio.sleep(int(limit_us) / 1e6 / _PINGS_PER_WATCHDOG)


def _notify(state: bytes) -> None:
    if not (address := _pop_env("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            abstract = address.startswith("@")
            sender.sendto(state, socket.MSG_DONTWAIT, f"\0{address[1:]}" if abstract else address)
    except OSError as error:
        log.warning("cannot tell systemd %s: %s", state.decode(), error)
