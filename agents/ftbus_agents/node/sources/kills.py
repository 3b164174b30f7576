"""Tells a job that the kernel has killed one of its processes for want of memory.

That is the job's trouble, and no fault of the node. By the time that the kernel log is read, the
process is gone, and its rank may be too. So the jobs' processes are noted while they run.
"""

import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from ftbus.cli.text import escape_controls
from ftbus.client.spool import Spool
from ftbus.events.catalog import Note, ranks
from ftbus.health import INFERRED
from ftbus.launches import with_launches
from ftbus.wire.peers import user_name
from ftbus.workload import processes
from ftbus_agents.host.source import Symptom, Victim
from ftbus_agents.node.bindings import Bindings, ChipBinding

log = logging.getLogger(__name__)

_REMEMBERED_S = 30.0  # after a process has left
_CLOCK_ERROR_S = 2.0
_TOLD_PER_MINUTE = 60
_MOST_PROCESSES = 4096


@dataclass(slots=True)
class _JobProcess:
    """A rank, or a process that holds a chip."""

    binding: ChipBinding
    inferred: bool
    cgroup: PurePosixPath | None  # None if the agent cannot see it, as from a cgroup namespace
    began: float  # Unix times
    left: float = math.inf


@dataclass(eq=False)
class KillReporter:
    """Holds the processes of the jobs that are on the node, or have just left it, by pid."""

    bindings: Bindings
    spool: Spool
    _known: dict[int, _JobProcess] = field(default_factory=dict, init=False)
    _told: dict[int, float] = field(default_factory=dict, init=False)  # when, by the victim's pid
    _logged_at: float = field(default=0.0, init=False)

    def note_processes(self) -> None:
        now, present = time.time(), {}
        for binding, inferred in self.bindings.processes():
            for pid in filter(
                None, (binding.pid, binding.holder.key[0] if binding.holder else None)
            ):
                if (old := self._known.get(pid)) and old.left == math.inf:
                    present[pid] = replace(old, binding=binding, inferred=inferred)
                elif process := processes.look_up(pid):
                    present[pid] = _JobProcess(binding, inferred, _cgroup(pid), now - process.age_s)
        gone = [(pid, each) for pid, each in self._known.items() if pid not in present]
        for _, each in gone:
            each.left = min(each.left, now)
        recent = [(pid, each) for pid, each in gone if now - each.left < _REMEMBERED_S]
        self._known = dict(recent[-_MOST_PROCESSES:]) | present

    def tell(self, kill: Symptom) -> None:
        """Publish FTB_MPICH_RESOURCES for the victim's job, if just one job can be meant."""
        assert kill.victim
        now = time.time()
        self._told = {pid: at for pid, at in self._told.items() if now - at < 60}
        if kill.victim.pid in self._told or len(self._told) >= _TOLD_PER_MINUTE:
            return
        found = self._candidates(kill.victim, now if kill.time is None else kill.time)
        reason = escape_controls(kill.description[:500])
        if len({(each.binding.job, each.binding.attempt) for each in found}) != 1:
            if abs(now - self._logged_at) > 1:
                log.info("no job is known to have had this process: %s", reason)
                self._logged_at = now
            return
        self._told[kill.victim.pid] = now
        job, numbers = found[0].binding, {each.binding.rank for each in found}
        draft = ranks.FTB_MPICH_RESOURCES.draft(
            Note(reason=reason),
            job=job.job,
            attempt=job.attempt,
            ranks=[job.rank] if job.rank is not None and len(numbers) == 1 else [],
            owner=job.owner,
        )
        marks = {INFERRED: True} if found[0].inferred else {}
        self.spool.publish(
            replace(draft, payload=with_launches({**draft.payload, **marks}, [job.launch]))
        )

    def _candidates(self, victim: Victim, at: float) -> list[_JobProcess]:
        """Go by the pid, then by the cgroup, and by the user alone only if no cgroup is known."""
        alive = {
            pid: each
            for pid, each in self._known.items()
            if each.began - _CLOCK_ERROR_S <= at <= each.left + _REMEMBERED_S
        }
        for pid in (victim.pid, *(each.pid for each in processes.lineage(victim.pid))):
            if pid in alive:
                return [alive[pid]]
        user = None if victim.uid is None else user_name(victim.uid)
        theirs = [each for each in alive.values() if user in (None, each.binding.owner)]
        if victim.cgroup is None or not any(each.cgroup for each in theirs):
            return theirs if user else []
        cgroup = PurePosixPath(victim.cgroup)
        if same := [each for each in theirs if each.cgroup == cgroup]:
            return same
        return [each for each in theirs if each.cgroup in cgroup.parents[:-1]]


def _cgroup(pid: int) -> PurePosixPath | None:
    """Return a process's memory cgroup, as the kernel's log names it."""
    with suppress(OSError, ValueError):
        lines = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().split("\n"))
        paths = {name: line[2] for line in lines if line[2:] for name in line[1].split(",")}
        path = paths.get("memory") or paths.get("")  # version 1, and version 2
        return PurePosixPath(path) if path and "/.." not in path else None
    return None
