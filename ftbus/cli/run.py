import signal
from typing import Annotated

import typer

from ftbus.cli.options import CredentialsFile, Url, duration
from ftbus.errors import InvalidInput
from ftbus.workload.identity import Given, is_launcher
from ftbus.workload.launch import CHECKPOINT_SIGNAL, HANG_TIMEOUT, OBSERVE, Options, launch


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    job: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: from the launcher.")
    ] = None,
    attempt: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the launchers' restart counts.")
    ] = None,
    rank: Annotated[
        int | None, typer.Option(metavar="N", help="Default: from the launcher.")
    ] = None,
    device: Annotated[
        list[int] | None, typer.Option(metavar="ID", help="A chip's physical id. Repeatable.")
    ] = None,
    launcher: Annotated[
        bool, typer.Option("--launcher", help="COMMAND starts ranks, on all the visible chips.")
    ] = False,
    hang_timeout: Annotated[
        float | None,
        typer.Option(
            parser=duration,
            metavar="TIME",
            envvar=HANG_TIMEOUT,
            help="End the job if $FTBUS_PROGRESS_FILE is not touched again for this long.",
        ),
    ] = None,
    grace: Annotated[
        float,
        typer.Option(
            parser=duration,
            metavar="TIME",
            envvar="FTBUS_GRACE",
            help="From SIGTERM to SIGKILL. Default: 2s.",
            show_default=False,
        ),
    ] = 2.0,
    checkpoint_signal: Annotated[
        str | None,
        typer.Option(
            metavar="SIGNAL",
            envvar=CHECKPOINT_SIGNAL,
            help="Asks COMMAND to checkpoint and exit, such as USR1.",
        ),
    ] = None,
    observe: Annotated[
        bool, typer.Option("--observe", envvar=OBSERVE, help="Report faults, but end nothing.")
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
    given = Given(job, attempt, rank, tuple(device or ()), launcher or is_launcher(command))
    options = Options(url, credentials, observe, hang_timeout)
    launched = launch(command, given, options, grace)
    # Only now, so that the keeper does not carry the client.
    from ftbus.workload.wrapper import supervise

    supervise(launched, options, number)


def _signal_number(text: str) -> int:
    known = {str(each.value): each for each in signal.Signals} | dict(signal.Signals.__members__)
    found = known.get(text.upper()) or known.get(f"SIG{text.upper()}")
    if found in (None, signal.SIGKILL, signal.SIGSTOP):
        raise InvalidInput(f"--checkpoint-signal takes a signal such as USR1, not {text!r}")
    return int(found or 0)
