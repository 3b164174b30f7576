"""Real containers and device cgroups, for a process that must see only some of a node's chips."""

import contextlib
import ctypes
import os
import platform
import struct
import subprocess
from pathlib import Path

import pytest

from tests.support.needs import absent
from tests.support.waiting import until_blocking

MAJOR = 240  # kept for local use, so no driver is behind these files
_CGROUPS = Path("/sys/fs/cgroup")
_UNSHARE = ("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")


def container(folder, files):
    """The start of a command that runs in mount and pid namespaces of its own.

    `files` gives the number in each /dev/davinciN, and the chip that it stands for.
    """
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        absent("making namespaces needs root")
    (drivers := folder / "devices").write_text(f"Character devices:\n{MAJOR} devdrv-cdev\n")
    steps = [
        "mount -t tmpfs dev /dev",
        "mknod -m 666 /dev/null c 1 3",
        "mknod -m 666 /dev/urandom c 1 9",
        *(f"mknod /dev/davinci{name} c {MAJOR} {chip}" for name, chip in files.items()),
        f"mount --bind {drivers} /proc/devices",
        '"$@"',
    ]
    return *_UNSHARE, "sh", "-ec", "; ".join(steps), "sh"


@contextlib.contextmanager
def device_cgroup(version, lowest):
    """Gives the start of a command that may open no chip below `lowest`, as Slurm would bar it."""
    unified = _CGROUPS if (_CGROUPS / "cgroup.controllers").exists() else _CGROUPS / "unified"
    root = _CGROUPS / "devices" if version == 1 else unified
    if version == 1 and not root.exists():
        pytest.skip("this host has only cgroup v2")
    if not os.access(root / "cgroup.procs", os.W_OK):
        absent(f"no writable cgroup v{version} for devices")
    (cgroup := root / f"ftbus-test-{os.getpid()}").mkdir()
    members = cgroup / "cgroup.procs"
    try:
        if version == 1:
            for chip in range(lowest):
                (cgroup / "devices.deny").write_text(f"c {MAJOR}:{chip} rwm")
        else:
            _attach_filter(cgroup, lowest)
        yield "sh", "-ec", f'echo 0 > {members}; exec "$@"', "sh"
    finally:
        for pid in members.read_text().split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), 9)
        until_blocking(lambda: not members.read_text())
        cgroup.rmdir()


def _attach_filter(cgroup, lowest):
    instructions = (  # opcode, registers, offset, constant
        (0x61, 0x12, 4, 0),  # r2 = major
        (0x61, 0x13, 8, 0),  # r3 = minor
        (0xB7, 0x00, 0, 1),  # r0 = allow
        (0x55, 0x02, 2, MAJOR),  # if r2 != MAJOR, exit
        (0x35, 0x03, 1, lowest),  # if r3 >= lowest, exit
        (0xB7, 0x00, 0, 0),  # r0 = deny
        (0x95, 0x00, 0, 0),  # exit
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("BBhi", *i) for i in instructions))
    licence = ctypes.create_string_buffer(b"")
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    program = _bpf(5, struct.pack("IIQQ", 15, len(instructions), *addresses))  # load, for devices
    target = os.open(cgroup, os.O_RDONLY)
    try:
        _bpf(8, struct.pack("III", target, program, 6))  # attach, for devices
    finally:
        os.close(target)
        os.close(program)


def _bpf(command, attributes):
    number = {"x86_64": 321, "aarch64": 280}[platform.machine()]
    result = ctypes.CDLL(None, use_errno=True).syscall(number, command, attributes, len(attributes))
    return result if result >= 0 else absent(f"bpf: {os.strerror(ctypes.get_errno())}")
