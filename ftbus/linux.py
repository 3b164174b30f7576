"""Linux system calls that `os` lacks, in every build of Python or in some.

conda's and uv's Pythons are built against an old glibc, so they have neither `os.memfd_create` nor
`os.pidfd_open`. The host's own glibc may be as old, which is why those two are called by number.
"""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434  # on every architecture
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350}

_libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    """Become a subreaper: orphaned descendants become this process's children, and not init's."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(signal_number: int = signal.SIGKILL) -> None:
    """Have the kernel send this process a signal when its parent ends. Signal 0 undoes that."""
    _prctl(_PR_SET_PDEATHSIG, signal_number)


def memfd_create(name: str) -> int:
    """Return a descriptor of a new file that lives in memory. It is closed on exec."""
    return _syscall(_SYS_MEMFD_CREATE[os.uname().machine], name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    """Return a descriptor that becomes readable when a process ends. It needs Linux 5.3."""
    return _syscall(_SYS_PIDFD_OPEN, pid, 0)


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _syscall(*arguments: int | bytes) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := _libc.syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
