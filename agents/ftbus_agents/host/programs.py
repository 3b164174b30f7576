"""Runs an outside program, such as a check script, that may hang or never stop writing."""

import contextlib
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ftbus.linux import adopt_orphans, die_with_parent
from ftbus.workload import processes
from ftbus_agents.host.source import CannotRead

_EXIT_POLL_S = 0.1
_KILL_S = 1.0

# By the thread that waits for it, so that a source which is stopped can have its program ended.
_running: dict[threading.Thread, subprocess.Popen[bytes]] = {}
# By command: what SIGKILL has not ended, as on a dead mount. Each new copy would be stuck too.
_stuck: dict[tuple[str, ...], list[processes.ProcessInfo]] = {}


class ProgramStuck(CannotRead):
    """A program is not run, because its last run timed out and has survived SIGKILL."""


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
    may_fork: bool = False,
) -> ProgramResult:
    """Run a program and block until it ends. Raise CannotRead if it cannot be started.

    `environment` is added to the agent's. Output past `max_bytes` of each stream is dropped. At the
    time-out the program is killed with all that it has started. With `may_fork` that includes
    orphans which have left its process group, at the price of a slower start.
    """
    if stuck := _still_alive(_stuck.pop(tuple(command), [])):
        _stuck[tuple(command)] = stuck
        raise ProgramStuck(f"the last run of {command[0]} cannot be killed: process {stuck[0].pid}")
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
            preexec_fn=_keep_family_together if may_fork else None,
        )
    except OSError as error:
        raise CannotRead(f"cannot run {command[0]}: {error.strerror}") from None
    assert process.stdout and process.stderr
    _running[threading.current_thread()] = process
    try:
        with process.stdout, process.stderr:
            pipes = process.stdout.fileno(), process.stderr.fileno()
            stdout, stderr = _read_until_exit(process, pipes, timeout_s, max_bytes)
            if (status := process.poll()) is None and (stuck := _end_family(process)):
                _stuck[tuple(command)] = stuck
    finally:
        del _running[threading.current_thread()]
    return ProgramResult(status, stdout.decode(errors="replace"), stderr.decode(errors="replace"))


def end_program_of(thread: threading.Thread) -> None:
    """Kill the program that another thread is waiting for, if any. This does not block."""
    if (process := _running.get(thread)) and process.returncode is None:
        _kill_family(process.pid)


def _keep_family_together() -> None:
    """Run in the child before its program. Both settings outlast the exec."""
    adopt_orphans()
    die_with_parent()


def _read_until_exit(
    process: subprocess.Popen[bytes], pipes: Sequence[int], timeout_s: float, max_bytes: int
) -> list[bytearray]:
    """The pipes' ends prove nothing: a script may leave a daemon behind that holds them."""
    deadline = time.monotonic() + timeout_s
    kept = {pipe: bytearray() for pipe in pipes}
    unread, waiting = set(pipes), select.poll()
    for pipe in pipes:
        waiting.register(pipe, select.POLLIN)
    while unread and (left_s := deadline - time.monotonic()) > 0:
        has_ended = process.poll() is not None
        for pipe, _ in waiting.poll(0 if has_ended else 1000 * min(left_s, _EXIT_POLL_S)):
            if not (data := os.read(pipe, 2**20)):
                waiting.unregister(pipe)
                unread.remove(pipe)
            elif len(kept[pipe]) >= max_bytes:
                time.sleep(0.001)  # an endless writer must not cost the agent a core
            kept[pipe] += data[: max_bytes - len(kept[pipe])]
        if has_ended:
            break
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(0, deadline - time.monotonic()))
    return list(kept.values())


def _kill_family(leader: int) -> list[processes.ProcessInfo]:
    """Kill a program and its descendants, and return them. All are stopped first, so none forks."""
    family: list[int] = []
    for _ in range(100):
        new = [pid for pid in (leader, *processes.descendants(leader)) if pid not in family]
        for pid in new:
            processes.send(pid, signal.SIGSTOP)
        family += new
        if not new:
            break
    found = list(filter(None, map(processes.look_up, family)))
    for pid in (*reversed(family), -leader):
        processes.send(pid, signal.SIGKILL)
    return found


def _end_family(process: subprocess.Popen[bytes]) -> list[processes.ProcessInfo]:
    """Kill a program and its descendants, and return those that are still there a second later."""
    family, deadline = _kill_family(process.pid), time.monotonic() + _KILL_S
    while (family := _still_alive(family)) and time.monotonic() < deadline:
        time.sleep(0.01)
    process.poll()
    return family


def _still_alive(family: list[processes.ProcessInfo]) -> list[processes.ProcessInfo]:
    return [each for each in family if processes.look_up(each.pid, each.started)]
