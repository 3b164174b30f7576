"""The entry point: starts the command, and turns errors into one line."""

import os
import signal
import sys

from ftbus.cli.flags import read_arguments
from ftbus.cli.imports import importing
from ftbus.cli.text import escape_controls
from ftbus.errors import BusError, InvalidInput, Unreachable, first_cause


def main() -> None:
    """Run `ftbus`. An error becomes one line, and the exit status is 2 for bad input, else 1."""
    try:
        _start(sys.argv[1:])
    except BaseException as error:
        cause = first_cause(error)
        if isinstance(cause, BusError):
            print(f"ftbus: {escape_controls(cause)}{_advice(cause)}", file=sys.stderr)
            sys.exit(2 if isinstance(cause, InvalidInput) else 1)
        if isinstance(cause, BrokenPipeError) or isinstance(cause.__context__, BrokenPipeError):
            # The reader, such as `head`, has all that it wants.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(0)
        if isinstance(cause, KeyboardInterrupt):
            sys.exit(128 + signal.SIGINT)
        raise


def _advice(error: BusError) -> str:
    """Say what to do at a shell, which the SDK's own errors cannot assume."""
    return "; check --url, and that `ftbus serve` runs" if isinstance(error, Unreachable) else ""


def _start(words: list[str]) -> None:
    """Hand the words to Typer, unless they plainly start a rank, which then never loads it."""
    if words[:1] == ["run"]:
        with importing():
            from ftbus.cli.run import run
        if (arguments := read_arguments(run, words[1:])) is not None:
            return run(**arguments)
    with importing():
        from ftbus.cli.app import app
    app(prog_name="ftbus")
    return None
