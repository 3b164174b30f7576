"""The source that probes mounts, and judges the answers."""

import contextlib
import errno
import os
import select
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ftbus_agents.host.mounts.table import Mount, meant_read_only, watched_mounts
from ftbus_agents.host.source import (
    CannotRead,
    HostReport,
    HostSource,
    HostView,
    Symptom,
    SymptomKind,
)
from ftbus_agents.host.values import SettingsTable

# A file system is full when both a share and an amount are left no longer, since 1% of a large one
# is plenty. It stays full until twice as much is free.
_LEAST_SHARE, _LEAST_BYTES, _LEAST_INODES = 0.01, 2**30, 10_000
# Any user can fill these, and a healthy job may, with a data set that it keeps in memory.
_TEMPORARY = ("/dev/shm", "/tmp", "/var/tmp")
# Thousands of nodes ask one file server, so a healthy network mount is not probed in each round.
_NETWORK_ROUNDS = 4
# The errors that mean a broken file system. Others, such as EACCES under root-squash or EDQUOT over
# a quota, say something only about the caller.
_BROKEN = {errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN, errno.EUCLEAN}
_BROKEN |= {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ETIMEDOUT, errno.ECONNABORTED}


class ProbeAnswer(NamedTuple):
    """What `probe.py` has found out about one mount. An errno of 0 is success."""

    stat_errno: int
    write_errno: int
    free_bytes: int
    total_bytes: int
    free_inodes: int
    total_inodes: int


class ProbeProcess:
    """Holds one run of `probe.py`, and the mounts that it has yet to answer for."""

    def __init__(self, mounts: Sequence[Mount]) -> None:
        paths = [("w" if m.local and not m.read_only else "r") + m.reached_at for m in mounts]
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("probe.py")), *paths]
        try:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # an abandoned child must not hold the agent's open
                cwd="/",
                start_new_session=True,
            )
        except OSError as error:
            raise CannotRead(f"cannot start the probe of the mounts: {error.strerror}") from None
        self.unanswered = dict(enumerate(mounts))
        self.ready = False  # until then, it is not a mount that it waits for
        self._unfinished = b""

    def collect(self, wait_s: float) -> dict[int, ProbeAnswer]:
        """Return the answers that come within `wait_s`, by the id of their mount."""
        pipe, deadline, answers = self.process.stdout, time.monotonic() + wait_s, {}
        assert pipe
        waiting = select.poll()
        waiting.register(pipe, select.POLLIN)
        while self.unanswered and waiting.poll(1000 * max(0, deadline - time.monotonic())):
            if not (data := os.read(pipe.fileno(), 2**16)):  # it was killed, which blames no mount
                self.unanswered.clear()
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            for line in lines:
                self.ready = True
                if line != b"ready":
                    index, *numbers = map(int, line.split())
                    answers[self.unanswered.pop(index).id] = ProbeAnswer(*numbers)
        return answers

    def abandon(self) -> None:
        """Kill it, and wait only briefly: it may be blocked beyond the reach of any signal."""
        assert self.process.stdin and self.process.stdout
        self.process.kill()
        self.process.stdin.close()
        self.process.stdout.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.2)


class MountSource(HostSource[SettingsTable]):
    """Holds the probes that still run, and which mounts have been writable, or full.

    A mount is not probed again while a probe of it runs, so a hung one costs one process in all.
    """

    name = "mounts"
    rules_file = Path(__file__).with_name("rules.toml")
    every_s = 15.0
    answer_s = 3.0  # a mount that takes longer counts as hung in this round

    def __init__(
        self, host: HostView, settings: SettingsTable, note: Any = None, rebooted: bool = False
    ) -> None:
        super().__init__(host, settings)
        self._probes: list[ProbeProcess] = []
        self._mounts: list[Mount] = []
        self._round = 0
        self._troubled: set[int] = set()  # the ids of the mounts whose last answer was bad
        self._full: set[int] = set()
        self._left_to_expire: set[Mount] = set()  # stale automounts, which a probe would keep
        # The id of each component's mount, if it has been writable in this boot.
        self._writable: dict[str, int] = {} if rebooted else dict(note or {})
        self._noted: Any = None

    def read(self) -> HostReport:
        try:
            before, self._mounts = self._mounts, watched_mounts(self.host.root)
        except OSError as error:
            raise CannotRead(f"cannot read the table of mounts: {error.strerror}") from None
        self._left_to_expire &= set(self._mounts)
        self._mounts = [mount for mount in self._mounts if mount not in self._left_to_expire]
        answers = self._probe(new=set(self._mounts) - set(before))
        hung = self._busy()
        symptoms, skipped = [], []
        for mount in self._mounts:
            if mount.id in answers:
                found = list(self._judge(mount, answers[mount.id]))
                symptoms += found
                self._troubled.discard(mount.id)
                if any(symptom.kind is SymptomKind.HOLDS for symptom in found):
                    self._troubled.add(mount.id)
                continue
            skipped.append(mount.path)
            if (mount.id, mount.path) in hung:
                self._troubled.add(mount.id)
                symptoms.append(_unreachable(mount, "does not answer", part=""))
        mounted = {mount.component: mount.id for mount in self._mounts}
        symptoms += [_writable_again(mount) for mount in before if mount.component not in mounted]
        self._writable = {
            name: id for name, id in self._writable.items() if mounted.get(name) == id
        }
        note, self._noted = self._noted, dict(self._writable)
        return HostReport(symptoms, {}, skipped, None if note == self._noted else self._noted)

    def _probe(self, new: Collection[Mount]) -> dict[int, ProbeAnswer]:
        """Take the late answers, and probe each other mount that is due."""
        answers: dict[int, ProbeAnswer] = {}
        for probe in self._probes:
            answers |= probe.collect(0)
        busy, networks_due = self._busy(), self._round % _NETWORK_ROUNDS == 0
        self._round += 1
        # A mount that has just answered late sits this round out: it is slow, but not hung.
        free = [m for m in self._mounts if (m.id, m.path) not in busy and m.id not in answers]
        due = [
            m for m in free if networks_due or not m.server or m in new or m.id in self._troubled
        ]
        if due:
            self._probes.append(ProbeProcess(due))
            answers |= self._probes[-1].collect(self.answer_s)
        started = all(probe.ready for probe in self._probes)
        for probe in [probe for probe in self._probes if not probe.unanswered]:
            probe.abandon()
            self._probes.remove(probe)
        if not started:
            raise CannotRead(f"the probe of the mounts did not start in {self.answer_s:g} s")
        return answers

    def _busy(self) -> set[tuple[int, str]]:
        return {(m.id, m.path) for probe in self._probes for m in probe.unanswered.values()}

    def _judge(self, mount: Mount, answer: ProbeAnswer) -> Iterator[Symptom]:
        if answer.stat_errno == errno.ESTALE and mount.automounted:
            self._left_to_expire.add(mount)  # the server answers, and one folder has been removed
        elif answer.stat_errno in _BROKEN and not mount.local:
            yield _unreachable(mount, f"fails: {os.strerror(answer.stat_errno)}", mount.path)
        elif (error := answer.stat_errno or answer.write_errno) in (*_BROKEN, errno.EROFS):
            seen = f"{mount.path} cannot be written: {os.strerror(error)}"
            yield _state("filesystem/read-only", mount, seen)
        elif not answer.stat_errno:
            if mount.server:
                yield Symptom("nfs/not-responding", mount.server, SymptomKind.ENDED)
            if mount.local:
                yield from self._judge_option(mount, wrote=not answer.write_errno)
            if mount.writable_below and (mount.local or mount.server):  # FUSE's sizes are made up
                yield from self._judge_space(mount, answer)

    def _judge_option(self, mount: Mount, wrote: bool) -> Iterator[Symptom]:
        if not mount.read_only:
            self._writable[mount.component] = mount.id
            if wrote:
                yield _writable_again(mount)
            return
        was_writable = self._writable.get(mount.component) == mount.id
        if was_writable and mount.path not in meant_read_only(self.host.root):
            seen = f"{mount.path} was writable, and has been remounted read-only"
            yield _state("filesystem/read-only/remounted", mount, seen)

    def _judge_space(self, mount: Mount, answer: ProbeAnswer) -> Iterator[Symptom]:
        margin = 2 if mount.id in self._full else 1
        self._full.discard(mount.id)
        for unit, free, total, least in (
            ("bytes", answer.free_bytes, answer.total_bytes, _LEAST_BYTES),
            ("inodes", answer.free_inodes, answer.total_inodes, _LEAST_INODES),
        ):
            # CephFS has no limit on inodes, and says so with -1 free.
            if 0 <= free < margin * min(least, _LEAST_SHARE * total):
                self._full.add(mount.id)
                seen = f"{mount.path} has {free:,} of {total:,} {unit} free"
                yield _state(_code_if_full(mount), mount, seen)
                return

    def pardon(self, faults: Collection[tuple[str, str]]) -> None:
        for _, component in faults:
            self._writable.pop(component, None)

    def close(self) -> None:
        while self._probes:
            self._probes.pop().abandon()


def _code_if_full(mount: Mount) -> str:
    if mount.server:
        return "filesystem/full/shared"
    return "filesystem/full/temporary" if mount.path in _TEMPORARY else "filesystem/full"


def _state(code: str, mount: Mount, seen: str) -> Symptom:
    return Symptom(
        code, mount.component, SymptomKind.HOLDS, seen, part=mount.path, shared=mount.server
    )


def _unreachable(mount: Mount, how: str, part: str) -> Symptom:
    """All the mounts of one server are one fault."""
    component, seen = mount.server or mount.component, f"{mount.path} {how}"
    return Symptom(
        "filesystem/hung", component, SymptomKind.HOLDS, seen, part=part, shared=mount.server
    )


def _writable_again(mount: Mount) -> Symptom:
    """This ends the fault that the kernel's log has opened, and would never close."""
    return Symptom("filesystem/read-only", mount.component, SymptomKind.ENDED)
