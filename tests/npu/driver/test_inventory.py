import _ctypes
from pathlib import Path

import pytest

from ftbus.errors import InvalidInput
from ftbus.events.catalog.npu import Chip, VirtualChip
from ftbus_agents.npu.driver import library
from ftbus_agents.npu.driver.config import RealChips
from ftbus_agents.npu.driver.interface import FatalDriverError
from ftbus_agents.npu.observations import (
    ChipAlarm,
    ChipsFound,
    DriverRestored,
    Dropped,
    ProbeFailed,
    Reading,
)
from tests.support.fake_dcmi import AFTER_RESET
from tests.support.waiting import until

pytestmark = pytest.mark.cc

CODE = 0x80E18005


async def test_an_a3_is_described_in_full(fake, watch):
    dcmi = fake("910A3")
    dcmi.set_vnpus(3, "vir10_3c_16g_nm")
    dcmi.set_ips(4, "169.254.0.1", "2001:db8::4")
    dcmi.set_ips(5, "fe80::1")
    dcmi.chips[6].super_pod = dcmi.chips[6].sdid = 0xFFFFFFFF
    chips = (await (await watch(dcmi)).next(ChipsFound, since=0)).chips
    resource = "Ascend910-10c.3cpu.16g.ndvpp"
    assert chips[3] == Chip(
        device=3,
        logic_id=2,
        card=2,
        index_in_card=1,
        family="910A3",
        model="Ascend910",
        die_id="A0000003-00000001-00000002-00000003-00000ABC",
        ip="192.0.2.4",
        super_pod=7,
        sdid=0x01450003,
        reset_group=(2, 3, 10, 11),
        vnpus=(VirtualChip(id=100, resource=resource, name=f"{resource}-100-3"),),
        pci_address="0000:c4:00.0",
    )
    assert (chips[4].ip, chips[5].ip) == ("2001:db8::4", None)
    assert (chips[6].super_pod, chips[6].sdid) == (None, None)


@pytest.mark.parametrize(
    ("model", "call"),
    [("910B", "dcmi_get_device_pcie_info_v2"), ("950", "dcmiv2_get_device_pcie_info")],
)
async def test_a_pci_address_is_spelt_as_in_sysfs_or_left_out(fake, watch, model, call):
    dcmi = fake(model)
    dcmi.chips[0].pci[:] = (0x1A, 0x0B, 0x1F, 7)
    dcmi.chips[1].pci[:] = (0, 0, 0, 0)
    dcmi.fail(call, -8255, device=2)
    dcmi.fail(call, -8005, device=3)
    addresses = [chip.pci_address for chip in (await watch(dcmi)).chips[:5]]
    assert addresses == ["001a:0b:1f.7", None, None, None, "0000:c5:00.0"]


@pytest.mark.parametrize(
    ("model", "family", "product", "group"),
    [
        ("910", "910", None, (0, 1, 2, 3)),
        ("910B-PCIe", "910B", None, (3,)),
        ("310", "310", None, (3,)),
        ("310P", "310P", "Atlas 300I Duo", (2, 3)),
    ],
)
async def test_each_family_resets_the_group_that_it_names(
    fake, watch, model, family, product, group
):
    dcmi = fake(model)
    watching = await watch(dcmi)
    chip = watching.chips[3]
    assert (chip.family, chip.product, chip.reset_group) == (family, product, group)
    assert (await watching.reset(3)).devices == group
    assert tuple(chip.phy for chip in dcmi.chips if chip.resets) == group
    assert not watching.all(ProbeFailed)


async def test_an_old_driver_is_polled_with_the_calls_that_it_has(fake, watch):
    dcmi = fake("910B", old_driver=True)
    watching = await watch(dcmi)
    dcmi.raise_fault(1, CODE)
    await watching.next(Reading, device=1, codes={CODE: ""})
    assert (watching.chips[1].model, watching.chips[1].die_id) == ("910B3", None)
    assert not watching.all(ProbeFailed)


async def test_a_missing_library_is_one_clear_error(tmp_path, watch):
    with pytest.raises(InvalidInput, match=r"cannot load libdcmi\.so .*No such file.*--simulate"):
        await watch(RealChips(tmp_path))


async def test_another_library_is_one_clear_error(tmp_path, watch):
    with pytest.raises(InvalidInput, match="is not Ascend's DCMI library: it has no dcmi_init"):
        await watch(RealChips(Path(_ctypes.__file__)))


def test_the_usual_places_are_tried_in_turn(dcmi, tmp_path, monkeypatch):
    places = (str(tmp_path / "a.so"), str(tmp_path / "b.so"))
    monkeypatch.setattr(library, "SEARCH", places)
    with pytest.raises(FatalDriverError, match=r"a\.so.*b\.so"):
        library.DcmiLibrary(None, announce=lambda call: None)
    monkeypatch.setattr(library, "SEARCH", (*places, str(dcmi.library)))
    library.DcmiLibrary(None, announce=lambda call: None).call("dcmi_init")
    assert dcmi.calls("dcmi_init")


async def test_an_unknown_model_is_one_clear_error(dcmi, watch):
    for chip in dcmi.chips:
        chip.name = b"610"
    with pytest.raises(InvalidInput, match="'610' is not supported"):
        await watch(dcmi)


async def test_a_driver_that_is_not_ready_or_has_no_chips_is_waited_for(dcmi, watch):
    dcmi.fail("dcmi_init", -8020)
    for chip in dcmi.chips:
        chip.listed = False
    watching = await watch(dcmi)
    assert watching.seen == [
        ProbeFailed(None, "dcmi_init", "returned -8020 (DCMI_ERR_CODE_RESOURCE_OCCUPIED)")
    ]
    dcmi.mend()
    await watching.next(ProbeFailed, reason="the driver lists no chips")
    for chip in dcmi.chips:
        chip.listed = True
    await watching.next(Reading, device=7)
    assert len(watching.all(DriverRestored)) == 1
    assert not watching.all(Dropped)
    assert not dcmi.calls("dcmi_set_device_reset")


async def test_a_chip_that_is_down_at_the_start_is_listed_with_its_group(dcmi, watch):
    dcmi.chips[0].dropped = True
    watching = await watch(dcmi)
    sick = watching.chips[0]
    assert (sick.family, sick.die_id, sick.reset_group) == ("910B", None, tuple(range(8)))
    await watching.next(Dropped, device=0)
    dcmi.chips[0].dropped = False
    await watching.next(Reading, device=0)
    assert watching.chips[0].model == "910B3"


async def test_a_swapped_card_is_announced_before_its_clean_reading(dcmi, watch):
    dcmi.raise_fault(2, CODE)
    watching = await watch(dcmi)
    await watching.next(Reading, device=2)
    dcmi.swap(2)
    clean = await watching.next(Reading, device=2, codes={})
    first, second = watching.all(ChipsFound)
    assert first.chips[2].die_id != second.chips[2].die_id
    assert watching.seen.index(second) < watching.seen.index(clean)


async def test_new_vnpus_appear_but_a_failed_query_changes_nothing(dcmi, watch):
    watching = await watch(dcmi, poll_s=0.005)
    before = watching.chips
    dcmi.fail("dcmi_get_device_die_v2", -8005)
    dcmi.fail("dcmi_get_device_ip", -8006)
    dcmi.set_vnpus(7, "vir05_1c_16g")
    await until(lambda: watching.chips[7].vnpus)
    assert watching.chips[:7] == before[:7]


async def test_chips_keep_their_identity_when_logic_ids_change(dcmi, watch):
    watching = await watch(dcmi)
    dies = [chip.die_id for chip in watching.chips]
    dcmi.hang(AFTER_RESET)
    reset = watching.reset(0)
    await until(lambda: dcmi.calls(AFTER_RESET))
    for chip in dcmi.chips:
        chip.logic = (chip.logic + 3) % 8
    dcmi.mend()
    assert (await reset).devices == tuple(range(8))
    assert [chip.logic_id for chip in watching.chips] == [c.logic for c in dcmi.chips]
    assert all([chip.die_id for chip in found.chips] == dies for found in watching.all(ChipsFound))
    dcmi.raise_fault(5, CODE)
    assert (await watching.next(ChipAlarm)).device == 5


async def test_a_910_that_lost_a_chip_at_boot_checks_both_rings(fake, watch, sleeper):
    """Logic ids close the gap, so the first chip of the second ring seems to be in the first."""
    dcmi = fake("910")
    dcmi.chips[1].listed = False
    for logic, chip in enumerate(chip for chip in dcmi.chips if chip.listed):
        chip.logic = logic
    dcmi.set_holders(4, sleeper.pid)
    await (await watch(dcmi)).reset(5)
    assert not dcmi.calls("dcmi_set_device_reset")
