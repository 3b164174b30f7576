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

from ftbus.cli.text import inert


class _Formatter(logging.Formatter):
    converter = staticmethod(time.gmtime)

    def formatMessage(self, record: logging.LogRecord) -> str:
        return inert(super().formatMessage(record))


def run_daemon(main: Coroutine[Any, Any, None]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Formatter("%(asctime)s.%(msecs)03dZ %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S")
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("ftbus", "ftbus_agents"):
        logging.getLogger(package).setLevel(logging.INFO)
    run_until_signalled(main)


def run_until_signalled(main: Coroutine[Any, Any, None]) -> None:
    async def supervise() -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await main

    asyncio.run(supervise())


def default_data_folder(daemon: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "ftbus", daemon)
