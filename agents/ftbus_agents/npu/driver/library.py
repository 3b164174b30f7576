"""Finds and loads libdcmi, and calls its functions by name."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

from ftbus_agents.npu.driver.abi import OPTIONAL, REQUIRED, V2, ReturnCode, name_of
from ftbus_agents.npu.driver.interface import DriverError, FatalDriverError

NAME = "libdcmi.so"
# libdcmi's own dependencies are here, and seldom on the loader's path.
DEPENDENCY_FOLDERS = (
    "/usr/local/Ascend/driver/lib64/driver",
    "/usr/local/Ascend/driver/lib64/common",
)
SEARCH = (NAME, f"{DEPENDENCY_FOLDERS[0]}/{NAME}", f"/usr/local/dcmi/{NAME}")


class DcmiLibrary:
    """Holds a loaded libdcmi, and turns its return codes into exceptions.

    `announce` is given each function's name before the call, so that the agent can say which call
    hung or crashed.
    """

    def __init__(self, path: Path | None, announce: Callable[[str], None]) -> None:
        self._announce = announce
        announce("dlopen")
        found, library = _load(path)
        self._functions: dict[str, Callable[..., int]] = {}
        for name, arguments in (REQUIRED | OPTIONAL | V2).items():
            if function := getattr(library, name, None):
                function.argtypes, function.restype = arguments, ctypes.c_int
                self._functions[name] = function
            elif name in REQUIRED and not hasattr(library, "dcmiv2_init"):
                wrong = f"{found} is not Ascend's DCMI library: it has no {name}"
                raise FatalDriverError("dlsym", wrong)

    def call(self, name: str, *arguments: object) -> None:
        """Call a function, and raise DriverError unless it returns 0.

        A function that this driver lacks fails with NOT_SUPPORT, as one does that the chip lacks.
        """
        if name not in self._functions:
            raise DriverError(name, "this driver has no such call", ReturnCode.NOT_SUPPORT.value)
        self._announce(name)
        if code := self._functions[name](*arguments):
            raise DriverError(name, f"returned {name_of(code)}", code)


def _load(path: Path | None) -> tuple[str, ctypes.CDLL]:
    """Load the first candidate that can be loaded, and return its name too."""
    if path is None:
        candidates: tuple[str, ...] = SEARCH
    else:
        candidates = (str((path / NAME if path.is_dir() else path).absolute()),)
    # ctypes.CDLL would bind every symbol at once, whereas Huawei's own programs load this library
    # lazily. Calling dlopen directly does as they do.
    libc = ctypes.CDLL(None)
    libc.dlopen.restype, libc.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
    failures = []
    for candidate in candidates:
        if handle := libc.dlopen(os.fsencode(candidate), os.RTLD_LAZY | os.RTLD_GLOBAL):
            return candidate, ctypes.CDLL(candidate, handle=handle)
        failures.append(os.fsdecode(libc.dlerror()))
    raise FatalDriverError(
        "dlopen",
        f"cannot load {NAME} ({'; '.join(failures)}). Install the Ascend driver, name the library "
        "with --dcmi PATH, or try ftbus without an NPU with --simulate 910B",
    )
