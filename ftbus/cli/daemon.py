"""How every daemon runs: it logs to standard error, and stops cleanly on SIGTERM or Ctrl-C."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from ftbus.cli.text import escape_controls

_STOP_WITHIN_S = 15.0


class _LogFormatter(logging.Formatter):
    """Writes times in UTC, and escapes control characters so that no text can fake a log line."""

    converter = staticmethod(time.gmtime)

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_controls(super().formatMessage(record))


def run_daemon(main: Coroutine[Any, Any, None], stop_within_s: float = _STOP_WITHIN_S) -> None:
    """Send the log to standard error, and run `main` until it ends or a signal stops it."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        _LogFormatter("%(asctime)s.%(msecs)03dZ %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S")
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("ftbus", "ftbus_agents"):
        logging.getLogger(package).setLevel(logging.INFO)
    run_until_signalled(main, stop_within_s)


def run_until_signalled(
    main: Coroutine[Any, Any, None], stop_within_s: float = _STOP_WITHIN_S
) -> None:
    """Run `main`, and cancel it on SIGTERM or SIGINT.

    Its clean-up is cancelled in turn by a second signal, or after `stop_within_s` seconds.
    """

    async def supervise() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()

        def stop() -> None:
            assert task is not None
            task.cancel()
            # Before Python 3.13, a TaskGroup that fails just then swallows the cancellation.
            loop.call_later(stop_within_s, stop)

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await main

    asyncio.run(supervise())


def default_data_folder(daemon: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "ftbus", daemon)
