"""Says why an attempt failed. Most of its ranks only followed another, with exit status 77."""

from typing import NamedTuple

from ftbus import Event, catalog
from ftbus.exits import PEER_FAILED
from ftbus.hostlist import ranges
from ftbus_agents.scheduler.builtin.jobs import OrderedRanks
from ftbus_agents.scheduler.core.history import AttemptRecord

_HUNG = catalog.ranks.RANKS_HUNG
_ABORTED = catalog.ranks.FTB_MPI_PROCS_ABORTED
_VERBS = {_ABORTED.name: "aborted", catalog.ranks.FTB_MPI_PROCS_DEAD.name: "died"}
_RANKS_SHOWN = 8
_REASON_CHARS = 500
_LAUNCHER_EXIT_S = 60.0  # torchrun gives its other ranks 30 s before it exits


class FirstCause(NamedTuple):
    """What began an attempt's end, with the rank whose log shows it, and that rank's status."""

    reason: str
    rank: int
    status: int


def judge_failure(ranks: OrderedRanks, record: AttemptRecord) -> FirstCause:
    """Judge by the first failure that a rank reported, or else by the exit statuses alone."""
    failed = {rank: status for rank, status in ranks.statuses.items() if status}
    rank = min(failed, key=lambda at: (_was_stopped(ranks, at), failed[at] == PEER_FAILED))
    report = record.first_failure
    if report and _ABORTED.matches(report) and any(_was_stopped(ranks, at) for at in report.ranks):
        report = None  # it only answered the scheduler's SIGTERM
    if report is None:
        return FirstCause(f"rank {rank} exited with status {failed[rank]}", rank, failed[rank])
    rank = next((each for each in report.ranks if each in failed), rank)
    if _HUNG.matches(report) or failed[rank] == PEER_FAILED or rank not in report.ranks:
        return FirstCause(_describe(report), rank, failed[rank])
    reason = f"rank {rank} exited with status {failed[rank]}"
    inner = record.launcher_failure
    if inner and (report.stored - inner.stored).total_seconds() < _LAUNCHER_EXIT_S:
        reason += f"; under its launcher, {_describe(inner)}"
    elif (stated := _stated_reason(report)) not in ("", f"exit status {failed[rank]}"):
        reason += f": {stated}"
    return FirstCause(reason, rank, failed[rank])


def _was_stopped(ranks: OrderedRanks, rank: int) -> bool:
    """Whether the scheduler's own signal ended the rank."""
    stopped = (number for order in ranks.orders.values() for number in order.payload.stop)
    ordered = rank in map(ranks.rank_of, stopped)
    return ordered and ranks.statuses.get(rank) in (128 + 9, 128 + 15)


def _describe(report: Event) -> str:
    shown, more = sorted(report.ranks)[:_RANKS_SHOWN], len(report.ranks) - _RANKS_SHOWN
    who = f"rank{'s' * (len(shown) > 1)} {ranges(shown)}" + f" and {more} more" * (more > 0)
    if _HUNG.matches(report):
        what = f"a hang in {who}" if report.ranks else "a hang"
    else:
        verb = _VERBS.get(report.name.upper(), "cannot be reached")
        what = f"{who if report.ranks else 'the job'} {verb}"
    return ": ".join(filter(None, (what, _stated_reason(report))))


def _stated_reason(report: Event) -> str:
    return str(report.payload.get("reason") or "")[:_REASON_CHARS]
