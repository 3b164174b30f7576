"""Finding and loading libdcmi, and calling it by name."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

from ftbus_agents.npu.driver import abi
from ftbus_agents.npu.driver.interface import DriverError, Unusable

NAME = "libdcmi.so"
# libdcmi's own dependencies are here, and seldom on the loader's path.
DEPENDENCY_FOLDERS = (
    "/usr/local/Ascend/driver/lib64/driver",
    "/usr/local/Ascend/driver/lib64/common",
)
SEARCH = (NAME, f"{DEPENDENCY_FOLDERS[0]}/{NAME}", f"/usr/local/dcmi/{NAME}")

ASCEND_950 = "this is an Ascend 950, which is not supported: it answers only the dcmiv2 calls"


class Library:
    """`announce` hears each call's name first, so that a hang or a crash can be named."""

    def __init__(self, path: Path | None, announce: Callable[[str], None]) -> None:
        self._announce = announce
        announce("dlopen")
        found, library = _load(path)
        self._functions: dict[str, Callable[..., int]] = {}
        for name, arguments in (abi.REQUIRED | abi.OPTIONAL).items():
            if function := getattr(library, name, None):
                function.argtypes, function.restype = arguments, ctypes.c_int
                self._functions[name] = function
            elif name in abi.REQUIRED:
                wrong = f"{found} is not Ascend's DCMI library: it has no {name}"
                raise Unusable("dlsym", ASCEND_950 if hasattr(library, "dcmiv2_init") else wrong)

    def call(self, name: str, *arguments: object) -> None:
        """Raise DriverError unless it returns 0. A missing symbol counts as NOT_SUPPORT."""
        if name not in self._functions:
            raise DriverError(name, "this driver has no such call", abi.Code.NOT_SUPPORT.value)
        self._announce(name)
        if code := self._functions[name](*arguments):
            raise DriverError(name, f"returned {abi.name_of(code)}", code)


def _load(path: Path | None) -> tuple[str, ctypes.CDLL]:
    if path is None:
        candidates: tuple[str, ...] = SEARCH
    else:
        candidates = (str((path / NAME if path.is_dir() else path).absolute()),)
    # ctypes would bind every symbol at once. Huawei's own programs load this library lazily.
    libc = ctypes.CDLL(None)
    libc.dlopen.restype, libc.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
    failures = []
    for candidate in candidates:
        if handle := libc.dlopen(os.fsencode(candidate), os.RTLD_LAZY | os.RTLD_GLOBAL):
            return candidate, ctypes.CDLL(candidate, handle=handle)
        failures.append(os.fsdecode(libc.dlerror()))
    raise Unusable(
        "dlopen",
        f"cannot load {NAME} ({'; '.join(failures)}). Install the Ascend driver, name the library "
        "with --dcmi PATH, or try ftbus without an NPU with --simulate 910B",
    )
