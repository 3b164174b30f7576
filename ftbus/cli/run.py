"""`ftbus run`: its flags, and the order in which it loads. ftbus/workload/ does the work.

A node runs this once for each rank, so it loads in two stages. The reaper and the witness are
forked after the first, which is little more than the interpreter. The second loads all that the
wrapper will ever need, before the command begins: a fault must not wait for an import, and the
package may be upgraded under a running job. tests/workload/test_startup.py holds both.
"""

import signal
import sys
from pathlib import Path
from typing import Annotated

from ftbus import events
from ftbus.cli.flags import CREDENTIALS, URL, Flag
from ftbus.cli.imports import importing
from ftbus.cli.text import escape_controls
from ftbus.errors import InvalidInput
from ftbus.launcher_names import is_launcher
from ftbus.workload import launch
from ftbus.workload.reaper import ReaperHandle


def run(
    command: list[str],
    job: Annotated[str | None, Flag("NAME", "Default: from the launcher.")] = None,
    attempt: Annotated[str | None, Flag("NAME", "Default: the launchers' restart counts.")] = None,
    rank: Annotated[int | None, Flag("N", "Default: from the launcher.")] = None,
    device: Annotated[list[int] | None, Flag("ID", "A chip's physical id. Repeatable.")] = None,
    launcher: Annotated[
        bool, Flag(None, "COMMAND starts ranks, on all the visible chips.")
    ] = False,
    hang_timeout: Annotated[
        float | None,
        Flag(
            "TIME",
            "End the job if $FTBUS_PROGRESS_FILE is not touched again for this long.",
            envvar=launch.HANG_TIMEOUT,
        ),
    ] = None,
    grace: Annotated[
        float | None,
        Flag(
            "TIME",
            "The time from SIGTERM to SIGKILL. Default: 2s when ftbus ends COMMAND, else no limit.",
            envvar="FTBUS_GRACE",
        ),
    ] = None,
    end_leftovers: Annotated[bool, Flag(None, "End whatever COMMAND leaves running.")] = False,
    checkpoint_signal: Annotated[
        str | None,
        Flag(
            "SIGNAL",
            "Asks COMMAND's trainers to checkpoint and exit, such as USR1.",
            envvar=launch.CHECKPOINT_SIGNAL,
        ),
    ] = None,
    recover: Annotated[
        bool,
        Flag(
            None,
            "After a failure, start COMMAND anew or let it recover in place, and do not exit.",
            envvar=launch.RECOVER,
        ),
    ] = False,
    spares: Annotated[
        int,
        Flag(
            "N",
            "The launcher's last N ranks stand by, for ranks whose chips fail.",
            envvar=launch.SPARES,
            min=0,
        ),
    ] = 0,
    recover_timeout: Annotated[
        float | None, Flag("TIME", "How long a recovery may take. Default: 5m.")
    ] = None,
    max_recoveries: Annotated[
        int | None, Flag("N", "The most recoveries in a row without progress. Default: 3.", min=1)
    ] = None,
    observe: Annotated[
        bool, Flag(None, "Report faults, but end nothing.", envvar=launch.OBSERVE)
    ] = False,
    explain: Annotated[
        bool, Flag(None, "Print the job, rank and chips, and why. Run nothing.")
    ] = False,
    url: Annotated[str | None, URL] = None,
    credentials: Annotated[Path | None, CREDENTIALS] = None,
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
    given = job, attempt, rank, tuple(device or ()), launcher, spares if recovery else None
    options = launch.Options(url, credentials, observe, hang_timeout)
    if explain:
        from ftbus.workload.explain import explain_binding
        from ftbus.workload.identity import Overrides

        print(*map(escape_controls, explain_binding(Overrides(*given), options)), sep="\n")
        return
    settings = launch.WrapperSettings(grace, number, end_leftovers, recovery)
    with importing():
        reaper = ReaperHandle(command, restarts=recovery is not None)
        events.uses_pydantic = False
        # asyncio then does without OpenSSL, which is large and would serve nothing here.
        sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]
        from ftbus.workload.command import WrappedCommand
        from ftbus.workload.identity import Overrides

        launched = WrappedCommand(reaper, Overrides(*given), options, settings)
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
