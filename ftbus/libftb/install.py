"""Compiles libftb from the source beside this file, and installs it."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ftbus.errors import BusError, InvalidInput

_PACKAGE = Path(__file__).parent
_HEADER = _PACKAGE / "include" / "libftb.h"
_FLAGS = ("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g", "-fPIC", "-shared", "-pthread")
_LINKER_FLAGS = (
    "-Wl,-soname,libftb.so",  # what programs that were linked with the original ask for
    "-Wl,-z,nodelete",  # dlclose must not take the code from under the library's threads
)


class InstalledFiles(NamedTuple):
    """The paths of the three files that an installation consists of."""

    header: Path
    library: Path
    pkg_config: Path


def install(
    prefix: Path, compiler: Sequence[str] = ("cc",), flags: Sequence[str] = ()
) -> InstalledFiles:
    """Compile the library, and write it under `prefix` with its header and pkg-config file."""
    prefix = prefix.expanduser().absolute()
    if not str(prefix).isprintable() or "$" in str(prefix):
        raise InvalidInput(f"pkg-config cannot name {str(prefix)!r}: it has a $ or a control code")
    files = InstalledFiles(
        prefix / "include/libftb.h", prefix / "lib/libftb.so", prefix / "lib/pkgconfig/libftb.pc"
    )
    contents = (_HEADER.read_bytes(), _compile(compiler, flags), _pkg_config(prefix).encode())
    for path, content in zip(files, contents, strict=True):
        try:
            _write_atomically(path, content, 0o755 if path == files.library else 0o644)
        except OSError as error:
            raise BusError(f"cannot write {path}: {error.strerror}") from None
    return files


def _compile(compiler: Sequence[str], flags: Sequence[str]) -> bytes:
    """Build the shared library in a temporary folder, and return its bytes."""
    if shutil.which(compiler[0]) is None:
        raise BusError(f"there is no C compiler {compiler[0]!r}; install gcc, or name one in CC")
    source = _PACKAGE / "src"
    with tempfile.TemporaryDirectory(prefix="libftb-") as folder:
        library = Path(folder, "libftb.so")
        command = [
            *compiler,
            *_FLAGS,
            *_LINKER_FLAGS,
            *("-Xlinker", f"--version-script={source / 'exports.map'}"),
            f"-I{_HEADER.parent}",
            *flags,
            *("-o", str(library)),
            *map(str, sorted(source.glob("*.c"))),
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode or not library.exists():
            lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise BusError(f"{shlex.join(compiler)} could not build libftb: {cause}")
        return library.read_bytes()


def _pkg_config(prefix: Path) -> str:
    escaped = re.sub(r"""([ \\#"'])""", r"\\\1", str(prefix))
    return (
        f"prefix={escaped}\n"
        "libdir=${prefix}/lib\n"
        "includedir=${prefix}/include\n"
        "\n"
        "Name: libftb\n"
        "Description: The Fault Tolerance Backplane's interface, carried by ftbus\n"
        "Version: 0.6.2\n"
        "Cflags: -I${includedir}\n"
        "Libs: -L${libdir} -Wl,-rpath,${libdir} -lftb\n"
    )


def _write_atomically(path: Path, content: bytes, mode: int) -> None:
    """Replace the file by renaming. Writing in place would crash the jobs that have it mapped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_bytes(content)
        temporary.chmod(mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
