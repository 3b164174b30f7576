"""How nodes, chips and events look in `top`. Each state has a sign as well as a colour."""

from dataclasses import dataclass

from rich.text import Text

from ftbus import Event, Severity, catalog
from ftbus.cli.output import SEVERITY_STYLES, plain
from ftbus_agents.console.phrases import payload_of, phrase, whom
from ftbus_agents.console.summary import NodeView
from ftbus_agents.fleet.state import NodeState

npu = catalog.npu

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
    chip: catalog.npu.Chip
    state: str
    notes: list[str]


def chip_views(node: NodeState, view: NodeView) -> list[ChipView]:
    chips = node.inventory.chips if node.inventory else ()
    facts: dict[int, list[tuple[str, str]]] = {chip.device: [] for chip in chips}

    def note(device: int, state: str, text: str) -> None:
        facts.get(device, []).append((state, text))

    for each in node.all(npu.NPU_FAULT):
        severity = each.payload.level.severity
        state = "free" if severity is Severity.INFO else severity
        note(each.payload.device, state, f"{each.payload.code} {each.payload.level}")
    for allocation in node.all(catalog.scheduling.CHIPS_ALLOCATED):
        for seat in allocation.payload.seats:
            ranks = () if seat.rank is None else (seat.rank,)
            note(seat.device, "used", whom(allocation.event.job, ranks))
    for bound in node.all(catalog.ranks.RANK_BOUND):
        for device in bound.payload.devices:
            note(device, "used", whom(bound.event.job, bound.event.ranks))
    for hold in (each for each in view.summary.holds if each.kind != "fault"):
        for device in facts if hold.devices is None else hold.devices:
            note(device, _STATES_OF_HOLDS.get(hold.kind, "held"), f"{hold.kind}: {hold.reason}")
    return [
        ChipView(
            chip,
            _worst([state for state, _ in facts[chip.device]], lost=node.lost),
            list(dict.fromkeys(text for _, text in facts[chip.device])),
        )
        for chip in chips
    ]


def _worst(states: list[str], *, lost: bool) -> str:
    """What a silent agent last said may no longer be so."""
    return "unknown" if lost else min(states, key=list(SIGNS).index, default="free")


def sign(state: str) -> Text:
    return Text(*SIGNS[state])


def node_state(chips: list[ChipView]) -> str:
    """A hold outranks use here, or a node with one job would hide it."""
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
    """Narrower than `monitor`'s, for 80 columns."""
    parts = [
        plain(f"{event.stored.astimezone():%H:%M:%S}", "dim"),
        plain(f"{event.severity:<7}", SEVERITY_STYLES[event.severity]),
        plain(event.name, "bold"),
        plain(event.node or ""),
        plain(f"[{whom(event.job, event.ranks)}]" if event.job else "", "cyan"),
        plain(phrase(event, payload_of(event))),
    ]
    return Text(" ").join(filter(None, parts))
