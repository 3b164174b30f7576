"""Runs an outside program, such as a check script, that may hang or never stop writing."""

import contextlib
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ftbus_agents.host.source import CannotRead


@dataclass(frozen=True, slots=True)
class ProgramResult:
    """How a program ended, and the start of what it wrote."""

    status: int | None  # negative: the signal that ended it. None: it ran out of time.
    stdout: str
    stderr: str


def run_program(
    command: Sequence[str],
    timeout_s: float,
    *,
    environment: Mapping[str, str] | None = None,
    max_bytes: int = 2**20,
) -> ProgramResult:
    """Run a program and block until it ends. Raise CannotRead if it cannot be started.

    `environment` is added to the agent's. Output past `max_bytes` of each stream is dropped. At the
    time-out the program is killed with all that it has started, and is not waited for.
    """
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
    except OSError as error:
        raise CannotRead(f"cannot run {command[0]}: {error.strerror}") from None
    assert process.stdout and process.stderr
    deadline = time.monotonic() + timeout_s
    with process.stdout, process.stderr:
        kept = {process.stdout.fileno(): bytearray(), process.stderr.fileno(): bytearray()}
        unread = list(kept)
        while unread and (left_s := deadline - time.monotonic()) > 0:
            for pipe in select.select(unread, [], [], left_s)[0]:
                if not (data := os.read(pipe, 2**16)):
                    unread.remove(pipe)
                kept[pipe] += data[: max_bytes - len(kept[pipe])]
    status = None
    with contextlib.suppress(subprocess.TimeoutExpired):
        status = process.wait(max(0, deadline - time.monotonic()))
    if status is None:
        os.killpg(process.pid, signal.SIGKILL)
    stdout, stderr = (data.decode(errors="replace") for data in kept.values())
    return ProgramResult(status, stdout, stderr)
