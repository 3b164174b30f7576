"""A libdcmi.so for tests, which they can steer while any number of processes have it loaded.

    @pytest.mark.cc
    def test_something(tmp_path):
        with FakeDcmi(tmp_path / "dcmi", "910B") as dcmi:
            start_agent("--dcmi", dcmi.library)
            dcmi.raise_fault(3, 0x80E18005)                  # listed, and called back
            dcmi.raise_fault(3, 0x80E01801, callback=False)  # only a poll finds this one
            dcmi.hang("dcmi_get_device_health", device=5)    # or fail(), or crash()
            dcmi.mend()
            dcmi.chips[2].dropped = True                     # any field of Chip, at any time

Devices are physical ids, from 0. Card and logic ids differ from them, so that a mix-up shows.
"""

import errno
import functools
import ipaddress
import mmap
import os
import struct
import subprocess
import tempfile
from ctypes import Structure, c_char, c_int32, c_int64, c_uint8, c_uint32, sizeof
from pathlib import Path
from typing import NamedTuple

from tests.support.needs import program

RECOVER, OCCUR, ONCE = 0, 1, 2
WORKS, DOES_NOTHING, STRANDS = 0, 1, 2  # values of `state.in_band`; the call returns 0 in each case
HOST, CONTAINER, VIRTUAL_MACHINE = 0, 1, 2  # values of `state.runs_in`, as libdcmi sees its caller
AFTER_RESET = "after_reset"  # stands for a call in rules: dcmi_set_device_reset, its work done
FOUR_LANES, TWO_LANES, NO_LANES = 0b10_00001111_1, 0b11_00000011_1, 1  # mode, lanes, valid
_RETURN, _HANG, _CRASH = 1, 2, 3


class Model(NamedTuple):
    name: bytes
    chips: int
    per_card: int
    board: int
    group_of: object
    product: bytes = b""


MODELS = {
    "910": Model(b"910B", 8, 1, 0x01, lambda device: device // 4),
    "910B": Model(b"910B3", 8, 1, 0x30, lambda device: 0),
    "910B-PCIe": Model(b"910B4", 4, 1, 0x28, lambda device: device),
    "910B-300T": Model(b"910B1", 4, 1, 0x12, lambda device: device),
    "910B-800I": Model(b"910B4-1", 8, 1, 0x37, lambda device: device),
    "950": Model(b"Ascend950PR", 8, 1, 0x1A, lambda device: device),
    "310B": Model(b"310B1", 2, 1, 0x81, lambda device: device),
    "910A3": Model(b"Ascend910", 16, 2, 0xB1, lambda device: device // 2 % 4),
    "310": Model(b"310", 4, 4, 0x02, lambda device: device),
    "310P": Model(b"310P3", 4, 2, 0x64, lambda device: device // 2, b"Atlas 300I Duo"),
}


class Chip(Structure):
    _fields_ = (
        ("listed", c_int32),  # the next dcmi_init finds it
        *((name, c_int32) for name in ("card", "index", "logic", "phy", "partner", "group")),
        ("dropped", c_int32),  # health returns -8012, until a reset
        ("absent", c_int32),  # health is 0xFFFFFFFF, until a reset
        ("stranded", c_int32),  # off the bus, until a rescan
        ("health", c_int32),  # while it has codes
        ("network", c_int32),
        ("resets", c_int32),
        ("lists_caller", c_int32),  # whoever asks is in the process list
        ("ub_status", c_int32),  # of an Ascend 950's UB ports: 0 none is up, 1 all are, 2 some are
        ("has_ip", c_int32 * 2),
        *((name, c_int32) for name in ("code_count", "pid_count", "vnpu_count")),
        *((name, c_uint32) for name in ("board", "super_pod", "sdid", "multi_bit_errors")),
        ("die", c_uint32 * 5),
        ("codes", c_uint32 * 128),
        ("lasting", c_uint32 * 128),
        ("pids", c_uint32 * 64),
        ("pci", c_uint32 * 4),  # domain, bus, device and function
        ("hccs_ports", c_uint32),  # a bitmap; without any, the HCCS queries are not supported
        ("hccs_lanes", c_uint32 * 16),  # by port, as the driver packs them; see FOUR_LANES
        ("hccs_errors", c_uint32 * 16),
        ("ip", c_uint8 * 16 * 2),
        ("name", c_char * 32),
        ("product", c_char * 32),
        ("vnpus", c_char * 16 * 8),
        ("boots_at_ms", c_int64),  # Unix time; boot status is 3 until then
    )


class _Rule(Structure):
    _fields_ = (
        *((name, c_int32) for name in ("action", "device", "argument", "value")),
        ("call", c_char * 52),
    )


class State(Structure):
    _fields_ = (
        ("boot_ms", c_int32),
        ("in_band", c_int32),
        ("channel_state", c_int32),  # 1: the out-of-band channel is usable
        ("overlaps", c_int32),  # calls that began while another of that process was running
        ("runs_in", c_int32),
        ("delivered", c_int64),  # callbacks that have returned
        ("rules", _Rule * 32),
        ("chips", Chip * 16),
    )


class Call(NamedTuple):
    pid: int
    name: str
    device: int  # -1 for none
    argument: int  # for a reset, the channel: 0 out of band, 1 in band


@functools.cache
def _compiled(old_driver):
    source = Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", "-pthread", "-Wall", *["-DOLD_DRIVER"] * old_driver]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libdcmi.so")
        subprocess.run([program("cc"), *flags, source, "-o", library, "-ldl"], check=True)
        return library.read_bytes()


class FakeDcmi:
    """`old_driver` leaves out callbacks, die ids, vNPUs and some other newer symbols."""

    def __init__(self, folder, model="910B", *, old_driver=False):
        self.folder = folder
        self.library = folder / "libdcmi.so"
        folder.mkdir(parents=True, exist_ok=True)
        self.library.write_bytes(_compiled(old_driver))
        (folder / "calls").touch()
        os.mkfifo(folder / "events")
        with (folder / "state").open("w+b") as file:
            file.truncate(sizeof(State))
            self.state = State.from_buffer(mmap.mmap(file.fileno(), 0))
        self._unused_rules = iter(self.state.rules)
        self.state.boot_ms, self.state.channel_state = 50, 1
        for chip in self.state.chips:
            chip.group = -1
        self.chips = self.state.chips[: MODELS[model].chips]
        for device in range(len(self.chips)):
            self._fit(device, model)

    def _fit(self, device, name):
        chip, model = self.chips[device], MODELS[name]
        card, chip.index = divmod(device, model.per_card)
        chip.card, chip.partner = card + 1, (card + 4) % 8 + 1
        chip.phy, chip.logic, chip.group = device, device ^ 1, model.group_of(device)
        chip.name, chip.product, chip.board = model.name, model.product, model.board
        chip.die[:] = (0xA0000000 + device, 1, 2, 3, 0xABC)
        chip.super_pod, chip.sdid = 7, 5 << 22 | card << 18 | chip.index << 16 | device
        if name in ("910", "910B", "910A3"):
            self.set_ips(device, f"192.0.2.{device + 1}")
        chip.pci[:] = (0, 0xC1 + device, 0, 0)
        if name in ("910B", "910A3"):
            chip.hccs_ports, chip.hccs_lanes[1:8] = 0xFE, [FOUR_LANES] * 7
        chip.listed, chip.health, chip.ub_status = True, 2, 1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.mend()  # a worker that hangs in a reset is left alive, and ends once that returns

    def raise_fault(self, device, code, *, callback=True, survives_reset=False, severity=2):
        chip = self.chips[device]
        if code not in chip.codes[: chip.code_count]:
            chip.codes[chip.code_count], chip.lasting[chip.code_count] = code, survives_reset
            chip.health = severity
            chip.code_count += 1
        if callback:
            self.call_back(device, code, OCCUR, severity=severity)

    def clear_fault(self, device, code, *, callback=True):
        chip = self.chips[device]
        index, last = chip.codes[: chip.code_count].index(code), chip.code_count - 1
        chip.codes[index], chip.lasting[index] = chip.codes[last], chip.lasting[last]
        chip.code_count = last
        if callback:
            self.call_back(device, code, RECOVER)

    def call_back(self, device, code, assertion=OCCUR, *, severity=2, count=1, distinct=1):
        """`count` callbacks, going round `distinct` codes from `code` up. The code list is not
        changed. With no subscriber they are lost, and this returns False."""
        order = (self.chips[device].logic, code, assertion, severity, count, distinct)
        try:
            fifo = os.open(self.folder / "events", os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return False
            raise
        with os.fdopen(fifo, "wb") as events:
            events.write(struct.pack("6I", *order))
        return True

    def end_callbacks(self):
        """The subscriber's callback thread exits, and tells nobody."""
        assert self.call_back(0, 0, count=0), "nobody has subscribed"

    def set_holders(self, device, *pids):
        self.chips[device].pids[: len(pids)] = pids
        self.chips[device].pid_count = len(pids)

    def set_ips(self, device, *addresses):
        chip = self.chips[device]
        chip.has_ip[:] = (False, False)
        for address in map(ipaddress.ip_address, addresses):
            chip.ip[address.version == 6][: len(address.packed)] = address.packed
            chip.has_ip[address.version == 6] = True

    def set_vnpus(self, device, *templates):
        """Their ids count from 100."""
        for index, template in enumerate(templates):
            self.chips[device].vnpus[index].raw = template.encode().ljust(16, b"\0")
        self.chips[device].vnpu_count = len(templates)

    def swap(self, device):
        """A sound card with another die id."""
        self.chips[device].die[1] += 1
        self.chips[device].code_count = 0

    def fail(self, call, code, *, device=-1):
        """Until `mend`, the call returns this. The call "" means every call."""
        self._add_rule(_RETURN, call, device, code)

    def hang(self, call, *, device=-1, argument=-1):
        """The call blocks until `mend`, and then goes on. `argument` is as in Call."""
        self._add_rule(_HANG, call, device, argument=argument)

    def crash(self, call, *, device=-1, argument=-1):
        """Until `mend`, the call kills its process with SIGSEGV."""
        self._add_rule(_CRASH, call, device, argument=argument)

    def mend(self, *, device=None):
        """Undo `fail`, `hang` and `crash`: all of them, or those that name this device."""
        for rule in self.state.rules:
            if device in (None, rule.device):
                rule.action = 0

    def _add_rule(self, action, call, device, value=0, argument=-1):
        rule = next(
            self._unused_rules
        )  # never reused: a hung call may still be watching an old one
        rule.call, rule.device, rule.argument, rule.value = call.encode(), device, argument, value
        rule.action = action  # last, since it makes the rule count

    def calls(self, name=None, device=None):
        """Every call that has begun, in any process, oldest first."""
        lines = (self.folder / "calls").read_text().split("\n")[:-1]
        calls = (Call(int(p), n, int(d), int(a)) for p, n, d, a in map(str.split, lines))
        return [
            call for call in calls if name in (None, call.name) and device in (None, call.device)
        ]

    def loaded_by(self):
        """The pids of the processes that have called dcmi_init and still have the library."""
        return {call.pid for call in self.calls("dcmi_init") if self._is_mapped(call.pid)}

    def _is_mapped(self, pid):
        try:
            return str(self.library) in Path(f"/proc/{pid}/maps").read_text()
        except OSError:
            return False
