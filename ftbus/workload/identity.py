"""Works out a process's job, attempt, launch, rank and chips from its launchers' variables."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from ftbus import limits
from ftbus.errors import InvalidInput
from ftbus.launches import LaunchId
from ftbus.wire.frames import checked_name
from ftbus.workload import chips

Environment = Mapping[str, str]

WRAPPED = "FTBUS_WRAPPED"  # the Identity that `ftbus run` hands down
# An older guard takes no FTBUS_WRAPPED with a field that it does not know. Later ones go here.
_WRAPPED_IN_FULL = "FTBUS_WRAPPED_IN_FULL"
_FIRST_FIELDS = (
    "job", "attempt", "rank", "size", "devices", "logic_ids", "attempt_is_unique", "scheduled",
    "launcher_sign", "origin", "inherited", "doubts",
)  # fmt: skip
_JOB_VARIABLES = (
    "FTBUS_JOB", "SLURM_JOB_ID", "MINDX_TASK_ID", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE",
)  # fmt: skip
_GIVEN = ("--job", "FTBUS_JOB")  # the sources of a name that someone has chosen
_SALLOC_STEP = str(2**32 - 6)  # the SLURM_STEP_ID of salloc's interactive shell
_OWN_HOST = re.compile(r"localhost.*|127\..*|0\.0\.0\.0|::1?")
_ASCEND_JOB_POD = re.compile(r"(.+)-(?:master|worker|scheduler|chief)-[0-9]+")
_RANK_VARIABLES = ("FTBUS_RANK", "FTBUS_WORLD_SIZE", "FTBUS_LOCAL_RANK", "FTBUS_DEVICES")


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
    spares: int | None = None  # set with --recover: how many of the launcher's ranks stand by


class ProcessFacts(NamedTuple):
    """What a process can find out about its launch, besides its variables."""

    host: str
    key: str  # no other process has it, unlike a pid, which repeats from container to container
    control_port: str | None = None  # where the MPICH mpiexec above listens
    started: float | None = None  # when the torchrun above started this rank


class Identity(msgspec.Struct, frozen=True):
    """Who a process is within its job, and how sure that is. None means that nothing tells."""

    job: str
    attempt: str | None = None
    rank: int | None = None
    size: int | None = None
    devices: tuple[int, ...] = ()  # physical ids
    logic_ids: tuple[int, ...] = ()  # in their place, for the agent to translate
    # A launcher's counter starts afresh with each launch. A name that was given is never reused.
    attempt_is_unique: bool = False
    scheduled: bool = False  # the attempt is, or begins with, a scheduler's name for it
    launcher_sign: str = ""  # the variable set by a launcher above, whose end is the job's
    origin: str | None = None  # its launcher's sign and rank; None if it is a launcher itself
    inherited: bool = False  # the `ftbus run` above is this same rank, and holds the binding
    doubts: tuple[str, ...] = ()  # warnings for the user
    chip_sources: tuple[str, ...] = ()  # the flag or the variables that name the chips
    job_source: str | None = None  # the flag or the variable that names the job
    slurm_job: str | None = None  # the one that it runs in, whatever its own job is called
    launch: LaunchId | None = None

    @property
    def is_standby(self) -> bool:
        return self.rank is not None and self.size is not None and self.rank >= self.size

    def as_json(self) -> str:
        # The standard library escapes what is not ASCII, so any locale can pass it on.
        return json.dumps({name: getattr(self, name) for name in _FIRST_FIELDS})

    def as_variables(self) -> dict[str, str]:
        """Return the variables through which a wrapper hands this down to its command."""
        return {WRAPPED: self.as_json(), _WRAPPED_IN_FULL: json.dumps(msgspec.to_builtins(self))}


def identify(
    environment: Environment,
    given: Overrides,
    fallback_job: str,
    process: ProcessFacts | None = None,
) -> Identity:
    """Work out an identity from the user's overrides, the wrapper above, and the launchers.

    A bad override or FTBUS_ variable raises InvalidInput. Any other bad variable becomes a doubt,
    since the program may run well without us. Without `process`, the launch is left unknown.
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
    job, source = (given.job, "--job") if given.job is not None else _job(variables)
    namer = above if above and job == above.job else None
    source = namer.job_source if namer else source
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
    identity = Identity(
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
        job_source=source,
        slurm_job=variables.get("SLURM_JOB_ID"),
    )
    if process is None or (namer and namer.launch is None):
        return identity
    own = None if "FTBUS_RANK" in variables else _launchers_name(variables, launcher, process)
    scope = (
        namer.launch.scope if namer and namer.launch else _scope(source, own, variables, process)
    )
    if source is None and not namer:
        own = None  # each rank is a job of its own
    elif own is None and (job == identity.slurm_job or source not in _GIVEN):
        numbered = given.rank is not None or "FTBUS_RANK" in variables
        own = _slurm_launch(variables, launcher, numbered, process)
    # A launch ends with its scheduler's attempt, though the next attempt may repeat its name.
    name = "/".join(filter(None, (outer, own or scope))) if own or scope else ""
    started = process.started if inner and _number(variables, "GROUP_WORLD_SIZE") != 1 else None
    launch = LaunchId(_as_name(name), scope and _as_name(scope), started)
    return msgspec.structs.replace(identity, launch=launch)


def _as_name(text: str) -> str:
    """Return the text, or its digest if it is unfit for an event, as any variable may be."""
    fits = len(text) <= limits.NAME_CHARS and text.isascii() and text.isprintable()
    if fits:
        return text
    import hashlib  # only now, since it loads OpenSSL

    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _handed_down(variables: Environment) -> Identity | None:
    """Return the identity of the `ftbus run` above this process, if there is one."""
    above, in_full = (_read_identity(variables, name) for name in (WRAPPED, _WRAPPED_IN_FULL))
    # An older wrapper replaces only the first, and the second is then of one further up.
    if not (above and in_full and above.as_json() == in_full.as_json()):
        return above
    # sbatch passes all its caller's variables on, but what it submits is a job of its own.
    submitted = variables.get("ENVIRONMENT") == "BATCH" or in_full.slurm_job is not None
    elsewhere = variables.get("SLURM_JOB_ID") not in (None, in_full.slurm_job)
    return None if submitted and elsewhere and in_full.job_source not in _GIVEN else in_full


def _read_identity(variables: Environment, name: str) -> Identity | None:
    try:
        return msgspec.convert(json.loads(variables[name]), Identity)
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


def _job(variables: Environment) -> tuple[str, str] | tuple[None, None]:
    """Return the job's name, and the variable that it is from."""
    named = ((variables[name], name) for name in _JOB_VARIABLES if name in variables)
    unnamed = "none", "TORCHELASTIC_RUN_ID"  # what torchrun calls every run with no --rdzv-id
    return next((each for each in named if each != unnamed), (None, None))


def _scope(
    source: str | None, launch: str | None, variables: Environment, process: ProcessFacts
) -> str | None:
    """Return what sets the job apart from others of its name, if that name may not be its own."""
    if source == "MINDX_TASK_ID" and "APP_TYPE" in variables:
        # It names a whole MindIE service. Only the pod's name shows which instance this is.
        pod = _ASCEND_JOB_POD.fullmatch(process.host)
        return f"mindie/{pod[1] if pod else process.key}"
    if source in ("TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE"):
        return launch or f"process/{process.key}"  # scripts are copied, with their --rdzv-id
    return f"process/{process.key}" if source is None else None


def _launchers_name(
    variables: Environment, launcher: _LauncherEnv, process: ProcessFacts
) -> str | None:
    """Return a name that the ranks of one torchrun, mpiexec or msrun share, and no others do."""
    match launcher.sign:
        case "TORCHELASTIC_RUN_ID":
            # A round has one size. The nodes of a round may differ in their restart counts.
            run = (variables.get(name) for name in (launcher.sign, "WORLD_SIZE", "MASTER_PORT"))
            name, master = "/".join(["torchrun", *filter(None, run)]), variables.get("MASTER_ADDR")
            if _number(variables, "GROUP_WORLD_SIZE") == 1:
                return f"{name}/{process.host}"
            # The first node of a static launch may call itself localhost, unlike the others.
            return f"{name}/{master}" if master and not _OWN_HOST.fullmatch(master) else name
        case "OMPI_COMM_WORLD_RANK" if namespace := variables.get("PMIX_NAMESPACE"):
            # Up to Open MPI 4 it holds only 16 bits of a hash, but mpiexec's address is known.
            return f"mpiexec/{variables.get('OMPI_MCA_orte_hnp_uri', namespace)}"
        case "MPI_LOCALRANKID" if process.control_port:
            return f"mpiexec/{process.control_port}"
        case "RANK_ID" if "MS_SCHED_PORT" in variables:
            return f"msrun/{_endpoint(variables, 'MS_SCHED_HOST', 'MS_SCHED_PORT', process)}"
    return None


def _slurm_launch(
    variables: Environment, launcher: _LauncherEnv, numbered: bool, process: ProcessFacts
) -> str | None:
    """Return the name of a launch inside a Slurm job. `numbered` says that the rank was given."""
    if (job := variables.get("SLURM_JOB_ID")) is None:
        return None
    step = variables.get("SLURM_STEP_ID", "batch")
    # The components of a heterogeneous step have the leader's job id, and one step id.
    name = f"slurm/{variables.get('SLURM_CLUSTER_NAME', '')}/{job}/{step}"
    in_script = step == "batch" and variables.get("ENVIRONMENT") == "BATCH"
    tasks = _number(variables, "SLURM_STEP_NUM_TASKS") or _number(variables, "SLURM_NTASKS")
    if "SLURM_PROCID" in variables and tasks != 1 and not in_script and step != _SALLOC_STEP:
        return name
    # A lone task, a script or a shell may start ranks of its own, or any number of programs.
    if "MASTER_PORT" in variables and (numbered or "RANK" in variables):
        return f"master/{_endpoint(variables, 'MASTER_ADDR', 'MASTER_PORT', process)}"
    is_rank = numbered or "RANK" in variables or launcher.rank not in ("SLURM_PROCID", "")
    return name if is_rank else f"process/{process.key}"


def _endpoint(variables: Environment, address: str, port: str, process: ProcessFacts) -> str:
    host = variables.get(address, "localhost")
    return f"{variables[port]}/{process.host if _OWN_HOST.fullmatch(host) else host}"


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
    if given.spares is None:
        return rank, size if rank is not None and size and rank < size else None
    if given.spares and (rank is None or given.spares >= (size or 0)):
        raise InvalidInput(
            f"--spares {given.spares} needs a launcher that starts more ranks than that"
        )
    return rank, size - given.spares if rank is not None and size else None


def place_in_group(identity: Identity, variables: Environment) -> tuple[int, int]:
    """Return the rank and the size for a process group.

    An identity has no size if its job has no name, as under plain torchrun. The ranks still belong
    together, and each would train a model of its own if it took itself to be alone.
    """
    rank = (_number(variables, "RANK") or 0) if identity.rank is None else identity.rank
    names = ("FTBUS_WORLD_SIZE", _innermost_launcher(variables).size, "WORLD_SIZE")
    size = identity.size or next(filter(None, (_number(variables, name) for name in names)), 1)
    if rank >= size:
        raise InvalidInput(f"rank {rank} has no place in a job of size {size}; set WORLD_SIZE")
    return rank, size


def rank_variables(variables: Environment, old: Identity, new: Identity) -> dict[str, str]:
    """Return the variables that must change for a command to run as another rank or size.

    Those that choose its chip, such as LOCAL_RANK, stay as they are.
    """
    launcher = _innermost_launcher(variables)
    changed: dict[str, str] = {}
    for names, before, after in (
        (("FTBUS_RANK", "RANK", launcher.rank), old.rank, new.rank),
        (("FTBUS_WORLD_SIZE", "WORLD_SIZE", launcher.size), old.size, new.size),
    ):
        changed |= {name: str(after) for name in names if variables.get(name) == str(before)}
    origin = (
        f"{launcher.sign}={changed.get(launcher.rank, variables.get(launcher.rank, '').strip())}"
    )
    return changed | msgspec.structs.replace(new, origin=origin).as_variables()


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
