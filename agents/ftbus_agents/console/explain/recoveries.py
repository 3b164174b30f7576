"""Tells each recovery of an incident: what failed, how the job went on, and its cost. No I/O."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ftbus import Event
from ftbus.cli.text import span
from ftbus.events.catalog import ranks, recovery
from ftbus.events.catalog.recovery import ParkReport, RecoveryPlan, RecoveryStart
from ftbus.events.kinds import kind_of
from ftbus.incidents.cost import JUST_LEFT_S, open_periods
from ftbus.incidents.grouping import Incident
from ftbus_agents.console.phrases import counted, numbered, way_to_recover

_OUTCOMES: dict[object, str] = {
    recovery.JOB_RECOVERED: "recovered",
    recovery.RECOVERY_ABANDONED: "abandoned",
    recovery.RECOVERY_SUPERSEDED: "superseded",
}
_MOST_MOVES_SHOWN = 8


@dataclass(frozen=True, slots=True)
class RecoveryStory:
    """One generation of a job's recovery. Its fields are keys of `explain --json`."""

    job: str | None
    generation: int
    why: str  # fault, death, hang, unreachable or swap
    failure: str  # in words
    ranks: tuple[int, ...]  # those that failed
    parked: tuple[int, ...]  # the ranks whose programs kept running, with their memory
    mode: str | None  # in-place, restart or checkpoint; None if no plan was made
    fell_back: str  # why it was not in place
    standbys: dict[int, int]  # by the rank that each took
    standby_nodes: dict[int, str]  # likewise
    outcome: str  # open, recovered, abandoned or superseded
    reason: str  # for that outcome
    reached: int | None  # the count of finished steps before the failure
    first_step: int | None  # that count, once every rank had finished a step again
    steps_redone: int | None  # finished steps that were lost; None if that cannot be told
    seconds: float  # from the failure until the outcome
    chip_seconds: float


def recoveries_of(incident: Incident, log: Sequence[Event], now: float) -> list[RecoveryStory]:
    """Return the incident's recoveries in order. `log` has the bindings of their jobs."""
    openings: dict[object, tuple[Event, RecoveryStart]] = {}
    for event in incident.events:
        if start := recovery.JOB_RECOVERING.read(event):  # the first in the log is the one obeyed
            openings.setdefault((event.job, event.attempt, start.generation), (event, start))
    by_id = {event.id: event for event in incident.events}
    stories, counted_until = [], dict[str | None, float]()
    for opened, start in openings.values():
        failure = opened if start.why == "swap" else by_id.get(opened.cause or "", opened)
        began = max(failure.stored.timestamp(), counted_until.get(opened.job, 0.0))
        closing = _closing(opened, start.generation, incident)
        ended = counted_until[opened.job] = closing.stored.timestamp() if closing else now
        answers = [event for event in incident.events if event.cause == opened.id]
        seconds = max(0.0, ended - began)
        stories.append(_story(opened, start, answers, closing, seconds, _chips(opened, log)))
    return stories


def _closing(opened: Event, generation: int, incident: Incident) -> Event | None:
    """Return its end. A coordinator on a dead node closes nothing, so its successor counts too."""
    for event in incident.events:
        if event.seq > opened.seq and event.job == opened.job:
            later = recovery.JOB_RECOVERING.read(event)
            is_own = event.closes and event.key == opened.key
            if is_own or (later and later.generation > generation):
                return event
    return None


def _story(
    opened: Event,
    start: RecoveryStart,
    answers: list[Event],
    closing: Event | None,
    seconds: float,
    chips: int,
) -> RecoveryStory:
    reports: dict[int, ParkReport] = {}
    nodes: dict[int, str | None] = {}
    for event in answers:
        if report := recovery.RANK_PARKED.read(event):
            reports |= dict.fromkeys(event.ranks or (0,), report)
            nodes |= dict.fromkeys(event.ranks, event.node)
    plan = next(filter(None, map(recovery.RECOVERY_PLANNED.read, answers)), None)
    standbys = plan.standbys if plan else {}
    done = recovery.JOB_RECOVERED.read(closing) if closing else None
    first_step = done.step if done else None
    held = [each.step for each in reports.values() if each.step is not None]
    counts = held or [each.reached for each in reports.values() if each.reached is not None]
    kind = kind_of(closing) if closing else None
    return RecoveryStory(
        opened.job,
        start.generation,
        start.why,
        start.reason,
        opened.ranks,
        tuple(sorted(r for r, each in reports.items() if each.parked and each.step is not None)),
        plan.mode if plan else None,
        _why_not_in_place(plan, reports) if plan else "",
        standbys,
        {rank: node for rank, number in standbys.items() if (node := nodes.get(number))},
        _OUTCOMES.get(kind, "superseded") if kind else "open",
        str(closing.payload.get("reason") or "") if closing else "",
        max(counts, default=None),
        first_step,
        # Only `job.steps` is known to go on counting in a new process.
        max(0, max(held) - first_step + 1) if held and first_step is not None else None,
        seconds,
        seconds * chips,
    )


def _why_not_in_place(plan: RecoveryPlan, reports: dict[int, ParkReport]) -> str:
    if plan.mode == "in-place" or plan.reason:
        return plan.reason
    if asking := [rank for rank, each in reports.items() if each.needs_restart]:
        return f"{numbered('rank', asking)} could not go on in place; the job's output says why"
    staying = (each for rank, each in reports.items() if each.usable and rank not in plan.standbys)
    if plan.stalls > 1 and any(each.parked for each in staying):
        return f"it was the last try, after {plan.stalls - 1} that brought no progress"
    return "no rank had parked in job.recover"


def _chips(opened: Event, log: Sequence[Event]) -> int:
    """Count the chips that the job's ranks had at the failure. Standbys are idle anyway."""
    at = opened.stored.timestamp()
    ours = (each for each in log if (each.job, each.attempt) == (opened.job, opened.attempt))
    by_rank: dict[object, list[tuple[str | None, int]]] = {}
    for event, (_, left) in sorted(open_periods(ours, at), key=lambda each: each[0].seq):
        binding = ranks.RANK_BOUND.read(event)
        if binding and event.seq < opened.seq and left >= at - JUST_LEFT_S:
            chips = [(event.node, device) for device in binding.devices]
            by_rank[event.ranks or event.key] = [] if binding.recovers == "standby" else chips
    return len({chip for chips in by_rank.values() for chip in chips})


def recovery_sentences(story: RecoveryStory) -> Iterator[str]:
    """Tell the story, a line for each stage."""
    yield f"Recovery {story.generation} of {story.job}: {story.failure or story.why}."
    if story.parked:
        yield f"{numbered('Rank', story.parked)} parked, with the state in memory."
    if story.mode:
        why = f", since {story.fell_back}" * bool(story.fell_back)
        yield f"The plan was to {way_to_recover(story.mode)}{why}."
    for rank, number in list(story.standbys.items())[:_MOST_MOVES_SHOWN]:
        where = f" on {node}" if (node := story.standby_nodes.get(rank)) else ""
        yield f"Standby {number}{where} took rank {rank}."
    if (more := len(story.standbys) - _MOST_MOVES_SHOWN) > 0:
        yield f"Standbys took {counted(more, 'more rank')}; --json lists them."
    yield _outcome_sentence(story)
    so_far = " so far" * (story.outcome == "open")
    yield f"It cost {span(story.seconds)}{so_far}, or {story.chip_seconds:,.1f} chip-seconds."


def _outcome_sentence(story: RecoveryStory) -> str:
    if story.outcome != "recovered":
        said = {
            "open": "It is still under way",
            "abandoned": "It was given up",
            "superseded": "Another recovery took its place",
        }[story.outcome]
        return f"{said}: {story.reason}." if story.reason else f"{said}."
    if story.first_step is None:
        return "Every rank ran again. The program gives no step numbers."
    said = f"Every rank ran again, and finished step {story.first_step:,}"
    if story.steps_redone is not None:
        return f"{said}; {counted(story.steps_redone, 'finished step')} had to be redone."
    before = "" if story.reached is None else f", having reached {story.reached:,} before"
    return f"{said} by the program's own count{before}."
