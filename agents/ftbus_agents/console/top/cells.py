"""How nodes, chips and events look in `top`. Each state has a sign as well as a colour."""

from collections.abc import Iterable
from dataclasses import dataclass

from rich.text import Text

from ftbus import Event, Severity, catalog
from ftbus.cli.output import SEVERITY_STYLES, plain
from ftbus_agents.console.phrases import describe, graded_code, job_and_ranks, job_tag
from ftbus_agents.console.summary import NodeOverview
from ftbus_agents.fleet.silences import silence_over
from ftbus_agents.fleet.state import NodeState

SIGNS = {
    "fatal": ("F", "bold white on red"),
    "error": ("E", "bold red"),
    "isolated": ("I", "bold magenta"),
    "unknown": ("?", "bold magenta"),
    "resetting": ("R", "bold cyan"),
    "warning": ("w", "yellow"),
    "used": ("#", "green"),
    "held": ("h", "yellow"),
    "free": (".", "green"),
}  # worst first
LEGEND = "F fatal E error w warn I isolated ? unknown R reset h held # used . free"
_STATES_OF_HOLDS = {
    "isolation": "isolated", "agent": "unknown", "probe": "unknown", "reset": "resetting",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class ChipView:
    """A chip with its worst state, which is a key of `SIGNS`, and notes on all that is on it."""

    chip: catalog.npu.Chip
    state: str
    notes: list[str]


def chip_views(node: NodeState, view: NodeOverview) -> list[ChipView]:
    chips = node.inventory.chips if node.inventory else ()
    # For each chip: every state that it is in, with the words that say why.
    facts: dict[int, list[tuple[str, str]]] = {chip.device: [] for chip in chips}

    def note(devices: Iterable[int] | None, state: str, text: str) -> None:
        for device in facts if devices is None else devices:
            facts.get(device, []).append((state, text))

    # Problems with no code, which are failed probes and isolations, come below with the holds.
    for problem in (each for each in node.problems if each.code):
        severity = problem.level.severity if problem.level else problem.event.severity
        if problem.node_fault:
            severity = (problem if problem.in_outage else problem.node_fault).impact.severity
        state = "free" if severity is Severity.INFO else severity
        text = graded_code(problem) + f" on {problem.chip}" * bool(problem.node_fault)
        text += " (silenced)" * bool(silence_over(problem.event, node.silences))
        note(None if problem.device is None else [problem.device], state, text)
    for devices, job, ranks in node.chip_users():
        note(devices, "used", job_and_ranks(job, ranks))
    for hold in (each for each in view.summary.holds if each.kind != "fault"):
        note(hold.devices, _STATES_OF_HOLDS.get(hold.kind, "held"), f"{hold.kind}: {hold.reason}")
    return [_chip_view(chip, facts[chip.device], lost=node.lost) for chip in chips]


def _chip_view(chip: catalog.npu.Chip, facts: list[tuple[str, str]], *, lost: bool) -> ChipView:
    notes = list(dict.fromkeys(text for _, text in facts))
    return ChipView(chip, _worst([state for state, _ in facts], lost=lost), notes)


def _worst(states: list[str], *, lost: bool) -> str:
    """Return the worst state, or "unknown" if the agent is silent and they may all be stale."""
    return "unknown" if lost else min(states, key=list(SIGNS).index, default="free")


def sign(state: str) -> Text:
    return Text(*SIGNS[state])


def node_state(chips: list[ChipView]) -> str:
    """Return one state for a whole node. A hold outranks use, or one job would hide it."""
    states = [each.state for each in chips]
    worst = _worst(states, lost=not chips)
    return "held" if worst == "used" and "held" in states else worst


def node_cell(name: str, chips: list[ChipView], name_width: int) -> Text:
    label = plain(name)
    label.truncate(name_width, overflow="ellipsis", pad=True)
    return Text.assemble(label, " ", *([sign(each.state) for each in chips] or [sign("unknown")]))


def chip_line(view: ChipView) -> Text:
    model = view.chip.model or view.chip.family
    told = f" chip {view.chip.device:<2} {model} {view.state:<9} {'; '.join(view.notes)}"
    return Text.assemble(sign(view.state), plain(told))


def brief_event_line(event: Event) -> Text:
    """Return an event's line, shorter than `ftbus monitor`'s so that it fits 80 columns."""
    parts = [
        plain(f"{event.stored.astimezone():%H:%M:%S}", "dim"),
        plain(f"{event.severity:<7}", SEVERITY_STYLES[event.severity]),
        plain(event.name, "bold"),
        plain(event.node or ""),
        job_tag(event.job, event.ranks),
        plain(describe(event)),
    ]
    return Text(" ").join(filter(None, parts))
