"""Simulated chips. They live in a folder, so that they outlive any process, as real ones do.

chips.json           every chip's state, replaced whole under `lock`
holders/D-PID-START  that very process uses device D
listeners/PID        a FIFO of fault callbacks, for each subscribed process
"""

import errno
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ftbus.errors import InvalidInput
from ftbus.workload.processes import look_up
from ftbus_agents.npu.driver.families import reset_group
from ftbus_agents.npu.driver.interface import Facts, Slot

DEFAULT_BOOT_S = 1.0
DESCRIPTION = "simulated fault"
_RECOVER, _OCCUR = 0, 1


class Model(NamedTuple):
    chip_name: str
    cards: int
    chips_per_card: int
    product: str | None = None


MODELS = {
    "910": Model("910A", 8, 1),
    "910B": Model("910B3", 8, 1),
    "910A3": Model("Ascend910", 8, 2),
    "310": Model("310", 2, 4),
    "310P": Model("310P3", 4, 2, "Atlas 300I Duo"),
}


@dataclass
class ChipState:
    faults: dict[str, int] = field(default_factory=dict)  # severity, by code in hex
    lasting: list[str] = field(default_factory=list)  # codes that survive a reset
    boot_began: float = 0.0
    boot_ends: float = 0.0
    resets: int = 0
    swaps: int = 0


class Silicon:
    """One node's simulated chips. Any process may steer them, while an agent runs or not."""

    def __init__(self, folder: Path) -> None:
        """Attach to the chips that `create` made."""
        self.folder = folder
        self.model: str
        self.node: str
        self.boot_s: float
        self.chips: list[ChipState]
        self.refresh()

    @classmethod
    def create(cls, folder: Path, model: str, node: str, boot_s: float | None = None) -> "Silicon":
        """Make the chips, or attach to those already there. `boot_s`, if given, is kept."""
        if model not in MODELS:
            raise InvalidInput(f"cannot simulate {model!r}: choose one of {', '.join(MODELS)}")
        try:
            for part in ("holders", "listeners"):
                (folder / part).mkdir(parents=True, exist_ok=True)
            with _locked(folder):
                if not (folder / "chips.json").exists():
                    count = MODELS[model].cards * MODELS[model].chips_per_card
                    _save(folder, model, node, DEFAULT_BOOT_S, [ChipState()] * count)
        except OSError as error:
            raise InvalidInput(f"cannot keep simulated chips in {folder}: {error}") from None
        silicon = cls(folder)
        if silicon.model != model:
            raise InvalidInput(
                f"{folder} holds simulated {silicon.model} chips, not {model}: "
                "remove it, or use another data folder"
            )
        if boot_s is not None:
            silicon.set_boot_time(boot_s)
        return silicon

    def refresh(self) -> None:
        """Bring `chips` up to date with what other processes have done."""
        path = self.folder / "chips.json"
        try:
            state = json.loads(path.read_bytes())
            self.model, self.node, self.boot_s = state["model"], state["node"], state["boot_s"]
            self.chips = [ChipState(**chip) for chip in state["chips"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InvalidInput(f"cannot read the simulated chips in {path}: {error}") from None

    def chip(self, device: int) -> ChipState:
        """The chip's state now, such as `.resets` and `.faults`."""
        self.refresh()
        if not 0 <= device < len(self.chips):
            raise InvalidInput(
                f"{self.node} has no device {device}: its devices are 0 to {len(self.chips) - 1}"
            )
        return self.chips[device]

    def slot(self, device: int) -> Slot:
        return Slot(*divmod(device, MODELS[self.model].chips_per_card), device)

    def facts(self, device: int) -> Facts:
        model = MODELS[self.model]
        die = _digest(f"{self.node}/{device}/{self.chips[device].swaps}")[:20]
        facts = Facts(family=self.model, model=model.chip_name, product=model.product)
        facts["die_id"] = die.hex("-", 4).upper()
        host = int.from_bytes(_digest(self.node)[:4])
        if self.model.startswith("910"):
            facts["ip"] = "10.{}.{}.{}".format(*(host % 2**20 << 4 | device).to_bytes(3))
        if self.model == "910A3":
            card, die_index, _ = self.slot(device)
            facts["partner_card"] = (card + 4) % 8
            facts["super_pod"] = 0
            facts["sdid"] = host % 48 << 22 | card << 18 | die_index << 16 | device
        return facts

    def raise_fault(
        self, device: int, code: int, *, survives_reset: bool = False, severity: int = 2
    ) -> None:
        """`severity` is the driver's, from 0 to 3. It grades only codes that no policy knows."""
        name = _hex(code)
        with self._changing(device, callback=(code, _OCCUR, severity)) as chip:
            chip.faults[name] = severity
            _set_lasting(chip, name, survives_reset)

    def clear_fault(self, device: int, code: int) -> None:
        name = _hex(code)
        with self._changing(device, callback=(code, _RECOVER, 0)) as chip:
            chip.faults.pop(name, None)
            _set_lasting(chip, name, False)

    def swap(self, device: int) -> None:
        """Put a sound chip with another die id in this slot."""
        with self._changing(device) as chip:
            self.chips[device] = ChipState(swaps=chip.swaps + 1)

    def set_boot_time(self, boot_s: float) -> None:
        """How long the boots that begin from now on take."""
        with self._changing(0):
            self.boot_s = boot_s

    def reset(self, device: int) -> None:
        """Take down the device's whole group. Codes vanish with no callback, as real ones may."""
        with self._changing(device):
            everything = {self.slot(other): self.facts(other) for other in range(len(self.chips))}
            now = time.time()
            for member in reset_group(self.slot(device), everything):
                chip = self.chips[member.logic_id]
                chip.faults = {code: s for code, s in chip.faults.items() if code in chip.lasting}
                chip.boot_began, chip.boot_ends = now, now + self.boot_s
                chip.resets += 1

    def note_holder(self, pid: int, devices: Iterable[int]) -> None:
        """The process holds these chips for as long as it lives."""
        if process := look_up(pid):
            for device in devices:
                (self.folder / "holders" / f"{device}-{pid}-{process.started}").touch()
        self._live_holders()  # on a node that is never reset, nothing else would sweep

    def holders(self, device: int) -> list[int]:
        return sorted(pid for held, pid in self._live_holders() if held == str(device))

    def _live_holders(self) -> list[tuple[str, int]]:
        live = []
        for path in (self.folder / "holders").iterdir():
            device, pid, started = path.name.rsplit("-", 2)
            if look_up(int(pid), int(started)):
                live.append((device, int(pid)))
            else:
                path.unlink(missing_ok=True)
        return live

    def listen(self) -> Iterator[list[int]]:
        """From now on, each callback: device, code, assertion and severity."""
        path = self.folder / "listeners" / str(os.getpid())
        with _locked(self.folder):
            path.unlink(missing_ok=True)
            os.mkfifo(path)
            fifo = os.open(path, os.O_RDWR)  # being a writer too, it never reads an end
        return (list(map(int, line.split())) for line in os.fdopen(fifo, "rb"))

    @contextmanager
    def _changing(self, device: int, callback: tuple[int, ...] = ()) -> Iterator[ChipState]:
        with _locked(self.folder):
            yield self.chip(device)
            _save(self.folder, self.model, self.node, self.boot_s, self.chips)
            if callback:
                self._call_back(b"%d %d %d %d\n" % (device, *callback))

    def _call_back(self, line: bytes) -> None:
        for path in (self.folder / "listeners").iterdir():
            try:
                fifo = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                path.unlink()  # its process has ended
                continue
            with suppress(BlockingIOError, BrokenPipeError):  # a real queue loses events too
                os.write(fifo, line)
            os.close(fifo)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _save(folder: Path, model: str, node: str, boot_s: float, chips: list[ChipState]) -> None:
    state = {"model": model, "node": node, "boot_s": boot_s, "chips": list(map(vars, chips))}
    draft = folder / "chips.new"
    draft.write_text(json.dumps(state))
    draft.replace(folder / "chips.json")


def _set_lasting(chip: ChipState, code: str, lasts: bool) -> None:
    chip.lasting = [other for other in chip.lasting if other != code] + [code] * lasts


def _hex(code: int) -> str:
    if not 0 <= code < 2**32:
        raise InvalidInput(f"a chip cannot raise {code:X}: its codes have 8 hex digits at most")
    return f"{code:08X}"


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
