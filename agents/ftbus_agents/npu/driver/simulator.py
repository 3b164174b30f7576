"""Simulates a node's chips, a driver for them, and the power of the machine that they are in.

`SimulatedHardware` is the chips, which tests and `ftbus inject` break and repair. `SimulatedDriver`
is the worker's view of them. The chips live in a folder, so they outlive any process:

    chips.json           holds every chip's state, and is replaced whole under `lock`
    machine.json         holds the machine's state, likewise, once that has changed
    davinciD             stands for /dev/davinciD: a process that has it open uses device D
    listeners/PID        is a FIFO that carries fault callbacks to one subscribed process
"""

import errno
import fcntl
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from ftbus.codes import CARD_DROP, UBOE_PORT_DOWN, format_code
from ftbus.errors import InvalidInput
from ftbus_agents.npu.driver.config import SimulatedChips
from ftbus_agents.npu.driver.families import reset_group
from ftbus_agents.npu.driver.interface import (
    BOOTED,
    ChipAbsent,
    ChipAddress,
    ChipInfo,
    DriverError,
    FaultEvent,
    HccsPort,
    HealthStatus,
)
from ftbus_agents.npu.driver.openfiles import openers

DEFAULT_BOOT_S = 1.0
DEFAULT_REBOOT_S = 3.0
DESCRIPTION = "simulated fault"
_RECOVER, _OCCUR = 0, 1  # the assertions of a callback
_UNINITIALISED, _OS_UP = 0, 3  # the boot statuses that come before BOOTED

BootKind = Literal["reboot", "power-cycle"]
RebootManner = Literal["works", "hangs", "is-ignored"]


class ServerModel(NamedTuple):
    """Describes the chips that a simulated server of one family is fitted with."""

    chip_name: str
    cards: int
    chips_per_card: int
    product: str | None = None


MODELS = {
    "910": ServerModel("910A", 8, 1),
    "910B": ServerModel("910B3", 8, 1),
    "910A3": ServerModel("Ascend910", 8, 2),
    "950": ServerModel("Ascend950PR", 8, 1),
    "310": ServerModel("310", 2, 4),
    "310B": ServerModel("310B1", 8, 1),
    "310P": ServerModel("310P3", 4, 2, "Atlas 300I Duo"),
}


@dataclass
class ChipState:
    """Holds one simulated chip's faults and history, as chips.json has them."""

    faults: dict[str, int] = field(default_factory=dict)  # severity, by code in hex
    lasting: list[str] = field(default_factory=list)  # codes that survive a reset
    boot_began: float = 0.0
    boot_ends: float = 0.0
    resets: int = 0
    swaps: int = 0  # how often the chip has been replaced, which its die id depends on


@dataclass
class MachineState:
    """Holds the power of the simulated machine. Its agent stops whenever `boots` has risen."""

    boots: int = 0
    up_at: float | None = 0.0  # when the last boot ends; None: it hangs
    was_power_cycled: bool = False  # in the last boot
    reboot_s: float = DEFAULT_REBOOT_S
    next_reboot: RebootManner = "works"
    # The codes that survive more than a reset, as DEVICE/CODE, each with the most that it survives.
    survives: dict[str, BootKind] = field(default_factory=dict)

    def spared(self, survives: BootKind | None) -> bool:
        """Whether the last boot has left a fault that survives this much."""
        return survives == "power-cycle" or (survives == "reboot" and not self.was_power_cycled)


@dataclass
class HardwareState:
    """Holds the whole of chips.json. A change to these fields changes the saved format."""

    model: str
    node: str
    boot_s: float
    chips: list[ChipState]


class SimulatedHardware:
    """Reads and changes one node's simulated chips, from any process, with or without an agent.

    The folder holds the truth, and `state` is a copy of it as of the last `refresh`.
    """

    def __init__(self, folder: Path) -> None:
        """Attach to the chips that `create` made."""
        self.folder = folder
        self.refresh()

    @classmethod
    def create(cls, config: SimulatedChips) -> "SimulatedHardware":
        """Make the chips, or attach to those already in the folder."""
        folder, model = config.folder, config.model
        if model not in MODELS:
            raise InvalidInput(f"cannot simulate {model!r}: choose one of {', '.join(MODELS)}")
        try:
            (folder / "listeners").mkdir(parents=True, exist_ok=True)
            chips = [ChipState()] * (MODELS[model].cards * MODELS[model].chips_per_card)
            with _locked(folder):
                if not (folder / "chips.json").exists():
                    _save(folder, HardwareState(model, config.node, DEFAULT_BOOT_S, chips))
            for device in range(len(chips)):
                _device_file(folder, device).touch()
        except OSError as error:
            raise InvalidInput(f"cannot keep simulated chips in {folder}: {error}") from None
        hardware = cls(folder)
        if hardware.state.model != model:
            raise InvalidInput(
                f"{folder} holds simulated {hardware.state.model} chips, not {model}: "
                "remove it, or use another data folder"
            )
        if config.boot_s is not None:
            hardware.set_boot_time(config.boot_s)
        return hardware

    def refresh(self) -> None:
        """Bring `state` up to date with what other processes have done."""
        path = self.folder / "chips.json"
        try:
            self.state = msgspec.json.decode(path.read_bytes(), type=HardwareState)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise InvalidInput(f"cannot read the simulated chips in {path}: {error}") from None

    def chip(self, device: int) -> ChipState:
        """Return the chip's state as it is now. Raises InvalidInput if there is no such chip."""
        self.refresh()
        node, last = self.state.node, len(self.state.chips) - 1
        if not 0 <= device <= last:
            raise InvalidInput(f"{node} has no device {device}: its devices are 0 to {last}")
        return self.state.chips[device]

    def address(self, device: int) -> ChipAddress:
        return ChipAddress(*divmod(device, MODELS[self.state.model].chips_per_card), device)

    def info(self, device: int) -> ChipInfo:
        """Describe a chip. Its ids derive from the node's name, so they are stable and distinct."""
        model = MODELS[self.state.model]
        die = _digest(f"{self.state.node}/{device}/{self.state.chips[device].swaps}")[:20]
        info = ChipInfo(family=self.state.model, model=model.chip_name, product=model.product)
        info["die_id"] = die.hex("-", 4).upper()
        # The domain is an unlikely one, so that no device of the real host is taken for the chip.
        info["pci_address"] = f"5150:{device + 1:02x}:00.0"
        host = int.from_bytes(_digest(self.state.node)[:4])
        if self.state.model.startswith("910"):
            info["ip"] = "10.{}.{}.{}".format(*(host % 2**20 << 4 | device).to_bytes(3))
        if self.state.model == "910A3":
            card, die_index, _ = self.address(device)
            info["partner_card"] = (card + 4) % 8
            info["super_pod"] = 0
            # An SDID packs the server's index, the chip, the die and the device id.
            info["sdid"] = host % 48 << 22 | card << 18 | die_index << 16 | device
        return info

    def raise_fault(
        self,
        device: int,
        code: int,
        *,
        survives_reset: bool = False,
        survives: BootKind | None = None,
        severity: int = 2,
    ) -> None:
        """Make a code active on a chip, and call back about it.

        `severity` is the driver's, from 0 to 3. It only matters for codes that the policy does not
        list. A code that `survives` a kind of boot survives the milder remedies too.
        """
        name, event = _hex(code), FaultEvent(device, code, _OCCUR, severity, DESCRIPTION)
        with self._updating(device, event) as chip:
            chip.faults[name] = severity
            _set_lasting(chip, name, survives_reset or bool(survives))
            with self._updating_machine() as machine:
                machine.survives.pop(f"{device}/{name}", None)
                if survives:
                    machine.survives[f"{device}/{name}"] = survives

    def clear_fault(self, device: int, code: int) -> None:
        name = _hex(code)
        with self._updating(device, FaultEvent(device, code, _RECOVER, 0, DESCRIPTION)) as chip:
            chip.faults.pop(name, None)
            _set_lasting(chip, name, False)

    def swap(self, device: int) -> None:
        """Replace the chip with a healthy one that has another die id."""
        with self._updating(device) as chip:
            self.state.chips[device] = ChipState(swaps=chip.swaps + 1)

    def set_boot_time(self, boot_s: float) -> None:
        """Set how long a boot takes, for the resets that begin from now on."""
        with self._updating(0):
            self.state.boot_s = boot_s

    def reset(self, device: int) -> None:
        """Reboot the device's whole group. Codes vanish with no callback, as real ones may."""
        with self._updating(device):
            everything = {self.address(d): self.info(d) for d in range(len(self.state.chips))}
            now = time.time()
            for member in reset_group(self.address(device), everything):
                chip = self.state.chips[member.logic_id]
                chip.faults = {code: s for code, s in chip.faults.items() if code in chip.lasting}
                chip.boot_began, chip.boot_ends = now, now + self.state.boot_s
                chip.resets += 1

    def machine(self) -> MachineState:
        """Return the machine's state as it is now."""
        path = self.folder / "machine.json"
        try:
            return msgspec.json.decode(path.read_bytes(), type=MachineState)
        except FileNotFoundError:
            return MachineState()
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise InvalidInput(f"cannot read the simulated machine in {path}: {error}") from None

    def reboot(self) -> None:
        """Reboot the machine, unless it has been told to hang in this reboot or to ignore it."""
        with self._updating(0), self._updating_machine() as machine:
            manner, machine.next_reboot = machine.next_reboot, "works"
            if manner != "is-ignored":
                self._boot(machine, by_power=False)
            if manner == "hangs":
                machine.up_at = None

    def power_cycle(self) -> None:
        """Switch the machine off and on, as a BMC does. That ends a hang too."""
        with self._updating(0), self._updating_machine() as machine:
            self._boot(machine, by_power=True)

    def _boot(self, machine: MachineState, *, by_power: bool) -> None:
        machine.was_power_cycled = by_power
        machine.boots, machine.up_at = machine.boots + 1, time.time() + machine.reboot_s
        for device, chip in enumerate(self.state.chips):
            chip.lasting = [
                code
                for code in chip.lasting
                if machine.spared(machine.survives.get(f"{device}/{code}"))
            ]
            chip.faults = {code: s for code, s in chip.faults.items() if code in chip.lasting}

    def set_next_reboot(self, manner: RebootManner) -> None:
        with _locked(self.folder), self._updating_machine() as machine:
            machine.next_reboot = manner

    def set_reboot_time(self, reboot_s: float) -> None:
        """Set how long the machine is down, in the reboots and power cycles from now on."""
        with _locked(self.folder), self._updating_machine() as machine:
            machine.reboot_s = reboot_s

    @contextmanager
    def _updating_machine(self) -> Iterator[MachineState]:
        """Load the machine's state for a change, and save it. The caller holds the lock."""
        yield (machine := self.machine())
        if machine != self.machine():
            _save(self.folder, machine, "machine")

    def device_file(self, device: int) -> Path:
        """Return the file that any program can open, to use the chip until it closes it or ends."""
        return _device_file(self.folder, device)

    def openers(self) -> set[int]:
        """Return the pids that have any chip open, whatever state the chip is in."""
        files = [*map(self.device_file, range(len(self.state.chips)))]
        return {pid for pids in openers(files).values() for pid in pids}

    def holders(self, devices: list[int]) -> list[list[int]]:
        """Return the pids that use each chip. One that has dropped or is booting lists none."""
        self.refresh()
        opened = openers([*map(self.device_file, devices)])

        def pids_on(device: int) -> list[int]:
            chip = self.state.chips[device]
            if format_code(CARD_DROP) in chip.faults or time.time() < chip.boot_ends:
                return []
            return sorted(opened[self.device_file(device)])

        return [pids_on(device) for device in devices]

    def listen(self) -> Iterator[FaultEvent]:
        """Subscribe this process, and return an endless iterator over the callbacks to come."""
        path = self.folder / "listeners" / str(os.getpid())
        with _locked(self.folder):
            path.unlink(missing_ok=True)
            os.mkfifo(path)
            fifo = os.open(path, os.O_RDWR)  # as a writer too, this process never reads EOF
        return map(_parse_callback, os.fdopen(fifo, "rb"))

    @contextmanager
    def _updating(self, device: int, event: FaultEvent | None = None) -> Iterator[ChipState]:
        """Lock and load the state for a change, then save it and send the event to listeners."""
        with _locked(self.folder):
            yield self.chip(device)
            _save(self.folder, self.state)
            if event:
                self._call_back(event)

    def _call_back(self, event: FaultEvent) -> None:
        line = f"{event.logic_id} {event.code} {event.assertion} {event.severity}\n".encode()
        for path in (self.folder / "listeners").iterdir():
            try:
                fifo = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                path.unlink()  # nobody reads this FIFO: its process has ended
                continue
            with suppress(BlockingIOError, BrokenPipeError):  # a real queue loses events too
                os.write(fifo, line)
            os.close(fifo)


class SimulatedDriver:
    """Implements `interface.Driver` over simulated chips, whose logic and physical ids match."""

    def __init__(self, folder: Path) -> None:
        self._hardware = SimulatedHardware(folder)

    def open(self) -> list[ChipAddress]:
        return [self._hardware.address(device) for device in range(len(self._hardware.state.chips))]

    def count(self) -> int | None:
        return len(self._hardware.state.chips)

    def physical_id(self, address: ChipAddress) -> int:
        return address.logic_id

    def describe(self, address: ChipAddress) -> ChipInfo:
        self._hardware.refresh()
        return self._hardware.info(address.logic_id)

    def read(self, address: ChipAddress) -> HealthStatus | ChipAbsent:
        chip = self._hardware.chip(address.logic_id)
        if time.time() < chip.boot_ends:
            return ChipAbsent("the chip is not ready")
        codes = {int(code, 16): DESCRIPTION for code in chip.faults}
        die_id = self._hardware.info(address.logic_id)["die_id"]
        ports_down = 1 if UBOE_PORT_DOWN in codes else None
        return HealthStatus(max(chip.faults.values(), default=0), codes, die_id, ports_down)

    def subscribe(self, handler: Callable[[FaultEvent], None]) -> bool:
        if self._hardware.state.model == "310":
            return False
        callbacks = self._hardware.listen()

        def deliver() -> None:
            for event in callbacks:
                handler(event)

        threading.Thread(target=deliver, daemon=True).start()
        return True

    def processes(self, addresses: list[ChipAddress]) -> list[list[int] | DriverError]:
        return [*self._hardware.holders([address.logic_id for address in addresses])]

    def boot_status(self, address: ChipAddress) -> int:
        chip, now = self._hardware.chip(address.logic_id), time.time()
        if now < (chip.boot_began + chip.boot_ends) / 2:
            return _UNINITIALISED
        return _OS_UP if now < chip.boot_ends else BOOTED

    def network_trouble(self, address: ChipAddress, was_connected: bool) -> str | None:
        return None if self.boot_status(address) == BOOTED else "unreachable"

    def hccs_ports(self, address: ChipAddress) -> list[HccsPort]:
        return []  # links are not simulated

    def reset(self, address: ChipAddress) -> None:
        self._hardware.reset(address.logic_id)

    reset_out_of_band = reset


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _device_file(folder: Path, device: int) -> Path:
    return folder / f"davinci{device}"


def _save(folder: Path, state: HardwareState | MachineState, name: str = "chips") -> None:
    draft = folder / f"{name}.new"
    draft.write_bytes(msgspec.json.encode(state))
    draft.replace(folder / f"{name}.json")


def _set_lasting(chip: ChipState, code: str, lasts: bool) -> None:
    chip.lasting = [other for other in chip.lasting if other != code] + [code] * lasts


def _parse_callback(line: bytes) -> FaultEvent:
    device, code, assertion, severity = map(int, line.split())
    return FaultEvent(device, code, assertion, severity, DESCRIPTION)


def _hex(code: int) -> str:
    if not 0 <= code < 2**32:
        raise InvalidInput(f"a chip cannot raise {code:X}: its codes have 8 hex digits at most")
    return format_code(code)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
