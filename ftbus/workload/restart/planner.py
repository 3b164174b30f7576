"""What the coordinator of a recovery decides, from the ranks' reports. It does no I/O.

It takes the first rung that the job can stand on: in place, a warm restart, or today's ending. The
job never shrinks, since that would change its result.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from ftbus.events.catalog.recovery import ParkReport, RecoveryEnd, RecoveryPlan, RecoveryStart
from ftbus.workload import rules

PARK_S = 10.0  # a program that has not parked by then is killed
STEP_END_S = 60.0  # how much longer it has when it is to finish its step first
CLEAR_S = 2.0  # how long a fault may take to clear, or a standby to report
SILENT_S = 30.0  # a wrapper that has not reported by then is lost: it has had time to kill, too
_UNBOUND_S = 1.0  # for a rank's last report to follow the end of its binding
_MOST_MOVES = 512  # what a plan has room for


class BoundWrapper(NamedTuple):
    """What RANK_BOUND says of a process of the job."""

    rank: int
    recovers: bool
    reachable: bool  # its node's agent is not silent


class RecoveryPlanner:
    """Gathers the reports of one generation, and makes its plan.

    `named` are the ranks that JOB_RECOVERING names, and `settled` says that the recovery before
    this one had succeeded.
    """

    def __init__(
        self,
        recovery: RecoveryStart,
        named: Collection[int],
        size: int,
        last_plan: RecoveryPlan | None,
        settled: bool,
        most_stalls: int,
    ) -> None:
        self._recovery, self._named, self._size = recovery, frozenset(named), size
        self._last_plan, self._settled, self._most_stalls = last_plan, settled, most_stalls
        self._reports: dict[int, ParkReport] = {}  # of ranks and standbys
        self._nodes: dict[int, str | None] = {}
        self._unreported = set(range(size))
        self._refusal: str | None = None
        self._unbound: set[int] = set()
        self._unreachable: set[int] = set()
        self._reachable: set[int] | None = None  # None until the bindings have been seen
        self._lost_since: float | None = None  # since when `lost_since` has found any
        self._short_since: float | None = None  # when it was first found to lack standbys

    def hear(self, rank: int, node: str | None, report: ParkReport) -> None:
        self._reports[rank], self._nodes[rank] = report, node
        self._unreported.discard(rank)
        if report.refusal is not None and rank < self._size:
            self._refusal = f"rank {rank} takes no part: {report.refusal}"

    def see_bindings(self, bound: Iterable[BoundWrapper]) -> None:
        """Take all the job's bindings. They are needed only if some rank does not report."""
        wrappers = list(bound)
        ranks = {each.rank for each in wrappers}
        self._reachable = {each.rank for each in wrappers if each.reachable}
        self._unbound = set(range(self._size)) - ranks
        self._unreachable = ranks - self._reachable
        recovering = {each.rank for each in wrappers if each.recovers}
        if plain := {rank for rank in ranks - recovering if rank < self._size}:
            self._refusal = f"rank {min(plain)} does not run under `ftbus run --recover`"

    def lost_since(
        self, plan: RecoveryPlan, resumed: Collection[int], waited_s: float
    ) -> list[int]:
        """List the ranks that will never follow the plan, since they were lost after they reported.

        Nothing else may show that: their peers only wait for them at the rendezvous.
        """
        if (reachable := self._reachable) is None:
            return []
        awaited = (rank for rank in range(self._size) if rank not in resumed)
        lost = [r for r in awaited if r not in reachable and plan.standbys.get(r) not in reachable]
        self._lost_since = (self._lost_since or waited_s) if lost else None
        return lost if waited_s >= (self._lost_since or waited_s) + _UNBOUND_S else []

    def decide(self, waited_s: float, dead: set[int]) -> RecoveryPlan | RecoveryEnd | None:
        """Return the plan, or why there is none, or None if it is too early to say.

        `dead` are the ranks that have been reported dead or unreachable.
        """
        if self._refusal:
            return self._abandon(self._refusal)
        if waited_s >= _UNBOUND_S and (absent := self._unbound & self._unreported - dead):
            return self._abandon(f"rank {min(absent)} has finished, or has not begun")
        lost = (self._unbound & dead) | self._unreachable
        overdue = waited_s >= SILENT_S + STEP_END_S * (self._recovery.why == "swap")
        if not (overdue or self._unreported <= lost):
            return None
        lost |= self._unreported
        staying = {r: each for r, each in self._reports.items() if r < self._size and each.usable}
        staying = {rank: each for rank, each in staying.items() if rank not in lost}
        return self._plan(staying, waited_s)

    def _plan(
        self, staying: dict[int, ParkReport], waited_s: float
    ) -> RecoveryPlan | RecoveryEnd | None:
        reached, stalls = self._progress(staying.values())
        if stalls > self._most_stalls:
            return self._abandon(
                f"no progress since recovery {self._recovery.generation - stalls + 1}"
            )
        vacant = sorted(set(range(self._size)) - staying.keys())
        leaving = self._named & staying.keys() if self._recovery.why == "swap" else set()
        standbys = self._standbys([*vacant, *leaving])
        if len(standbys) < len(vacant) + len(leaving):
            self._short_since = waited_s if self._short_since is None else self._short_since
            if waited_s < self._short_since + CLEAR_S:
                return None
            if len(standbys) < len(vacant):
                return self._plan_checkpoint(staying, vacant)
            leaving = set()
        if all(each.step is None for rank, each in staying.items() if rank not in leaving):
            leaving = set()  # nobody would be left to give the state
        moves = dict(zip([*vacant, *sorted(leaving)], standbys, strict=False))
        members = [each for rank, each in staying.items() if rank not in moves]
        # The last try starts from nothing, in case the state in memory is what fails.
        last_try = 1 < stalls == self._most_stalls and self._recovery.why != "swap"
        in_place = any(each.parked for each in members) and not last_try
        in_place &= not any(each.needs_restart for each in self._reports.values())
        first = self._reports[moves.get(0, 0)]
        steps = [each.step for each in members if each.step is not None]
        return RecoveryPlan(
            generation=self._recovery.generation,
            mode="in-place" if in_place else "restart",
            step=max(steps) if in_place and steps else None,
            standbys=moves,
            nodes={r: node for r, each in moves.items() if (node := self._nodes[each])},
            host=first.host,
            port=first.port,
            reached=reached,
            stalls=stalls,
        )

    def _progress(self, staying: Iterable[ParkReport]) -> tuple[int | None, int]:
        """Return the highest step ever reported, and the recoveries since that last rose.

        Making steps is not enough: a bug at step 1,000 lets every run make those from its
        checkpoint up to there.
        """
        last, recovery = self._last_plan, self._recovery
        before = last.reached if last else None
        steps = [*(each.step for each in staying), *(r.reached for r in self._reports.values())]
        reached = max((each for each in (before, *steps) if each is not None), default=None)
        counts = int(recovery.why != "swap")
        if (
            last is None
            or reached != before
            or (self._settled and not recovery.job_can_cause and counts)
        ):
            return reached, counts
        return reached, last.stalls + recovery.generation - last.generation - 1 + counts

    def _standbys(self, ranks: Collection[int]) -> list[int]:
        """List the usable standbys. Those beside these ranks come last: a reset may take them."""
        troubled = {self._nodes.get(rank) for rank in ranks}
        usable = (
            rank for rank, each in self._reports.items() if rank >= self._size and each.usable
        )
        usable = (rank for rank in usable if rank not in self._unreachable)
        return sorted(usable, key=lambda rank: (self._nodes[rank] in troubled, rank))[:_MOST_MOVES]

    def _plan_checkpoint(
        self, staying: dict[int, ParkReport], vacant: list[int]
    ) -> RecoveryPlan | RecoveryEnd:
        reason = f"no standby is left for {rules.name_ranks(vacant)}"
        steps = {r: each.step for r, each in staying.items() if each.can_save and each.step}
        if not steps:
            return self._abandon(reason)
        saver = min(steps, key=lambda rank: (-steps[rank], rank))
        generation, step = self._recovery.generation, steps[saver]
        return RecoveryPlan(
            reason=reason, generation=generation, mode="checkpoint", step=step, saver=saver
        )

    def _abandon(self, reason: str) -> RecoveryEnd:
        return RecoveryEnd(reason=reason, generation=self._recovery.generation)
