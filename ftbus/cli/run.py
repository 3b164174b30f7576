"""`ftbus run`: its flags. ftbus/workload/ does the work."""

import signal
from typing import Annotated

import typer

from ftbus.cli.options import CredentialsFile, Url, duration, option
from ftbus.cli.text import escape_controls
from ftbus.errors import InvalidInput
from ftbus.launches import is_launcher
from ftbus.workload import identity, launch


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    job: Annotated[str | None, option("NAME", "Default: from the launcher.")] = None,
    attempt: Annotated[
        str | None, option("NAME", "Default: the launchers' restart counts.")
    ] = None,
    rank: Annotated[int | None, option("N", "Default: from the launcher.")] = None,
    device: Annotated[list[int] | None, option("ID", "A chip's physical id. Repeatable.")] = None,
    launcher: Annotated[
        bool, typer.Option("--launcher", help="COMMAND starts ranks, on all the visible chips.")
    ] = False,
    hang_timeout: Annotated[
        float | None,
        option(
            "TIME",
            "End the job if $FTBUS_PROGRESS_FILE is not touched again for this long.",
            parser=duration,
            envvar=launch.HANG_TIMEOUT,
        ),
    ] = None,
    grace: Annotated[
        float | None,
        option(
            "TIME",
            "From SIGTERM to SIGKILL. Default: 2s when ftbus ends COMMAND, else no limit.",
            parser=duration,
            envvar="FTBUS_GRACE",
        ),
    ] = None,
    end_leftovers: Annotated[
        bool, typer.Option("--end-leftovers", help="End whatever COMMAND leaves running.")
    ] = False,
    checkpoint_signal: Annotated[
        str | None,
        option(
            "SIGNAL",
            "Asks COMMAND's trainers to checkpoint and exit, such as USR1.",
            envvar=launch.CHECKPOINT_SIGNAL,
        ),
    ] = None,
    recover: Annotated[
        bool,
        typer.Option(
            "--recover",
            envvar=launch.RECOVER,
            help="After a failure, start COMMAND anew or let it recover in place, and do not exit.",
        ),
    ] = False,
    spares: Annotated[
        int,
        option(
            "N",
            "The launcher's last N ranks stand by, for ranks whose chips fail.",
            envvar=launch.SPARES,
            min=0,
        ),
    ] = 0,
    recover_timeout: Annotated[
        float | None,
        option("TIME", "How long a recovery may take. Default: 5m.", parser=duration),
    ] = None,
    max_recoveries: Annotated[
        int | None, option("N", "The most in a row without progress. Default: 3.", min=1)
    ] = None,
    observe: Annotated[
        bool,
        typer.Option("--observe", envvar=launch.OBSERVE, help="Report faults, but end nothing."),
    ] = False,
    explain: Annotated[
        bool,
        typer.Option("--explain", help="Print the job, rank and chips, and why. Run nothing."),
    ] = False,
    url: Url = None,
    credentials: CredentialsFile = None,
) -> None:
    """Run a rank, and end it when its job is hit.

    The exit status is COMMAND's own, or 75 after a hardware fault, 76 after an evacuation, and 77
    after a peer's failure or a hang.

    Example: mpiexec -n 8 ftbus run --job llama -- ./train
    """
    if hang_timeout == 0:
        raise InvalidInput("--hang-timeout must be above 0")
    number = None if checkpoint_signal is None else _signal_number(checkpoint_signal)
    launcher = launcher or is_launcher(command)
    recovery = _recovery_settings(recover, spares, recover_timeout, max_recoveries)
    if recovery and launcher:
        raise InvalidInput(
            "--recover goes around each rank, and not around a launcher, as in "
            "`torchrun --no-python ftbus run --recover -- python train.py`"
        )
    devices, standbys = tuple(device or ()), spares if recovery else None
    given = identity.Overrides(job, attempt, rank, devices, launcher, standbys)
    options = launch.Options(url, credentials, observe, hang_timeout)
    if explain:
        from ftbus.workload.explain import explain_binding

        print(*map(escape_controls, explain_binding(given, options)), sep="\n")
        return
    settings = launch.WrapperSettings(grace, number, end_leftovers, recovery)
    launched = launch.WrappedCommand(command, given, options, settings)
    # Imported only now, so that the reaper, which is a fork, does not carry them.
    import asyncio

    from ftbus.workload.wrapper import Wrapper

    asyncio.run(Wrapper(launched, options).run())


def _recovery_settings(
    recover: bool, spares: int, timeout_s: float | None, most_stalls: int | None
) -> launch.RecoverySettings | None:
    if not recover:
        if spares or (timeout_s, most_stalls) != (None, None):
            raise InvalidInput("--spares, --recover-timeout and --max-recoveries need --recover")
        return None
    if timeout_s == 0:
        raise InvalidInput("--recover-timeout must be above 0")
    usual = launch.RecoverySettings()
    return launch.RecoverySettings(timeout_s or usual.timeout_s, most_stalls or usual.most_stalls)


def _signal_number(text: str) -> int:
    known = {str(each.value): each for each in signal.Signals} | dict(signal.Signals.__members__)
    found = known.get(text.upper()) or known.get(f"SIG{text.upper()}")
    if found in (None, signal.SIGKILL, signal.SIGSTOP):
        raise InvalidInput(f"--checkpoint-signal takes a signal such as USR1, not {text!r}")
    return int(found or 0)
