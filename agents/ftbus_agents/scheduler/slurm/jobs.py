"""Reads squeue's rows, and turns them into job attempts for the scheduler's core.

The names are those that the ranks find in their environment. A job's name is its SLURM_JOB_ID,
which is an array task's own id, or the leader's id in a heterogeneous job. An attempt's name is the
restart count.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ftbus import InvalidInput, catalog
from ftbus.exits import EVACUATED, HARDWARE_FAULT, PEER_FAILED
from ftbus.hostlist import expand
from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.core.cluster import ManagedJob
from ftbus_agents.scheduler.slurm.gres import JobRun

# The fields to ask squeue for. Users can write none of these.
FIELDS = (
    "JobID", "HetJobID", "ArrayJobID", "ArrayTaskID", "State", "RestartCnt", "BatchFlag",
    "Requeue", "UserName", "exit_code", "DerivedEC", "TimeUsed", "NodeList",
)  # fmt: skip

Phase = Literal["waiting", "held", "running", "ending", "requeued", "failed", "over"]
Seats = Mapping[str, tuple[catalog.scheduling.Seat, ...]]

_PHASES: dict[str, Phase] = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_FED", "EXPEDITING"), "waiting"),
    **dict.fromkeys(("REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"), "held"),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), "ending"),
    **dict.fromkeys(("FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL"), "failed"),
    **dict.fromkeys(("COMPLETED", "CANCELLED", "TIMEOUT", "DEADLINE"), "over"),
    **dict.fromkeys(("PREEMPTED", "REVOKED"), "over"),
}
_ABORT_STATUSES = frozenset({HARDWARE_FAULT, EVACUATED, PEER_FAILED})


@dataclass(frozen=True, slots=True)
class SlurmJob:
    """One row of squeue: a job, an array's task, or one component of a heterogeneous job.

    `phase` condenses Slurm's job states. In "ending" (COMPLETING), Slurm does not show whether the
    job has failed or was cancelled. In "requeued", the job is still leaving its nodes, though its
    restart count is already that of the next attempt. In "held", Slurm itself has requeued the job,
    and will not start it until someone releases it.
    """

    id: str
    name: str  # the SLURM_JOB_ID that its ranks see
    target: str  # the argument that selects only this job in scontrol and scancel
    state: str
    phase: Phase
    restarts: int
    owner: str
    immovable: str  # why Slurm cannot requeue it, or ""
    nodes: Sequence[str]
    doubtful: bool  # as `ManagedJob.doubtful`

    @property
    def run(self) -> JobRun:
        """The job id and restart count of the run that has, or last had, the nodes."""
        return self.id, self.restarts - (self.phase == "requeued")


def read_jobs(rows: Iterable[Sequence[str]]) -> list[SlurmJob]:
    """Parse squeue's rows, and leave out the jobs that have never run."""
    try:
        jobs = (_read_job(dict(zip(FIELDS, row, strict=True))) for row in rows)
        return [each for each in jobs if each.phase not in ("waiting", "held") or each.restarts]
    except (ValueError, InvalidInput) as error:
        raise BackendError(f"cannot read the output of squeue: {error}") from None


def _read_job(row: Mapping[str, str]) -> SlurmJob:
    job_id, state, restarts = row["JobID"], row["State"], int(row["RestartCnt"])
    phase = _PHASES.get(state, "running" if row["NodeList"] else "waiting")
    # The highest status of its steps outlives a requeue, so it may be an earlier attempt's.
    step_aborted = _exit_status(row["DerivedEC"]) in _ABORT_STATUSES
    aborted = _exit_status(row["exit_code"]) in _ABORT_STATUSES or (step_aborted and not restarts)
    # Other failures are the job's own, and a node that dies later must not bring it back.
    lost_its_nodes = state == "NODE_FAIL" or (phase == "failed" and aborted)
    placed = lost_its_nodes or phase in ("running", "ending")
    if phase == "ending" and restarts and row["TimeUsed"] == "0:00":
        phase = "requeued"  # COMPLETING hides PENDING, but a pending job has used no time
    elif state == "COMPLETED" and step_aborted:
        phase = "failed"  # its script went on after srun
    in_array = row["ArrayTaskID"].isdecimal()
    return SlurmJob(
        id=job_id,
        name=row["HetJobID"] if row["HetJobID"].isdecimal() else job_id,
        # One task has the array's own id, and that alone would mean every task.
        target=f"{row['ArrayJobID']}_{row['ArrayTaskID']}" if in_array else job_id,
        state=state,
        phase=phase,
        restarts=restarts,
        owner=row["UserName"],
        immovable=_why_not_requeueable(row),
        nodes=expand(row["NodeList"]) if placed and row["NodeList"] else (),
        doubtful=state == "COMPLETED" and not aborted,
    )


def _exit_status(text: str) -> int:
    """Return the exit status in a raw wait status, or in Slurm's STATUS:SIGNAL."""
    status, colon, _ = text.partition(":")
    return (int(status) if colon else int(status) >> 8) if status.isdecimal() else 0


def _why_not_requeueable(row: Mapping[str, str]) -> str:
    if row["BatchFlag"] == "0":
        return "Slurm cannot requeue a job of srun or salloc"
    return "it does not allow a requeue (Requeue=0)" if row["Requeue"] == "0" else ""


def group_components(jobs: Iterable[SlurmJob]) -> dict[str, list[SlurmJob]]:
    """Group the rows by job name, with the leader of a heterogeneous job first."""
    groups: dict[str, list[SlurmJob]] = {}
    for job in sorted(jobs, key=lambda job: job.id != job.name):
        groups.setdefault(job.name, []).append(job)
    return groups


def attempts(
    components: Sequence[SlurmJob], seats_of: Callable[[SlurmJob], Seats], cancel: bool
) -> Iterator[ManagedJob]:
    """Yield one job's attempts. A requeued job has two until it has left its nodes."""
    leader, phases = components[0], {component.phase for component in components}
    restarts = leader.restarts
    job = ManagedJob(leader.name, str(restarts), owner=leader.owner, immovable=leader.immovable)

    def seats(*wanted: Phase) -> Seats:
        """Merge the components' chips. If one's are unknown on a node, so are the job's."""
        merged: dict[str, tuple[catalog.scheduling.Seat, ...]] = {}
        for component in components:
            for node, more in seats_of(component).items() if component.phase in wanted else ():
                known = more and merged.get(node) != ()
                merged[node] = (*merged.get(node, ()), *more) if known else ()
        return merged

    def placed(*wanted: Phase) -> ManagedJob:
        chips = seats(*wanted)
        nodes = frozenset(
            node for each in components if each.phase in wanted for node in each.nodes
        )
        return replace(job, seats=chips, chipless=nodes.difference(chips))

    if "requeued" in phases:
        yield replace(placed("requeued"), attempt=str(restarts - 1), state="leaving")
    if phases & {"running", "ending"}:
        running = placed("running", "ending")
        yield replace(running, cancel=cancel and bool(job.immovable), frees_chips="lend")
    elif leader.phase in ("waiting", "requeued"):
        yield replace(job, state="waiting")
    elif leader.phase == "held":  # the last attempt has not moved until the next one can start
        yield replace(job, attempt=str(restarts - 1), state="failed")
    elif leader.phase == "failed":
        nodes = dict.fromkeys((node for component in components for node in component.nodes), ())
        yield replace(job, state="failed", seats=nodes, doubtful=leader.doubtful)


def is_expedited(output: str, job_id: str) -> bool:
    """Whether the output of `squeue --json` shows that the job has --requeue=expedite."""
    try:
        listed = json.loads(output, strict=False)["jobs"]
        return any(
            str(job["job_id"]) == job_id and "EXPEDITED_REQUEUE" in job["flags"] for job in listed
        )
    except (ValueError, LookupError, TypeError) as error:
        raise BackendError(f"cannot read the output of squeue --json: {error!r}") from None
