"""`ftbus libftb install`, which builds the C library."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ftbus.cli.options import AsJson, option
from ftbus.cli.output import print_json, say
from ftbus.errors import InvalidInput
from ftbus.libftb.install import install as install_library

libftb = typer.Typer()


def _words_in(variable: str) -> list[str]:
    """Split an environment variable into words, as a shell would."""
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise InvalidInput(f"cannot read {variable}: {error}") from None


@libftb.command()
def install(
    prefix: Annotated[Path, option("DIR", "Install into include/ and lib/ under this folder.")],
    as_json: AsJson = False,
) -> None:
    """Compile libftb.so, and install it with libftb.h and a pkg-config file.

    The variables CC, CFLAGS and LDFLAGS name another compiler, and more flags.

    Example: ftbus libftb install --prefix /opt/ftb
    """
    flags = [*_words_in("CFLAGS"), *_words_in("LDFLAGS")]
    files = install_library(prefix, _words_in("CC") or ["cc"], flags)
    if as_json:
        print_json({name: str(path) for name, path in files._asdict().items()})
    else:
        for path in files:
            say(f"Installed {path}")
