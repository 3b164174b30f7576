"""Finds the GRES (generic resource) indexes of each job, and the chips that they stand for.

Only two of Slurm's outputs have the indexes. In `scontrol -d show job`, a job's name can forge any
line, another job's too. So they come from `squeue --json`, of which only a few fields are read.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ftbus import InvalidInput
from ftbus.hostlist import expand
from ftbus_agents.scheduler.backend import BackendError

JobRun = tuple[str, int]  # a job id, and its restart count
Indexes = Mapping[str, tuple[int, ...] | None]  # by node; None if Slurm gives only a count

# Such as npu:8, npu:910b:8(S:0-1), npu:910b:3(IDX:0,2-3) and npu(CNT:2).
_ENTRY = re.compile(r"([^,(]+)(?:\(([^)]*)\))?")
_INDEXES = re.compile(r"IDX:([0-9][0-9,-]*)")


def _entries(text: str, gres: str) -> Iterator[tuple[str, str]]:
    """Yield the count and the bracketed detail of each type of that GRES in a GRES list."""
    for item, detail in _ENTRY.findall(text):
        name, *rest = item.split(":")
        if name == gres:
            yield rest[-1] if rest else "", detail


def count(text: str, gres: str) -> int:
    """Return how many of that GRES a node has, from sinfo's Gres field."""
    return sum(int(number) if number.isdecimal() else 1 for number, _ in _entries(text, gres))


def indexes(text: str, gres: str) -> tuple[int, ...] | None:
    """Return a job's indexes on one node, or None if it has some that Slurm only counts."""
    found: set[int] = set()
    for number, detail in _entries(text, gres):
        if match := _INDEXES.fullmatch(detail):
            found.update(map(int, expand(f"[{match[1]}]")))
        elif number != "0":
            return None
    return tuple(sorted(found))


def read_allocations(output: str, gres: str) -> dict[JobRun, Indexes]:
    """Read the running jobs' indexes from the output of `squeue --json`.

    Other jobs are left out, because Slurm forgets the indexes as soon as a job begins to end.
    """
    try:
        report = json.loads(output, strict=False)
        if report.get("errors"):
            raise BackendError(f"squeue --json failed: {str(report['errors'])[:500]}")
        return {
            (str(job["job_id"]), int(job["restart_cnt"])): _indexes_by_node(job, gres)
            for job in report["jobs"]
            if _is_running(job)
        }
    except (ValueError, LookupError, TypeError, AttributeError, InvalidInput) as error:
        raise BackendError(f"cannot read the output of squeue --json: {error!r}") from None


def _is_running(job: Mapping[str, Any]) -> bool:
    state = job["job_state"]  # a word at first, and later a list of the state and its flags
    words = {state} if isinstance(state, str) else set(state)
    return bool(words & {"RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "SIGNALING", "RESIZING"})


def _indexes_by_node(job: Mapping[str, Any], gres: str) -> Indexes:
    """Pair a job's nodes with its `gres_detail`, which has one entry for each of them."""
    listed = (job.get("job_resources") or {}).get("nodes")
    hosts = (listed.get("list") if isinstance(listed, dict) else listed) or job["nodes"]
    nodes = expand(hosts) if hosts else []
    # An empty list means "no GRES" only if Slurm has sent the job's details, which `listed` shows.
    details = job.get("gres_detail") or ([""] * len(nodes) if listed else [])
    if len(details) != len(nodes):
        return dict.fromkeys(nodes)
    parsed = {text: indexes(text, gres) for text in set(details)}
    return {node: parsed[text] for node, text in zip(nodes, details, strict=True)}


def physical_ids(
    held: Sequence[int], gres_count: int, chips: Sequence[int]
) -> tuple[int, ...] | None:
    """Map GRES indexes to chips: index i is the node's i-th lowest physical id.

    Return None if Slurm and the agent count the chips differently. A chip or a device file is then
    missing, and any guess could blame the wrong job.
    """
    if gres_count != len(chips) or max(held, default=0) >= len(chips):
        return None
    ordered = sorted(chips)
    return tuple(ordered[index] for index in held)
