"""The sysfs source, on trees that are laid out as the kernel's are, and on real veth pairs."""

import json
import shutil
import subprocess

import pytest

from ftbus.errors import InvalidInput
from ftbus_agents.host.source import CannotRead
from ftbus_agents.host.sysfs.source import SysfsSource
from tests.host.watcher import Watcher, chip_at, expect, graded, in_namespaces, scan, write_files
from tests.support.needs import outside_data, program
from tests.support.waiting import until_blocking

NIC, CHIP, BRIDGE = "0000:3b:00.0", "0000:c1:00.0", "0000:c0:01.0"
A_WHILE = 14  # rounds: more than a minute


class FakeSysfs:
    def __init__(self, root):
        self.sys = root / "sys"
        (self.sys / "bus/pci/devices").mkdir(parents=True)

    def pci(self, address, pci_class=None, **files):
        """Add a card with a port above it if `pci_class` is given, and write some of its files."""
        link = self.sys / "bus/pci/devices" / address
        if pci_class:
            above = BRIDGE if address == CHIP else f"0000:00:{address[5:7]}.0"
            port = self.sys / "devices/pci0000:00" / above
            ends = {"max_link_width": 16, "max_link_speed": "16.0 GT/s PCIe"}
            write_files(port, ends | {"class": "0x060400"})
            now = {"current_link_width": 16, "current_link_speed": "16.0 GT/s PCIe", "driver": ""}
            ids = {"class": pci_class, "vendor": "0x19e5", "device": pci_class[:6]}
            write_files(port / address, ends | now | ids)
            link.symlink_to(port / address)
            if not link.with_name(above).exists():
                link.with_name(above).symlink_to(port)
        write_files(link, files)
        return link.resolve()

    def unplug(self, address):
        link = self.sys / "bus/pci/devices" / address
        shutil.rmtree(link.resolve())
        link.unlink()

    def port(self, name, device=None, **files):
        write_files(self.sys / "class/net" / name, files)
        if device:
            (self.sys / "class/net" / name / "device").symlink_to(device)

    def write(self, files):
        write_files(self.sys, files)


@pytest.fixture
def fake(tmp_path):
    fake = FakeSysfs(tmp_path)
    fake.port("eth0", fake.pci(NIC, "0x020000"), carrier=1, speed=100_000, carrier_changes=2)
    return fake


@pytest.fixture
def watcher(tmp_path, fake):
    watcher = Watcher(tmp_path, SysfsSource)
    assert watcher.look() == {}
    return watcher


def aer(total):
    return f"RxErr 3\nTOTAL_ERR_COR {total}"


def test_what_has_always_been_so_is_no_fault(tmp_path, fake):
    card = fake.pci("0000:5e:00.0", "0x020000", current_link_width=8, aer_dev_fatal=aer(4))
    fake.port("uncabled", card, carrier=0, carrier_changes=900, **{"statistics/rx_crc_errors": 999})
    fake.write({"devices/system/edac/mc/mc0/ue_count": 5})
    fake.write({"class/infiniband/mlx5_1/ports/1/state": "1: DOWN"})
    assert Watcher(tmp_path, SysfsSource).look(A_WHILE) == {}


def test_a_link_that_stays_down_holds_the_node_also_after_a_reboot(fake, watcher):
    fake.port("eth0", carrier=0)
    assert watcher.look(2) == {}
    assert watcher.look(3) == {"nic/link-down nic/eth0": "hold"}
    assert watcher.faults[0].remedy == "none"
    watcher.look(60)
    assert watcher.faults[0].remedy == "repair"
    watcher.restart(rebooted=True)
    fake.port("eth0", carrier="")  # the boot has not set it up yet
    watcher.look()
    fake.port("eth0", carrier=0)
    assert watcher.look(5) == {"nic/link-down nic/eth0": "hold"}
    watcher.pardon()
    assert watcher.look(A_WHILE) == {}


def test_a_bonds_member_is_less_than_the_bond(fake, watcher):
    fake.port("eth1", fake.pci(NIC), carrier=1)
    fake.port("bond0", carrier=1, **{"bonding/slaves": "eth0 eth1"})
    watcher.look()
    fake.port("eth0", carrier=0, carrier_changes=100)
    flapping = {"nic/member-flapping nic/eth0": "avoid"}
    watcher.look()
    fake.port("eth0", carrier_changes=201)
    assert watcher.look(5) == {"nic/member-down nic/eth0": "avoid"} | flapping
    fake.port("eth1", carrier=0)
    fake.port("bond0", carrier=0)
    assert watcher.look(5) == {"nic/link-down nic/bond0": "hold"} | flapping


def test_a_slower_port(fake, watcher):
    fake.port("eth0", speed=-1)
    assert watcher.look(A_WHILE) == {}
    fake.port("eth0", speed=25_000)
    assert watcher.look(A_WHILE) == {"nic/slow nic/eth0": "avoid"}


def test_infiniband(fake, watcher):
    def port(**files):
        write_files(fake.sys / "class/infiniband/mlx5_0/ports/1", files)

    port(
        state="4: ACTIVE", **{"counters/symbol_error": 500, "counters/link_downed": "N/A (no PMA)"}
    )
    watcher.look()
    port(**{"counters/symbol_error": 619})
    assert watcher.look() == {}
    port(**{"counters/symbol_error": 620})
    assert watcher.look() == {"nic/errors nic/mlx5_0:1": "avoid"}
    port(state="2: INIT")
    assert watcher.look(5)["nic/link-down nic/mlx5_0:1"] == "hold"
    assert watcher.faults[1].shared == "infiniband/subnet-manager"


def test_virtual_functions_come_and_go(fake, watcher):
    fake.port("vf0", fake.pci("0000:3b:00.2", "0x020000", physfn=""), carrier=1)
    fake.port("rep0", fake.pci(NIC), carrier=1, phys_port_name="pf0vf0")
    watcher.look()
    fake.port("rep0", carrier=0)
    fake.unplug("0000:3b:00.2")
    shutil.rmtree(fake.sys / "class/net/vf0")
    assert watcher.look(A_WHILE) == {}


@pytest.mark.parametrize("has_driver", [True, False])
def test_a_port_may_move_into_a_container_but_not_lose_its_driver(fake, watcher, has_driver):
    shutil.rmtree(fake.sys / "class/net/eth0")
    if not has_driver:
        (fake.pci(NIC) / "driver").unlink()
    assert watcher.look(A_WHILE) == ({} if has_driver else {"nic/missing nic/eth0": "hold"})


@pytest.mark.parametrize("rebooted", [False, True])
def test_a_vanished_card_is_one_fault_until_a_person_releases_the_node(fake, watcher, rebooted):
    fake.pci("0000:3b:00.1", "0x020000")
    watcher.look()
    fake.unplug(NIC)
    fake.unplug("0000:3b:00.1")
    shutil.rmtree(fake.sys / "class/net/eth0")
    watcher.restart(rebooted)
    assert watcher.look(2) == {}
    assert watcher.look(A_WHILE) == {f"device/missing pci/{NIC}": "hold"}
    watcher.pardon()
    assert watcher.look(A_WHILE) == {}


def test_a_card_at_a_new_address_has_not_vanished(fake, watcher):
    fake.unplug(NIC)
    shutil.rmtree(fake.sys / "class/net/eth0")
    fake.port("eth5", fake.pci("0000:3d:00.0", "0x020000"), carrier=1)
    watcher.restart(rebooted=True)
    assert watcher.look(A_WHILE) == {}


def test_an_unmounted_sysfs_is_not_a_host_without_devices(fake, watcher):
    shutil.rmtree(fake.sys)
    with pytest.raises(CannotRead, match="not mounted"):
        watcher.look()


def test_a_chips_link_and_errors_name_the_chip(fake, watcher):
    watcher.host.known_chips = [chip_at(3, CHIP)]
    fake.pci(CHIP, "0x120000")
    fake.pci(BRIDGE, aer_dev_correctable=aer(7))
    watcher.look()
    fake.pci(CHIP, current_link_width=4)
    fake.pci(BRIDGE, aer_dev_correctable=aer(107))
    wanted = {f"pcie/narrow pci/{CHIP}": "avoid", f"pcie/corrected pci/{BRIDGE}": "avoid"}
    assert watcher.look(2) == wanted
    assert [fault.device for fault in watcher.faults] == [3, 3]


@pytest.mark.parametrize("address", [CHIP, None])
def test_our_own_reset_is_no_fault(fake, watcher, address):
    watcher.host.known_chips = [chip_at(3, address)]
    fake.pci(CHIP, "0x120000")
    fake.pci(BRIDGE, aer_dev_fatal=aer(0))
    watcher.look()
    watcher.host.out_of_service = [3]
    fake.unplug(CHIP)
    fake.pci(BRIDGE, aer_dev_fatal=aer(1))
    assert watcher.look(A_WHILE) == {}
    watcher.host.known_chips = []  # the driver may not list it meanwhile
    assert watcher.look(A_WHILE) == {}
    fake.pci(CHIP, "0x120000")
    watcher.host.out_of_service = []
    assert watcher.look(A_WHILE) == {}


def test_the_drivers_port_to_a_chip_is_not_watched(fake, watcher):
    watcher.host.known_chips = [chip_at(3, CHIP)]
    fake.port("endvnic", fake.pci(CHIP, "0x120000"), carrier=1)
    watcher.look()
    fake.port("endvnic", carrier=0)
    assert watcher.look(A_WHILE) == {}


def test_a_chip_that_is_gone_after_a_reboot(fake, watcher):
    watcher.host.known_chips = [chip_at(3, CHIP)]
    fake.pci(CHIP, "0x120000")
    watcher.look()
    fake.unplug(CHIP)
    assert watcher.look(A_WHILE) == {}, "the chip's own fault code says so"
    watcher.host.known_chips = []
    watcher.restart(rebooted=True)
    assert watcher.look(3) == {f"device/missing pci/{CHIP}": "hold"}


def test_links_that_save_power_are_no_fault(fake, watcher):
    addresses = {"0000:41:00.0": "0x030200", "0000:42:00.0": "0x120000", "0000:43:00.0": "0x010802"}
    for address, pci_class in addresses.items():
        fake.pci(address, pci_class)
    watcher.look()
    for address in (*addresses, NIC):
        fake.pci(address, current_link_speed="2.5 GT/s PCIe")
    fake.pci("0000:43:00.0", **{"power/runtime_status": "suspended"})
    assert watcher.look(A_WHILE) == {f"pcie/slow pci/{NIC}": "avoid"}


@pytest.mark.parametrize(
    ("values", "rises"), [([900, 0, 2], [2]), ([900, 0, 900], []), ([900, 0, 0, 903, 904], [3, 1])]
)
def test_counters_that_start_anew_or_read_zero_for_a_while(fake, watcher, values, rises):
    for value in values:
        fake.write({"devices/system/edac/mc/mc0/ce_count": value})
        watcher.look()
    assert [each.count for each in watcher.symptoms if each.code == "memory/corrected"] == rises


def test_an_uncorrected_error_while_the_agent_was_down_is_found(fake, watcher):
    fake.write({"devices/system/edac/mc/mc0/ue_count": 0})
    watcher.look()
    fake.write({"devices/system/edac/mc/mc0/ue_count": 1})
    watcher.restart()
    assert watcher.look() == {"memory/uncorrected memory": "drain"}


def test_a_copy_is_compared_with_what_both_ends_of_a_link_can_do(tmp_path, fake):
    fake.pci(CHIP, "0x120000", current_link_width=8)
    assert graded(scan(SysfsSource, tmp_path).open) == {f"pcie/narrow pci/{CHIP}": "avoid"}
    fake.pci(BRIDGE, max_link_width=8)
    assert scan(SysfsSource, fake.sys).open == []


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("[1]", "neither"),
        ({"../x": ""}, "no path under"),
        ({"/etc/x": ""}, "no path"),
        ({}, "no copy"),
    ],
)
def test_what_is_no_copy_is_refused(tmp_path, content, complaint):
    (tmp_path / "map").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InvalidInput, match=complaint):
        scan(SysfsSource, tmp_path / "map")


@pytest.mark.data
def test_the_public_sample():
    found = scan(SysfsSource, outside_data("node-health/sysfs/node-exporter.json")).open
    assert {(fault.code, fault.component, fault.count) for fault in found} == {
        ("memory/corrected", "memory", 1),
        ("memory/uncorrected", "memory", 5),
        ("nic/member-down", "nic/eth1", 1),
    }


def veth_scenario(folder):
    def ip(words, carrier=None):
        subprocess.run([program("ip"), "link", *words.split()], check=True)
        if carrier is not None:
            until_blocking(lambda: int((real / "v0/carrier").read_text()) == carrier)

    (folder / "real/sys").mkdir(parents=True)
    subprocess.run(["mount", "-t", "sysfs", "sysfs", folder / "real/sys"], check=True)
    real = folder / "real/sys/class/net"
    ip("add v0 type veth peer name v1")
    ip("set v0 up")
    # A veth has no device, and so it is a container's. This gives the same files one.
    port = folder / "sys/class/net/eth0"
    (port / "device/driver").mkdir(parents=True)
    for file in (real / "v0").iterdir():
        (port / file.name).symlink_to(file)
    watcher, bare = Watcher(folder, SysfsSource), Watcher(folder / "real", SysfsSource)

    expect(watcher.look(A_WHILE), {})  # it has never been up
    ip("set v1 up", carrier=1)
    expect(watcher.look() | bare.look(), {})
    ip("set v1 down", carrier=0)
    expect(watcher.look(5), {"nic/link-down nic/eth0": "hold"})
    expect(bare.look(5), {})
    ip("set v1 up", carrier=1)
    expect(watcher.look(), {})

    for _ in range(5):  # an administrator
        ip("set v0 down")
        expect(watcher.look(5), {})
        ip("set v0 up", carrier=1)
        expect(watcher.look(), {})
    for _ in range(2):  # between two readings
        ip("set v1 down", carrier=0)
        ip("set v1 up", carrier=1)
    expect(watcher.look(), {"nic/flapping nic/eth0": "avoid"})
    ip("delete v0")
    expect(bare.look(A_WHILE), {})


def test_real_veth_pairs(tmp_path):
    in_namespaces(veth_scenario, tmp_path)
