"""The source that polls /sys, and scans a copy of it."""

import os
import tempfile
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ftbus.errors import InvalidInput
from ftbus_agents.host.source import CannotRead, HostReport, HostSource, HostView, Symptom
from ftbus_agents.host.sysfs.devices import ChipSlots, read_memory, read_pci
from ftbus_agents.host.sysfs.files import exists, names
from ftbus_agents.host.sysfs.judge import Baseline, SysfsJudge
from ftbus_agents.host.sysfs.ports import read_ports
from ftbus_agents.host.values import SettingsTable

# A host with many PCI functions has them read less often, but at least in every sixth round.
_FUNCTIONS_PER_ROUND, _MOST_ROUNDS_SKIPPED = 40, 5
_LARGEST_MAP = 64 * 2**20


class SysfsSource(HostSource[SettingsTable]):
    """Holds the judge, whose baseline is this source's note."""

    name = "sysfs"
    rules_file = Path(__file__).with_name("rules.toml")
    scan_forms = ("sysfs",)
    every_s = 10.0

    def __init__(
        self, host: HostView, settings: SettingsTable, note: Any = None, rebooted: bool = False
    ) -> None:
        super().__init__(host, settings)
        baseline = Baseline.model_validate(note or {})
        if rebooted:
            baseline.forget_boot()
        self._judge = SysfsJudge(baseline)
        self._slots = ChipSlots(host)
        self._sys = str(host.root / "sys")
        self._noted: Any = None
        self._rounds_to_skip = 0

    def why_absent(self) -> str | None:
        return None if _is_sysfs(self._sys) else f"sysfs is not mounted on {self._sys}"

    def read(self) -> HostReport:
        if reason := self.why_absent():  # or else every device would seem to have vanished
            raise CannotRead(reason)
        parts = {"ports": self._ports, "memory": self._memory, "pci": self._pci}
        skipped = []
        if self._rounds_to_skip:
            self._rounds_to_skip -= 1
            skipped.append("pci")
        symptoms, unreadable = [], {}
        for part, read in parts.items():
            if part not in skipped:
                try:
                    symptoms += [replace(symptom, part=part) for symptom in read()]
                except OSError as error:
                    unreadable[part] = f"cannot read {error.filename}: {error.strerror}"
        note, noted = self._judge.baseline.model_dump(), self._noted
        self._noted = note
        return HostReport(symptoms, unreadable, skipped, note if note != noted else None)

    def _ports(self) -> Iterable[Symptom]:
        # The driver's network ports to the chips go down with each reset.
        chips = {chip.pci_address for chip in self.host.chips()}
        ports = read_ports(self._sys)
        ports = {name: port for name, port in ports.items() if Path(port.device).name not in chips}
        return self._judge.ports(ports, self._port_was_moved)

    def _port_was_moved(self, device: str) -> bool:
        if exists(device):  # with a driver, its port was renamed, or given to a container or guest
            return exists(f"{device}/driver")
        return "/pci" in device.removeprefix(self._sys)  # a lost PCI function is reported as such

    def _memory(self) -> Iterable[Symptom]:
        return self._judge.counters(read_memory(self._sys))

    def _pci(self) -> Iterable[Symptom]:
        functions = read_pci(self._sys)
        self._rounds_to_skip = min(len(functions) // _FUNCTIONS_PER_ROUND, _MOST_ROUNDS_SKIPPED)
        # If the driver gives no address for a chip, it may be any of the accelerators.
        anywhere = [each.address for each in functions.values() if each.kind == "accelerator"]
        chips, busy = set[str](), set[str]()
        for chip in self.host.chips():
            addresses = [chip.pci_address] if chip.pci_address else anywhere
            chips.update(addresses)
            busy.update(addresses if chip.device in self.host.resetting() else ())
        self._slots.chips_behind("")  # learns each chip's bridges before any reset hides them
        for symptom in self._judge.functions(functions, chips, busy):
            if placed := self._slots.place(symptom, symptom.component.removeprefix("pci/")):
                yield placed

    def pardon(self, faults: Collection[tuple[str, str]]) -> None:
        for _, component in faults:
            self._judge.forget(component)
        self._rounds_to_skip = 0

    def scan(self, form: str, path: Path) -> Iterable[HostReport]:
        try:
            if path.is_dir():
                return [_judge_copy(path / "sys" if _is_sysfs(f"{path}/sys") else path, path)]
            with tempfile.TemporaryDirectory(prefix="ftbus-sysfs-") as folder:
                _unpack(path, Path(folder))
                return [_judge_copy(Path(folder), path)]
        except OSError as error:
            raise InvalidInput(f"cannot read {path}: {error.strerror}") from None


def _is_sysfs(folder: str) -> bool:
    return not {"class", "devices", "bus"}.isdisjoint(names(folder))


def _judge_copy(folder: Path, given: Path) -> HostReport:
    sys = os.path.realpath(folder)
    if not _is_sysfs(sys):
        raise InvalidInput(f"{given} is no copy of /sys: it has no class, devices or bus")
    judge = SysfsJudge(Baseline(), snapshot=True)
    return HostReport(
        [
            *judge.ports(read_ports(sys), lambda device: True),
            *judge.counters(read_memory(sys)),
            *judge.functions(read_pci(sys), (), ()),
        ]
    )


def _unpack(path: Path, folder: Path) -> None:
    """Write out a JSON object that has the content of each file by its path under /sys."""
    with path.open("rb") as file:
        data = file.read(_LARGEST_MAP + 1)
    if len(data) > _LARGEST_MAP:
        raise InvalidInput(f"{path} is larger than {_LARGEST_MAP // 2**20} MiB")
    try:
        contents = msgspec.json.decode(data, type=dict[str, str])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(
            f"{path} is neither a folder nor a JSON object of paths and contents: {error}"
        ) from None
    for name, content in contents.items():
        relative = Path(name.removeprefix("/sys/"))
        if relative.is_absolute() or ".." in relative.parts or "\0" in name or len(name) > 1024:
            raise InvalidInput(f"{path}: {name[:200]!r} is no path under /sys")
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_text(content, "utf-8")
