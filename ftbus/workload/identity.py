"""Works out a process's job, attempt, rank and chips from its launchers' variables."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

import msgspec

from ftbus.errors import InvalidInput
from ftbus.wire.frames import checked_name
from ftbus.workload import chips

Environment = Mapping[str, str]

WRAPPED = "FTBUS_WRAPPED"  # the Identity that `ftbus run` hands down
_RANK_VARIABLES = ("FTBUS_RANK", "FTBUS_WORLD_SIZE", "FTBUS_LOCAL_RANK", "FTBUS_DEVICES")
_LAUNCHER_PROGRAMS = re.compile(
    r"torchrun|ft_launcher|msrun|deepspeed|accelerate|srun|mpi(exec|run)(\.\w+)?"
)
_LAUNCHER_MODULES = frozenset({"torch.distributed.run", "torch.distributed.launch"})


class _LauncherEnv(NamedTuple):
    """The names of the environment variables that one kind of launcher sets for its ranks."""

    sign: str = ""  # the variable whose presence shows this launcher
    rank: str = ""
    size: str = ""
    local_rank: str = ""
    local_size: str = ""
    stays: bool = False  # it is the rank's ancestor for as long as the job runs


# Innermost first: each may have been started by those below it.
_LAUNCHERS = [_LauncherEnv(*row) for row in (
    ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", True),
    ("RANK_ID", "RANK_ID", "RANK_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", True),
    ("MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", True),
    ("SLURM_STEP_ID", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "", True),
    ("PMI_RANK", "PMI_RANK", "PMI_SIZE"),
    ("RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)]  # fmt: skip
_NO_LAUNCHER = _LauncherEnv()


class Overrides(NamedTuple):
    """What the user gave as flags, or as the guard's arguments. It outranks every variable."""

    job: str | None = None
    attempt: str | None = None
    rank: int | None = None
    devices: Sequence[int] = ()
    launcher: bool = False  # the command starts ranks, and is not one


class Identity(msgspec.Struct, frozen=True):
    """Who a process is within its job, and how sure that is. None means that nothing tells."""

    job: str
    attempt: str | None = None
    rank: int | None = None
    size: int | None = None
    devices: tuple[int, ...] = ()  # physical ids
    logic_ids: tuple[int, ...] = ()  # in their place, for the agent to translate
    chip_sources: tuple[str, ...] = ()  # the flag or the variables that name these chips
    # A launcher's counter starts afresh with each launch. A name that was given is never reused.
    attempt_is_unique: bool = False
    scheduled: bool = False  # the attempt is, or begins with, a scheduler's name for it
    launcher_sign: str = ""  # the variable set by a launcher above, whose end is the job's
    origin: str | None = None  # its launcher's sign and rank; None if it is a launcher itself
    inherited: bool = False  # the `ftbus run` above is this same rank, and holds the binding
    doubts: tuple[str, ...] = ()  # warnings for the user

    def as_json(self) -> str:
        # The standard library escapes what is not ASCII, so any locale can pass it on.
        return json.dumps(msgspec.to_builtins(self))


def is_launcher(command: Sequence[str]) -> bool:
    program = PurePath(command[0]).name
    return bool(_LAUNCHER_PROGRAMS.fullmatch(program) or _LAUNCHER_MODULES & set(command[1:4]))


def identify(environment: Environment, given: Overrides, fallback_job: str) -> Identity:
    """Work out an identity from the user's overrides, the wrapper above, and the launchers.

    A bad override or FTBUS_ variable raises InvalidInput. Any other bad variable becomes a doubt,
    since the program may run well without us.
    """
    variables = {name: value.strip() for name, value in environment.items() if value.strip()}
    launcher = _innermost_launcher(variables)
    origin = None if given.launcher else f"{launcher.sign}={variables.get(launcher.rank, '')}"
    above = _handed_down(variables)
    if above and origin and above.origin == origin and _agrees(given, above):
        return msgspec.structs.replace(above, inherited=True, launcher_sign="", doubts=())
    if above:
        # What named the launcher above, as one rank, says nothing of the ranks that it starts.
        variables = {name: variables[name] for name in variables.keys() - _RANK_VARIABLES}
        variables |= {"FTBUS_JOB": above.job, "FTBUS_ATTEMPT": above.attempt or ""}
    doubts: list[str] = []
    job = given.job if given.job is not None else _job(variables)
    rank, size = _rank_and_size(variables, given, launcher)
    if job is None and rank is not None and size != 1:
        doubts.append("cannot tell the job, so ranks will not hear of each other (set FTBUS_JOB)")
        size = None
    outer, inner = (given.attempt, None) if given.attempt is not None else _attempts(variables)
    attempt = outer if inner is None else inner if outer is None else f"{outer}.{inner}"
    named = given.attempt is not None or bool(variables.get("FTBUS_ATTEMPT"))
    hint = chips.read_hint(
        variables,
        given.devices,
        above.devices if above else (),
        launcher=given.launcher,
        alone=launcher is _NO_LAUNCHER or _alone_on_node(variables, launcher),
        local_rank=launcher.local_rank,
    )
    doubts += [hint.doubt] if hint.doubt else []
    return Identity(
        checked_name(fallback_job if job is None else job, "a job's name"),
        None if attempt is None else checked_name(attempt, "an attempt"),
        rank,
        size,
        devices=hint.devices,
        logic_ids=hint.logic_ids,
        chip_sources=hint.sources,
        attempt_is_unique=named and not inner and (above is None or above.attempt_is_unique),
        scheduled=outer is not None,
        launcher_sign=launcher.sign if launcher.stays and "FTBUS_RANK" not in variables else "",
        origin=origin,
        doubts=tuple(doubts),
    )


def _handed_down(variables: Environment) -> Identity | None:
    """Return the identity of the `ftbus run` above this process, if there is one."""
    try:
        return msgspec.convert(json.loads(variables[WRAPPED]), Identity)
    except (KeyError, ValueError):
        return None


def _agrees(given: Overrides, above: Identity) -> bool:
    """Whether the overrides leave this process the same rank as the wrapper above it."""
    pairs = (given.job, above.job), (given.attempt, above.attempt), (given.rank, above.rank)
    same = all(ours in (None, theirs) for ours, theirs in pairs)
    return same and set(given.devices) <= set(above.devices)


def _innermost_launcher(variables: Environment) -> _LauncherEnv:
    launcher = next((each for each in _LAUNCHERS if each.sign in variables), _NO_LAUNCHER)
    # MindCluster's operator sets RANK to the node's rank, and LOCAL_RANK to a list.
    from_operator = "MINDX_TASK_ID" in variables or "," in variables.get("LOCAL_RANK", "")
    return _NO_LAUNCHER if launcher.sign == "RANK" and from_operator else launcher


def _job(variables: Environment) -> str | None:
    for name in ("FTBUS_JOB", "SLURM_JOB_ID", "MINDX_TASK_ID"):
        if name in variables:
            return variables[name]
    run_id = variables.get("TORCHELASTIC_RUN_ID", "none")  # what all unnamed runs are called
    return run_id if run_id != "none" else variables.get("PMIX_NAMESPACE")


def _attempts(variables: Environment) -> tuple[str | None, str | None]:
    """Return the scheduler's attempt, and that of a launcher inside it."""
    outer = variables.get("FTBUS_ATTEMPT") or None
    if outer is None and "SLURM_JOB_ID" in variables:
        outer = variables.get("SLURM_RESTART_COUNT", "0")
    inner = None if "FTBUS_RANK" in variables else variables.get("TORCHELASTIC_RESTART_COUNT")
    return outer, inner


def _rank_and_size(
    variables: Environment, given: Overrides, launcher: _LauncherEnv
) -> tuple[int | None, int | None]:
    found = _NO_LAUNCHER if given.launcher else launcher
    ranks = (given.rank, _strict_number(variables, "FTBUS_RANK"), _number(variables, found.rank))
    rank = next((each for each in ranks if each is not None), None)
    if rank is not None and not (type(rank) is int and 0 <= rank < 2**31):
        raise InvalidInput(f"a rank is a whole number from 0, not {rank!r}")
    size = _strict_number(variables, "FTBUS_WORLD_SIZE") or _number(variables, found.size)
    return rank, size if rank is not None and size and rank < size else None


def _number(variables: Environment, name: str) -> int | None:
    text = variables.get(name, "")
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None


def _strict_number(variables: Environment, name: str) -> int | None:
    if name in variables and _number(variables, name) is None:
        raise InvalidInput(f"{name} must be a whole number from 0, not {variables[name]!r}")
    return _number(variables, name)


def _alone_on_node(variables: Environment, launcher: _LauncherEnv) -> bool:
    if launcher.rank == "SLURM_PROCID":
        return variables.get("SLURM_NTASKS", "1") == variables.get("SLURM_NNODES")
    return _number(variables, launcher.local_size) == 1
