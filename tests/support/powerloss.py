"""Records what a process writes to a folder, and rebuilds what a power loss could leave of it.

The disk that is assumed keeps whatever has been synced. Of a write that has not, it may keep any
of the 512-byte sectors, and a file's creation or removal counts only once its folder is synced.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.needs import ROOT, program

SECTOR = 512


class Operation(NamedTuple):
    kind: str  # write, truncate, sync or unlink; or ack, which the program logs itself
    name: str
    offset: int
    data: bytes


def acknowledge(number):
    """In the recorded program: say that the commits up to this one have been promised to others."""
    with Path(os.environ["RECORD_LOG"]).open("a") as log:
        log.write(f"ack - {number} 0\n")


def record(scratch, function):
    """Run `function(folder)` in a new process, and return all that it did to that folder."""
    library, log, folder = scratch / "record.so", scratch / "record.log", scratch / "recorded"
    source = Path(__file__).with_name("record_writes.c")
    subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    folder.mkdir()
    code = f"import pathlib, {function.__module__} as m; m.{function.__name__}(pathlib.Path.cwd())"
    variables = {"LD_PRELOAD": library, "RECORD_FOLDER": folder, "RECORD_LOG": log}
    environment = {**os.environ, **variables, "PYTHONPATH": ROOT}
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, check=True)
    operations = []
    with log.open("rb") as entries:
        while line := entries.readline().decode():
            kind, name, offset, length = line.split()
            if not name.endswith("-shm"):  # SQLite rebuilds that file after a crash
                operations.append(Operation(kind, name, int(offset), entries.read(int(length))))
            else:
                entries.read(int(length))
    return operations


class _File:
    def __init__(self):
        self.synced, self.unsynced = bytearray(), []

    def content(self, keeps):
        content = bytearray(self.synced)
        for each in self.unsynced:
            if each.kind == "truncate":
                if keeps():
                    content = content[: each.offset].ljust(each.offset, b"\0")
                continue
            end = each.offset + len(each.data)
            for sector in range(each.offset // SECTOR * SECTOR, end, SECTOR):
                if keeps():
                    start, stop = max(sector, each.offset), min(sector + SECTOR, end)
                    content.extend(bytes(max(0, stop - len(content))))
                    content[start:stop] = each.data[start - each.offset : stop - each.offset]
        return content


def outcomes(operations, chance):
    """After each operation, yield the last ack and some sets of files that could be on the disk.

    Those are: nothing unsynced, all of it, and two with sectors and names kept at random.
    """
    names, synced_names, acknowledged = {}, {}, 0
    for each in operations:
        if each.kind == "ack":
            acknowledged = each.offset
        elif each.name == ".":
            synced_names = dict(names)
        elif each.kind == "unlink":
            names.pop(each.name, None)
        elif (file := names.setdefault(each.name, _File())) and each.kind == "sync":
            file.synced, file.unsynced = file.content(lambda: True), []
        else:
            file.unsynced.append(each)
        for share in (0, 1, 0.5, 0.95):

            def keeps(share=share):
                return chance.random() < share

            either = sorted(names.keys() | synced_names.keys())
            files = {name: (names if keeps() else synced_names).get(name) for name in either}
            yield acknowledged, {name: file.content(keeps) for name, file in files.items() if file}


def lay_out(files, folder):
    for old in folder.iterdir():
        old.unlink()
    for name, content in files.items():
        (folder / name).write_bytes(content)
