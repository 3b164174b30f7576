"""Jobs as squeue shows them, turned into attempts under the names that their ranks find.

A job's name is its SLURM_JOB_ID: an array task's own id, or the leader's in a heterogeneous job.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ftbus import InvalidInput, catalog
from ftbus.hostlist import expand
from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.core.cluster import Job
from ftbus_agents.scheduler.slurm.gres import Run

# Users can write none of these.
FIELDS = (
    "JobID", "HetJobID", "ArrayJobID", "ArrayTaskID", "State", "RestartCnt", "BatchFlag",
    "Requeue", "UserName", "exit_code", "DerivedEC", "TimeUsed", "NodeList",
)  # fmt: skip

Phase = Literal["waiting", "running", "ending", "requeued", "failed", "over"]
Seats = Mapping[str, tuple[catalog.scheduling.Seat, ...]]

_PHASES: dict[str, Phase] = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED"), "waiting"),
    **dict.fromkeys(("SPECIAL_EXIT", "RESV_DEL_HOLD"), "waiting"),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), "ending"),
    **dict.fromkeys(("FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL"), "failed"),
    **dict.fromkeys(("COMPLETED", "CANCELLED", "TIMEOUT", "DEADLINE"), "over"),
    **dict.fromkeys(("PREEMPTED", "REVOKED"), "over"),
}
_ABORTS = frozenset({75, 76, 77})  # the exit statuses with which `ftbus run` ends a rank


@dataclass(frozen=True, slots=True)
class Record:
    """A job, an array's task, or one component of a heterogeneous job.

    "ending" hides whether it has failed or was cancelled. "requeued" is still leaving its nodes,
    though its restart count is already that of the next attempt.
    """

    id: str
    name: str
    target: str  # what names it alone to scontrol and scancel
    phase: Phase
    restarts: int
    owner: str
    immovable: str
    nodes: Sequence[str]
    doubtful: bool  # as `Job.doubtful`

    @property
    def run(self) -> Run:
        """The run that has, or last had, its nodes."""
        return self.id, self.restarts - (self.phase == "requeued")


def read_records(rows: Iterable[Sequence[str]]) -> list[Record]:
    """Leaves out jobs that have never run."""
    try:
        records = (_record(dict(zip(FIELDS, row, strict=True))) for row in rows)
        return [each for each in records if each.phase != "waiting" or each.restarts]
    except (ValueError, InvalidInput) as error:
        raise BackendError(f"cannot read the output of squeue: {error}") from None


def _record(row: Mapping[str, str]) -> Record:
    job_id, state, restarts = row["JobID"], row["State"], int(row["RestartCnt"])
    phase = _PHASES.get(state, "running" if row["NodeList"] else "waiting")
    # The highest status of its steps outlives a requeue, so it may be an earlier attempt's.
    step_aborted = _exit_status(row["DerivedEC"]) in _ABORTS
    aborted = _exit_status(row["exit_code"]) in _ABORTS or (step_aborted and not restarts)
    # Other failures are the job's own, and a node that dies later must not bring it back.
    lost_its_nodes = state == "NODE_FAIL" or (phase == "failed" and aborted)
    placed = lost_its_nodes or phase in ("running", "ending")
    if phase == "ending" and restarts and row["TimeUsed"] == "0:00":
        phase = "requeued"  # COMPLETING hides PENDING, but a pending job has used no time
    elif state == "COMPLETED" and step_aborted:
        phase = "failed"  # its script went on after srun
    in_array = row["ArrayTaskID"].isdecimal()
    return Record(
        id=job_id,
        name=row["HetJobID"] if row["HetJobID"].isdecimal() else job_id,
        # One task has the array's own id, and that alone would mean every task.
        target=f"{row['ArrayJobID']}_{row['ArrayTaskID']}" if in_array else job_id,
        phase=phase,
        restarts=restarts,
        owner=row["UserName"],
        immovable=_immovable(row),
        nodes=expand(row["NodeList"]) if placed and row["NodeList"] else (),
        doubtful=state == "COMPLETED" and not aborted,
    )


def _exit_status(text: str) -> int:
    """From a wait status, or from STATUS:SIGNAL."""
    status, colon, _ = text.partition(":")
    return (int(status) if colon else int(status) >> 8) if status.isdecimal() else 0


def _immovable(row: Mapping[str, str]) -> str:
    if row["BatchFlag"] == "0":
        return "Slurm cannot requeue a job of srun or salloc"
    return "it does not allow a requeue (Requeue=0)" if row["Requeue"] == "0" else ""


def by_job(records: Iterable[Record]) -> dict[str, list[Record]]:
    """Each job's components, the leader first."""
    jobs: dict[str, list[Record]] = {}
    for record in sorted(records, key=lambda record: record.id != record.name):
        jobs.setdefault(record.name, []).append(record)
    return jobs


def attempts(
    parts: Sequence[Record], seats_of: Callable[[Record], Seats], cancel: bool
) -> Iterator[Job]:
    """One job's attempts: two while it leaves its nodes for the queue."""
    leader, phases = parts[0], {part.phase for part in parts}
    job = Job(leader.name, str(leader.restarts), owner=leader.owner, immovable=leader.immovable)

    def seats(*wanted: Phase) -> Seats:
        merged: dict[str, tuple[catalog.scheduling.Seat, ...]] = {}
        for part in parts:
            for node, more in seats_of(part).items() if part.phase in wanted else ():
                known = more and merged.get(node) != ()
                merged[node] = (*merged.get(node, ()), *more) if known else ()
        return merged

    if "requeued" in phases:
        yield replace(
            job, attempt=str(leader.restarts - 1), state="leaving", seats=seats("requeued")
        )
    if phases & {"running", "ending"}:
        yield replace(job, seats=seats("running", "ending"), cancel=cancel and bool(job.immovable))
    elif leader.phase in ("waiting", "requeued"):
        yield replace(job, state="waiting")
    elif leader.phase == "failed":
        nodes = dict.fromkeys((node for part in parts for node in part.nodes), ())
        yield replace(job, state="failed", seats=nodes, doubtful=leader.doubtful)
