"""Reads from the launchers' own processes what they do not put into their ranks' variables."""

import contextlib
import math
import os
import socket
import time
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from ftbus.workload import processes
from ftbus.workload.identity import ProcessFacts

_RESTARTING = frozenset({
    "torchrun", "torch.distributed.run", "torch.distributed.launch", "ft_launcher", "accelerate",
})  # fmt: skip
# torchrun looks at its rendezvous this often. Newer ones look every 0.1 s, and older ones every 5.
_MONITOR_S = 5.0
_RENDEZVOUS_CACHE_S = 2.0  # what it sees there may be a second old, and it takes a moment to act


def facts_of_this_process() -> ProcessFacts:
    control_port, started = None, None
    if "MPI_LOCALRANKID" in os.environ:
        ports = (_option(_words(pid, "cmdline"), "control-port") for pid in _ancestors())
        control_port = next(filter(None, ports), None)
    if "TORCHELASTIC_RUN_ID" in os.environ and (worker := torchrun_worker()):
        started = round(time.time() - worker.age_s, 2)
    return ProcessFacts(socket.gethostname(), uuid.uuid4().hex[:12], control_port, started)


def torchrun_worker() -> processes.ProcessInfo | None:
    """Return the process that torchrun started for this rank: this one, or a script above it."""
    launcher = processes.setter_of("TORCHELASTIC_RUN_ID")
    lineage = processes.lineage(os.getpid()) if launcher else ()
    return next((each for each in lineage if launcher and each.parent == launcher.pid), None)


def peer_loss_delay_s(*, is_wrapper: bool) -> float:
    """Return how long to leave the loss of a peer to a launcher, which may carry on without it.

    A wrapper leaves it for good to such a launcher in its command. A rank below an elastic torchrun
    does end, or it would wait in its collective. But its exit spends a restart, while a node's
    coming spends none, so it first lets torchrun notice that. With no restart left, its exit would
    end the job.
    """
    for pid in (os.getpid(), *processes.descendants(os.getpid())) if is_wrapper else ():
        options = _launcher_options(pid)
        if _is_elastic(options) or (_option(options, "max-restarts") or "0") != "0":
            return math.inf
    above = _ancestors() if "TORCHELASTIC_RUN_ID" in os.environ else ()
    options = next(filter(None, map(_launcher_options, above)), [])
    if not _is_elastic(options):
        return 0.0
    if os.environ.get("TORCHELASTIC_RESTART_COUNT") == os.environ.get("TORCHELASTIC_MAX_RESTARTS"):
        return math.inf
    with contextlib.suppress(ValueError):
        return float(_option(options, "monitor-interval") or "") + _RENDEZVOUS_CACHE_S
    return _MONITOR_S + _RENDEZVOUS_CACHE_S


def _ancestors() -> Iterable[int]:
    return (each.pid for each in processes.lineage(os.getppid()))


def _words(pid: int, file: str) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/{file}").read_bytes()).split("\0")
    except OSError:
        return []


def _launcher_options(pid: int) -> list[str]:
    """Return the options of a process that runs such a launcher, and nothing for any other."""
    command = _words(pid, "cmdline")
    if _RESTARTING.isdisjoint(PurePath(word).name for word in command):
        return []
    # torchrun takes the default of --nnodes from PET_NNODES, and likewise for each option.
    defaults = (each for each in _words(pid, "environ") if each.startswith("PET_"))
    return [*command, *("--" + each.removeprefix("PET_").lower() for each in defaults)]


def _option(words: Sequence[str], name: str) -> str | None:
    """Return the first value of --NAME, which may be spelt with underscores."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag.replace("_", "-") == f"--{name}":
            return value if equals else following
    return None


def _is_elastic(options: Sequence[str]) -> bool:
    fewest, _, most = (_option(options, "nnodes") or "").partition(":")
    return most not in ("", fewest)
