"""The files in released/ were written by commit 6098323. They must open, and keep their format."""

import json
import shutil
from pathlib import Path

from ftbus_agents.npu.driver.simulator import SimulatedHardware
from ftbus_agents.npu.health import NodeHealth
from ftbus_agents.npu.policy import load_policy

RELEASED = Path(__file__).with_name("released")


def test_released_health_is_restored_and_saved_in_the_same_format():
    saved = json.loads((RELEASED / "health.json").read_text())
    health = NodeHealth(load_policy(None), saved)
    assert set(health.faults) == {(0, "80E18005"), (0, "[0x08520003,na,cpu,na]")}
    saved["chips"][0]["episodes"][0]["unconfirmed"] = True  # until the chip is read again
    for chip in saved["chips"]:
        chip["chip"]["pci_address"] = None  # a later field, which the release ignores
    assert health.save() == saved


def test_released_simulated_chips_are_read_and_saved_in_the_same_format(tmp_path):
    copy = Path(shutil.copy(RELEASED / "chips.json", tmp_path))
    saved = json.loads(copy.read_text())
    hardware = SimulatedHardware(tmp_path)
    assert hardware.chip(2).faults == {"80E18005": 2}
    hardware.set_boot_time(3)
    assert json.loads(copy.read_text()) == saved | {"boot_s": 3}
