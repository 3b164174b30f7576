"""The system calls that some builds of Python lack."""

import os
import select
import subprocess
from pathlib import Path

import pytest

from ftbus.linux import memfd_create, pidfd_open
from tests.support.waiting import PATIENCE_S


def test_a_file_in_memory_has_its_name_and_is_not_inherited():
    with os.fdopen(memfd_create("call"), "w+b", buffering=0) as file:
        file.write(b"reset")
        assert os.pread(file.fileno(), 9, 0) == b"reset"
        assert Path(f"/proc/self/fd/{file.fileno()}").readlink().name == "memfd:call (deleted)"
        assert not os.get_inheritable(file.fileno())


def test_a_pidfd_becomes_readable_when_its_process_ends():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        descriptor = pidfd_open(process.pid)
        assert not select.select([descriptor], [], [], 0)[0]
    assert select.select([descriptor], [], [], PATIENCE_S)[0]
    os.close(descriptor)
    with pytest.raises(ProcessLookupError):
        pidfd_open(process.pid)
