"""The source `links`, which asks hccn_tool about the chips' ports, and DCMI about HCCS.

Each question to hccn_tool is a process. So a round reads only whether each chip's links are up,
and a share of the details: flaps, counters and optics. A chip's own codes tell of a dead link
within seconds, and this source is for what they miss.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ftbus import codes
from ftbus.backoff import Backoff
from ftbus.events.catalog.npu import Chip
from ftbus_agents.host.links import output
from ftbus_agents.host.links.history import ChipLink, LinkHistory, optics
from ftbus_agents.host.links.saved import scan_hccn
from ftbus_agents.host.programs import run_program
from ftbus_agents.host.source import (
    CannotRead,
    HostReport,
    HostSource,
    HostView,
    Symptom,
    SymptomKind,
)
from ftbus_agents.host.values import Duration, SettingsTable
from ftbus_agents.npu.driver.hccn import INSTALLED, find_tool, parse_ports
from ftbus_agents.npu.driver.interface import DriverError

ROUNDS_BETWEEN_DETAILS = 5
DETAILS_PER_ROUND = 16
TOOL_TIMEOUT_S = 10.0
_DRIVER_TIMEOUT_S = 60.0
_LONGEST_SKIP_S = 3600
_FAMILIES = ("910", "910B", "910A3", "950")
_ROCE_DETAILS = ("-link_stat", "-stat", "-optical", "-net_health")
# While a chip has one of these, its policy decides what follows from a dead link.
_LINK_DOWN_CODES = {codes.LINK_DOWN, codes.UB_PORT_DOWN, codes.UBOE_PORT_DOWN}

_Detail = tuple[Chip, ChipLink, str]  # with an option of hccn_tool


class LinkSettings(SettingsTable):
    """The table [links] of a health file."""

    every: Duration = 120.0


class _LinkNote(msgspec.Struct):
    """What the source saves across restarts and reboots."""

    best: dict[str, int] = {}  # as in LinkHistory
    states: dict[str, list[Symptom]] = {}  # as last read, by the question


class LinkSource(HostSource[LinkSettings]):
    """Spreads its questions over the rounds. It keeps each one's last answer and round."""

    name = "links"
    settings_type = LinkSettings
    rules_file = Path(__file__).with_name("rules.toml")
    scan_forms = ("hccn",)
    timeout_s = 600.0

    def __init__(
        self, host: HostView, settings: LinkSettings, note: Any = None, rebooted: bool = False
    ) -> None:
        super().__init__(host, settings, note, rebooted)
        self.every_s = settings.every
        saved = msgspec.convert(note or {}, _LinkNote)
        self._history, self._states = LinkHistory(saved.best), saved.states
        self._round = 0
        self._asked_in: dict[str, int] = {}  # the round, by the question
        self._errors: dict[str, str] = {}  # by the question
        self._hung: dict[int, Backoff] = {}  # the chips on which hccn_tool has timed out
        self._details: list[_Detail] = []  # those of the links that are up in this round

    def why_absent(self) -> str | None:
        if not find_tool():
            return f"there is no hccn_tool on PATH, and no {INSTALLED}"
        if not (chips := self.host.chips()):
            return "the driver has listed no chips"
        if not any(chip.family in _FAMILIES for chip in chips):
            return "these chips have no links of their own"
        return None

    def read(self) -> HostReport:
        self._round += 1
        self._details = []
        active = self._active_codes()
        listed = [chip for chip in self.host.chips() if chip.family in _FAMILIES]
        chips = [chip for chip in listed if self._may_ask(chip) and chip.device in active]
        self._history.forget_counters({c.device for c in listed} - {c.device for c in chips})
        fresh: list[Symptom] = []
        for chip in chips:
            has_own_code = not _LINK_DOWN_CODES.isdisjoint(active[chip.device])
            fresh += self._ask(chip, f"chip{chip.device}", partial(self._links, chip, has_own_code))
        for chip, link, option in self._details_due():
            fresh += self._ask(
                chip, _question(link, option), partial(self._detail, chip, link, option)
            )
        with_hccs = [chip.device for chip in listed if _has_hccs(chip)]
        # A chip that is away takes down the far ends of its links, which is no fault of theirs.
        if len(chips) == len(listed) and not self.host.resetting():
            fresh += self._hccs(with_hccs)
        else:
            self._history.forget_counters(with_hccs, "hccs")
        if listed:
            self._forget_all_but({f"chip{chip.device}" for chip in listed})
        remembered = (replace(each, count=0) for found in self._states.values() for each in found)
        note = msgspec.to_builtins(_LinkNote(self._history.best, self._states))
        return HostReport([*fresh, *remembered], dict(self._errors), note=note)

    def _active_codes(self) -> Mapping[int, frozenset[int]]:
        """Return the codes of each chip that answers its driver."""
        return self.host.ask_driver(lambda monitor: monitor.active_codes(), _DRIVER_TIMEOUT_S)

    def _may_ask(self, chip: Chip) -> bool:
        resetting = self.host.resetting()
        # A reset also takes down the far ends of a chip's UB links, which are on its neighbours.
        return not (chip.device in resetting or (resetting and chip.family == "950"))

    def _ask(
        self, chip: Chip, question: str, ask: Callable[[], Iterable[Symptom]]
    ) -> list[Symptom]:
        hung = self._hung.get(chip.device)
        if not self._may_ask(chip) or (hung and not hung.is_due(time.monotonic())):
            return []
        self._asked_in[question] = self._round
        try:
            symptoms = list(ask())
        except CannotRead as error:
            if self._may_ask(chip):
                self._errors[question] = str(error)
            return []
        return self._answered(question, symptoms) if self._may_ask(chip) else []

    def _answered(self, question: str, symptoms: list[Symptom]) -> list[Symptom]:
        self._errors.pop(question, None)
        self._states.pop(question, None)
        if states := [each for each in symptoms if each.kind is SymptomKind.HOLDS]:
            self._states[question] = states
        return symptoms

    def _links(self, chip: Chip, has_own_code: bool) -> Iterator[Symptom]:
        """Read which of the chip's links are up, and list their details for this round."""
        for link, is_up, options in self._ports(chip):
            if chip.family == "950":
                yield from self._history.returns(link, is_up)
            symptoms = list(self._history.link_state(link, is_up))
            yield from () if has_own_code else symptoms
            for option in options:
                if is_up:
                    self._details.append((chip, link, option))
                else:  # a dead link is one fault, whatever else it causes
                    self._answered(_question(link, option), [])

    def _ports(self, chip: Chip) -> list[tuple[ChipLink, bool, tuple[str, ...]]]:
        if chip.family != "950":
            text = self._run(chip, "-i", chip.device, "-link", "-g")
            if (is_up := output.parse_link(text)) is not None:
                return [(ChipLink(chip.device), is_up, _ROCE_DETAILS)]
        elif ports := parse_ports(text := self._run(chip, "-g", "-dev_info", "-i", chip.logic_id)):
            return [
                (
                    ChipLink.of_950(chip.device, port.die, port.port),
                    port.is_up,
                    ("-stat", "-optical") if port.is_optical else ("-stat",),
                )
                for port in ports
            ]
        if any(
            key.startswith(f"chip{chip.device}/") and "hccs" not in key
            for key in self._history.best
        ):
            raise CannotRead(f"hccn_tool gave no link status, but: {text.strip()[:100]!r}")
        return []  # a card may have no port

    def _details_due(self) -> list[_Detail]:
        """Return the details that have waited longest. One that shows trouble is always due."""

        def due(detail: _Detail) -> int:
            question = _question(*detail[1:])
            wait = 1 if question in self._states else ROUNDS_BETWEEN_DETAILS
            return self._asked_in.get(question, -ROUNDS_BETWEEN_DETAILS) + wait

        waiting = [each for each in self._details if due(each) <= self._round]
        return sorted(waiting, key=due)[:DETAILS_PER_ROUND]

    def _detail(self, chip: Chip, link: ChipLink, option: str) -> Iterable[Symptom]:
        if chip.family == "950":
            die, _, port = link.port[1:].partition("p")
            text = self._run(chip, "-g", option, "-i", chip.logic_id, "-u", die, "-p", port)
        else:
            text = self._run(chip, "-i", chip.device, option, "-g")
        if option == "-stat":
            return self._history.errors(link, output.parse_counters(text))
        if option == "-optical":
            return optics(link, output.optics_trouble(text))
        if option == "-link_stat" and (statistics := output.parse_link_statistics(text)):
            return self._history.flaps(link, statistics)
        status = output.parse_net_health(text)
        return self._history.net_health(link, status) if status else ()

    def _run(self, chip: Chip, *words: object) -> str:
        """Return hccn_tool's output, which is empty for a question that the product lacks."""
        command = [find_tool() or INSTALLED, *map(str, words)]
        result = run_program(command, TOOL_TIMEOUT_S, max_bytes=2**16)
        name = " ".join(["hccn_tool", *command[1:]])
        if result.status is None:
            retry = Backoff(2 * self.every_s, _LONGEST_SKIP_S)  # it may be stuck in the kernel
            self._hung.setdefault(chip.device, retry).failed(time.monotonic())
            raise CannotRead(f"{name} did not answer in {TOOL_TIMEOUT_S:g} s")
        if result.status == 0:
            return result.stdout
        if "not support" in (said := (result.stdout + result.stderr).strip()).lower():
            return ""
        raise CannotRead(f"{name} ended with status {result.status}: {said[:100]}")

    def _hccs(self, devices: list[int]) -> Iterator[Symptom]:
        is_troubled = any(f"chip{device} hccs" in self._states for device in devices)
        wait = 1 if is_troubled else ROUNDS_BETWEEN_DETAILS
        if not devices or self._round < self._asked_in.get("hccs", -wait) + wait:
            return
        self._asked_in["hccs"] = self._round
        try:
            readings = self.host.ask_driver(lambda m: m.hccs_ports(devices), _DRIVER_TIMEOUT_S)
        except CannotRead as error:
            readings = dict.fromkeys(devices, DriverError("hccs_ports", str(error)))
        for device, ports in () if self.host.resetting() else readings.items():
            if isinstance(ports, DriverError):
                self._errors[f"chip{device} hccs"] = str(ports)
            else:
                yield from self._answered(
                    f"chip{device} hccs", [*self._history.hccs(device, ports)]
                )

    def _forget_all_but(self, chips: Collection[str]) -> None:
        for by_question in (self._states, self._errors):
            for question in [each for each in by_question if each.split()[0] not in chips]:
                del by_question[question]

    def pardon(self, faults: Collection[tuple[str, str]]) -> None:
        for code, component in faults:
            if code in ("link/down", "link/unreachable", "link/hccs-narrow", "link/hccs-down"):
                self._history.best.pop(component, None)  # it may have been unplugged on purpose
        for states in self._states.values():
            states[:] = [each for each in states if (each.code, each.component) not in faults]

    def scan(self, form: str, path: Path) -> Iterable[HostReport]:
        return scan_hccn(path)


def _question(link: ChipLink, option: str) -> str:
    return f"chip{link.device} {link.port} {option}"


def _has_hccs(chip: Chip) -> bool:
    """A card that resets alone has no HCCS, and the driver's answer about it means nothing."""
    return chip.family in ("910B", "910A3") and len(chip.reset_group) > 1
