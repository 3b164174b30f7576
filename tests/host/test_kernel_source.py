"""Following the log. A named pipe stands for /dev/kmsg, to which nothing may ever be written."""

import os
import time
from pathlib import Path

import pytest

from ftbus_agents.host.kernel import source
from ftbus_agents.host.kernel.kmsg import KmsgReader
from ftbus_agents.host.kernel.source import KernelSource
from ftbus_agents.host.source import CannotRead
from tests.host.watcher import Watcher, chip_at, write_files
from tests.support.cluster import history
from tests.support.waiting import until

MEMORY = "EDAC MC0: 1 UE memory read error on DIMM_A1 (channel:0 slot:0)"
LOCKUP = "watchdog: BUG: soft lockup - CPU#3 stuck for 22s! [a:1]"
FATAL = "pcieport {}: PCIe Bus Error: severity=Uncorrected (Fatal), type=Inaccessible"
DRAINED = {"memory/uncorrected memory": "drain"}


class FakeLog:
    """A ring buffer, all of which a new reader gets."""

    def __init__(self, root):
        (root / "dev").mkdir()
        os.mkfifo(root / "dev/kmsg")
        self.pipe = os.open(root / "dev/kmsg", os.O_RDWR | os.O_NONBLOCK)
        self.records = []

    def add(self, text, priority=3, age_s=0, written=True):
        microseconds = max(0, int(1e6 * (time.monotonic() - age_s)))
        self.records.append(f"{priority},{len(self.records)},{microseconds},-;{text}\n".encode())
        if written:
            os.write(self.pipe, self.records[-1])

    def rewind(self):
        os.write(self.pipe, b"".join(self.records))


@pytest.fixture
def log(tmp_path):
    log = FakeLog(tmp_path)
    yield log
    os.close(log.pipe)


@pytest.fixture
def watcher(tmp_path, log):
    watcher = Watcher(tmp_path, KernelSource)
    log.add(MEMORY)
    assert watcher.look() == {}, "the very first start passes over what is already in the log"
    yield watcher
    watcher.close()


def test_only_the_kernels_own_lines_count(log, watcher):
    log.add(MEMORY, priority=11)
    assert watcher.look() == {}
    log.add(MEMORY)
    assert watcher.look() == DRAINED


def test_a_restart_reads_what_was_missed_and_nothing_twice(log, watcher):
    log.add(LOCKUP)
    watcher.look()
    log.add(MEMORY, age_s=20, written=False)
    watcher.restart()
    log.rewind()
    watcher.look()
    assert [each.code for each in watcher.symptoms] == ["kernel/soft-lockup", "memory/uncorrected"]
    assert watcher.symptoms[1].time < time.time() - 19


def test_after_a_reboot_the_new_log_is_read_from_its_start(log, watcher):
    log.add(MEMORY)
    assert watcher.look() == DRAINED
    watcher.restart(rebooted=True)
    log.records.clear()
    log.add(LOCKUP)
    assert watcher.look() == {"kernel/soft-lockup kernel": "note"}


def test_an_overrun_is_reported_and_reading_goes_on(log, watcher, monkeypatch):
    for _ in range(1200):
        log.add("overwritten", written=False)
    log.add(MEMORY)
    errors, read = [BrokenPipeError()], os.read

    def read_after_an_overrun(descriptor, size):
        if errors:
            raise errors.pop()
        return read(descriptor, size)

    monkeypatch.setattr(os, "read", read_after_an_overrun)
    assert watcher.look() == DRAINED | {"kernel/overrun kernel": "note"}
    assert watcher.faults[1].description.startswith("1,200 records")


def test_a_flood_comes_in_small_reports_and_loses_no_count(log, watcher):
    for _ in range(600):
        log.add(MEMORY.replace("UE", "CE"))
    assert watcher.look() == {"memory/corrected memory": "avoid"}
    assert sum(each.count for each in watcher.symptoms) == 600
    assert 1 < len(watcher.symptoms) < 5


def test_a_firmware_report_that_names_no_part_is_not_held_back(log, watcher):
    log.add("{1}[Hardware Error]: event severity: recoverable")
    assert watcher.look() == {"firmware/recoverable firmware": "drain"}


def test_pcie_errors_name_their_chip_unless_we_are_resetting_it(log, watcher, tmp_path):
    switch = tmp_path / "sys/devices/pci0000:00/0000:00:01.0"
    (listing := tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    (listing / "0000:c1:00.0").symlink_to(switch / "0000:c0:01.0/0000:c1:00.0")
    watcher.host.known_chips = [chip_at(5, "0000:c1:00.0")]
    addresses = "0000:c1:00.0", "0000:c0:01.0", "0000:00:01.0"
    for resetting, devices in (([5], []), ([], [5, 5, None])):
        watcher.host.out_of_service = resetting
        for address in addresses:
            log.add(FATAL.format(address))
        watcher.look()
        assert [fault.device for fault in watcher.faults] == devices


def test_what_is_not_the_nodes_own_drains_nothing(log, watcher, tmp_path):
    sys = tmp_path / "sys"
    write_files(
        sys, {"block/sdc/holders/dm-1/dm/uuid": "mpath-3600", "class/block/sdd/dev": "8:48"}
    )
    write_files(sys, {"class/net/vf0/device/physfn": "", "class/net/off/carrier": ""})
    (sys / "block/sdb").symlink_to(sys / "devices/pci0000:00/usb1/1-1/host9/block/sdb")
    for name in ("sdb", "sdc"):
        log.add(f"I/O error, dev {name}, sector 0")
    for name in ("vf0", "off", "in-a-pod"):
        log.add(f"mlx5_core 0000:3b:00.2 {name}: Link down")
    log.add("XFS (sdd): Log I/O Error Detected. Shutting down filesystem")
    assert watcher.look() == {"filesystem/error filesystem/sdd": "note"}


def test_a_lost_heartbeat_is_handed_over_to_the_chips_own_code(log, watcher, monkeypatch):
    log.add("[ascend] [ERROR] [drv_soft_fault] [judge 3] <kworker:3> Heartbeat lost! (device=1; a")
    assert watcher.look() == {"npu/heartbeat-lost npu/1": "hold"}
    watcher.restart()
    monkeypatch.setattr(source, "_HEARTBEAT_S", 0)
    assert watcher.look() == {}


def test_another_device_in_its_place_is_not_read(tmp_path):
    (tmp_path / "kmsg").symlink_to("/dev/null")
    with pytest.raises(CannotRead, match="not the kernel's log"):
        KmsgReader(tmp_path / "kmsg")


def test_this_hosts_own_log_is_read_without_a_gap():
    try:
        reader = KmsgReader(Path("/dev/kmsg"))
    except CannotRead as error:
        pytest.skip(str(error))  # a container may well hide it
    numbers = [record.sequence for record in reader.read(100)]
    reader.close()
    assert numbers == list(range(numbers[0], numbers[0] + len(numbers)))


async def test_a_whole_agent_publishes_a_line_once_across_its_restart(cluster, log, tmp_path):
    (tmp_path / "health.toml").write_text(f'sources = ["kernel"]\nroot = "{tmp_path}"')
    cluster.broker()
    async with cluster.connect() as bus:
        for line, code in ((MEMORY, "memory/uncorrected"), (LOCKUP, "kernel/soft-lockup")):
            log.rewind()
            async with cluster.agent_here("n1", health=tmp_path / "health.toml") as agent:
                await until(lambda: agent.host.has_looked)
                log.add(line)

                async def is_published(code=code):
                    return code in [
                        e.payload["code"] for e in await history(bus, "name=NODE_FAULT")
                    ]

                await until(is_published)
        faults = [event.payload for event in await history(bus, "name=NODE_FAULT")]
        assert not await history(bus, "name=NODE_RECOVERED|SOURCE_FAILED")
    assert [
        (each["source"], each["impact"], each["description"], each["count"]) for each in faults
    ] == [
        ("kernel", "drain", MEMORY, 1),
        ("kernel", "note", LOCKUP, 1),
    ]
