"""Linux system calls that `os` lacks, in every build of Python or in some.

conda's and uv's Pythons are built against an old glibc, so they have neither `os.memfd_create` nor
`os.pidfd_open`. The host's own glibc may be as old, which is why such calls are made by number.
"""

import ctypes
import fcntl
import os
import signal

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_SIZE_SEALS = 2 | 4  # F_SEAL_SHRINK and F_SEAL_GROW
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434  # on every architecture
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350}

_libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    """Become a subreaper: orphaned descendants become this process's children, and not init's."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(signal_number: int = signal.SIGKILL) -> None:
    """Have the kernel send this process a signal when its parent ends. Signal 0 undoes that."""
    _prctl(_PR_SET_PDEATHSIG, signal_number)


def memfd_create(name: str, flags: int = 0) -> int:
    """Return a descriptor of a new file that lives in memory. It is closed on exec."""
    return _syscall(_SYS_MEMFD_CREATE[os.uname().machine], name.encode(), _MFD_CLOEXEC | flags)


def memfd_of_fixed_size(name: str, size: int) -> int:
    """As `memfd_create`, for a file that nobody can make larger or smaller."""
    descriptor = memfd_create(name, _MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _SIZE_SEALS)
    return descriptor


def has_fixed_size(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, _F_GET_SEALS) & _SIZE_SEALS == _SIZE_SEALS


def pidfd_open(pid: int) -> int:
    """Return a descriptor that becomes readable when a process ends. It needs Linux 5.3."""
    return _syscall(_SYS_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    """Signal the process of a pidfd, and never a later one that has its pid."""
    _syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _syscall(*arguments: int | bytes) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := _libc.syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
