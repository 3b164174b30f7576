"""Reads from the launchers' own processes what they do not put into their ranks' variables."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath

from ftbus.workload import processes
from ftbus.workload.identity import Identity, Overrides, ProcessFacts, identify
from ftbus.workload.trainers import read_program

_RESTARTING = frozenset({
    "torchrun", "torch.distributed.run", "torch.distributed.launch", "ft_launcher", "accelerate",
})  # fmt: skip
# torchrun looks at its rendezvous this often. Newer ones look every 0.1 s, and older ones every 5.
_MONITOR_S = 5.0
_RENDEZVOUS_CACHE_S = 2.0  # what it sees there may be a second old, and it takes a moment to act
_SEARCH_S = 5.0  # reading a process that is stuck in the driver can block for ever


def identify_this_process(given: Overrides) -> Identity:
    process = facts_of_this_process()
    return identify(os.environ, given, f"{process.host}-{os.getpid()}", process)


def facts_of_this_process() -> ProcessFacts:
    control_port, started = None, None
    if "MPI_LOCALRANKID" in os.environ:
        ports = (_option(read_program(pid).argv, "control-port") for pid in _ancestors())
        control_port = next(filter(None, ports), None)
    if "TORCHELASTIC_RUN_ID" in os.environ and (worker := torchrun_worker()):
        started = round(time.time() - worker.age_s, 2)
    return ProcessFacts(socket.gethostname(), os.urandom(6).hex(), control_port, started)


def torchrun_worker() -> processes.ProcessInfo | None:
    """Return the process that torchrun started for this rank: this one, or a script above it."""
    launcher = processes.setter_of("TORCHELASTIC_RUN_ID")
    lineage = processes.lineage(os.getpid()) if launcher else ()
    return next((each for each in lineage if launcher and each.parent == launcher.pid), None)


def peer_loss_delay_s(*, is_wrapper: bool) -> float:
    """Return how long to leave the loss of a peer to a launcher, which may carry on without it.

    A wrapper whose command has such a launcher never ends for a lost peer. A rank below an elastic
    torchrun must end, or it would wait in its collective. But its exit spends a restart, whereas
    torchrun restarts it for free when a node joins, so it first gives torchrun time to notice one.
    With no restart left it never ends, since its exit would end the job.
    """
    if is_wrapper:
        with contextlib.suppress(TimeoutError):
            if ThreadPoolExecutor(1).submit(_command_can_outlive_peers).result(_SEARCH_S):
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


def _command_can_outlive_peers() -> bool:
    """Search from the top down, so that a launcher is found before any stuck rank is read."""
    for pid in (os.getpid(), *processes.descendants(os.getpid())):
        options = _launcher_options(pid)
        if _is_elastic(options) or (_option(options, "max-restarts") or "0") != "0":
            return True
    return False


def _ancestors() -> Iterable[int]:
    return (each.pid for each in processes.lineage(os.getppid()))


def _launcher_options(pid: int) -> list[str]:
    """Return the options of a launcher that can restart its ranks, and none for other programs."""
    _, command, variables = read_program(pid)
    if _RESTARTING.isdisjoint(PurePath(word).name for word in command):
        return []
    # torchrun takes the default of --nnodes from PET_NNODES, and likewise for each option.
    defaults = (f"{name}={value}" for name, value in variables.items() if name.startswith("PET_"))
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
