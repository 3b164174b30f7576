"""Finds, among a command's processes, those that do its work.

Shells and launchers stand above the trainers, and data loaders and other helpers below them. The
wrapper must tell these apart twice: to send the checkpoint signal, and to know whether a command
that has exited has left its workers running. The evidence is what /proc shows of each process: its
command line, the variables that it was started with, and the signals that it handles.
"""

import contextlib
import itertools
import os
import re
import signal
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

from ftbus.launcher_names import is_launcher
from ftbus.workload import processes

# Set by the launchers that wait for their ranks.
_WAITED_FOR = ("TORCHELASTIC_RUN_ID", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
# Set by msrun, and by scripts that start ranks themselves.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "RANK_ID", "DEVICE_ID", "ASCEND_DEVICE_ID", "MS_ROLE")
_MPI_LAUNCHERS = re.compile(r"mpi(exec|run)(\.\w+)?|prterun|orterun")
_MPI_DAEMONS = frozenset({"hydra_pmi_proxy", "prted", "orted"})
# Programs that only start another. They may handle a signal just to pass it on, or to clean up.
_STARTERS = re.compile(r"(ba|da|a|k|z|t?c)?sh|timeout|sudo|su|uv|pixi|tini|dumb-init|starter")

RankVariables = tuple[str | None, ...]


class ProgramInfo(NamedTuple):
    """What a process runs, and with which environment it was started."""

    pid: int
    argv: list[str]  # empty once it has ended, and in the middle of an exec
    environment: Mapping[str, str]

    @property
    def name(self) -> str:
        return PurePath(self.argv[0]).name if self.argv else ""

    @property
    def rank(self) -> RankVariables:
        """The values in which one rank differs from the next, and which its helpers inherit."""
        return tuple(map(self.environment.get, (*_WAITED_FOR, *_RANK_VARIABLES)))

    @property
    def launches_ranks(self) -> bool:
        """Whether it is a launcher. One that is a Python script comes after its interpreter."""
        commands = [self.argv, self.argv[1:]] if self.name.startswith("python") else [self.argv]
        of_mpi = self.name in _MPI_DAEMONS or _MPI_LAUNCHERS.fullmatch(self.name)
        return bool(of_mpi or any(is_launcher(each) for each in commands if each))

    @property
    def is_starter(self) -> bool:
        return bool(_STARTERS.fullmatch(self.name))

    @property
    def is_wrapper(self) -> bool:
        return ("ftbus", "run") in itertools.pairwise(PurePath(each).name for each in self.argv)


def read_program(pid: int) -> ProgramInfo:
    def strings(name: str) -> list[str]:
        with contextlib.suppress(OSError):
            return [
                *filter(None, os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes()).split("\0"))
            ]
        return []

    variables = dict(each.partition("=")[::2] for each in strings("environ"))
    return ProgramInfo(pid, strings("cmdline"), variables)


def find_trainers(parent: int, number: int) -> list[ProgramInfo]:
    """Return the processes below `parent` that should get a checkpoint signal.

    In each rank it is the topmost process that handles the signal. So nothing dies of it, and a
    data loader, which inherits the trainer's handler, is spared. Launchers are passed over, and so
    is a shell that has such a process below it.
    """
    found: list[ProgramInfo] = []
    for program in map(read_program, processes.children(parent)):
        below = find_trainers(program.pid, number)
        if _has_remote_ranks(program):
            found.append(program)  # only the launcher can reach them, and it passes signals on
        elif program.environment.get("MS_ROLE") == "MS_SCHED":
            continue  # msrun's scheduler runs the trainers' script, but is no rank
        elif program.launches_ranks or program.is_wrapper or not _handles(program, number):
            found += below
        elif program.is_starter:
            # A child with the same command line is a subshell, or is about to exec.
            found += [each for each in below if each.argv != program.argv] or [program]
        else:
            # A trainer may have started the other ranks itself, as Lightning's rank 0 does.
            found += [program, *(each for each in below if each.rank != program.rank)]
    return found


def _has_remote_ranks(program: ProgramInfo) -> bool:
    if _MPI_LAUNCHERS.fullmatch(program.name):
        for each in map(read_program, processes.descendants(program.pid)):
            value = each.environment.get
            mpich = value("PMI_SIZE"), value("MPI_LOCALNRANKS")
            open_mpi = value("OMPI_COMM_WORLD_SIZE"), value("OMPI_COMM_WORLD_LOCAL_SIZE")
            if each.name in ("ssh", "srun") and each.rank == program.rank:
                return True
            if any(local and local != size for size, local in (mpich, open_mpi)):
                return True
    return program.name == "srun"


def _handles(program: ProgramInfo, number: int) -> bool:
    """Whether a process catches a signal, or has blocked it in order to wait for it."""
    try:
        status = Path(f"/proc/{program.pid}/status").read_bytes()
    except OSError:
        return False
    masks = {name: int(mask, 16) for name, mask in re.findall(rb"\nSig(Blk|Cgt):\s*(\w+)", status)}
    caught, blocked = masks.get(b"Cgt", 0), masks.get(b"Blk", 0)
    if blocked >> (signal.SIGSEGV - 1) & 1:  # it blocks all, as the C library does around a fork
        blocked = 0
    return bool(program.argv and (caught | blocked) >> (number - 1) & 1)


class WorkerFinder:
    """Picks the workers from what a command has left running, as msrun leaves its ranks.

    It remembers the ranks that it has seen, since a rank's helpers have the same variables and may
    outlive it. A helper may never end, so to wait for one would hang a job that has finished.
    """

    def __init__(self, environment: Mapping[str, str], session: int) -> None:
        self._command = ProgramInfo(0, [], environment)
        self._session = session
        self._workers: dict[int, RankVariables] = {}

    def find(self, orphans: set[int]) -> set[int]:
        """Return those of the orphans that are workers, or have a worker below them."""
        seen = {self._command.rank, *self._workers.values()}
        for orphan in orphans - self._workers.keys():
            for program in map(read_program, [orphan, *processes.descendants(orphan)]):
                # These outlast their launcher by a moment, even when all ranks have ended.
                lingers = program.name in (*_MPI_DAEMONS, "srun")
                new_rank = program.rank not in seen and self._is_rank(program)
                if new_rank or (program.launches_ranks and not lingers):
                    self._workers[orphan] = program.rank
                    break
        return orphans & self._workers.keys()

    def _is_rank(self, program: ProgramInfo) -> bool:
        ours, theirs = self._command.environment, program.environment
        if not theirs or any(ours.get(name) != theirs.get(name) for name in _WAITED_FOR):
            return False  # its rank has ended, or that launcher would still be here
        has_number = any(theirs.get(name) not in (None, ours.get(name)) for name in _RANK_VARIABLES)
        with contextlib.suppress(OSError):
            # In any other session, it is a helper of the rank that led that session.
            return has_number and os.getsid(program.pid) in (program.pid, self._session)
        return False
