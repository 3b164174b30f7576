"""Overlays, the warning of a loss, `policy diff` and `policy export`."""

import json

import pytest

from ftbus import InvalidInput
from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.policy import check_policy, load_policy
from ftbus_agents.npu.policy.compare import differences, policy_hash
from ftbus_agents.npu.policy.export import export_policy

OVERLAY = """
[levels]
80E18005 = "SeparateNPU"
"[0x00f103b0, 155907, na, na]" = "subhealthfault"
[frequency]
0x80e18005 = { Times = 5, TimeWindow = 3600, FaultHandling = "ManuallySeparateNPU" }
[duration]
81078603 = false
"""


def overlay(folder, text=OVERLAY, encoding="utf-8"):
    (folder / "overlay.toml").write_text(text, encoding)
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_overlay_changes_what_it_names_and_nothing_else(tmp_path, encoding):
    checked = check_policy(overlay(tmp_path, OVERLAY.replace("\n", "\r\n"), encoding))
    changed = {(each.code, each.aspect) for each in differences(load_policy(None), checked.policy)}
    assert changed == {
        ("80E18005", "level"), ("80E18005", "frequency rule"), ("81078603", "duration rule"),
        ("[0x00f103b0,155907,na,na]", "level"),
    }  # fmt: skip
    assert checked.policy.grade(0x80E18005).rule == "set to SeparateNPU in overlay.toml"
    assert not checked.losses


def test_an_overlay_is_applied_after_huaweis_files(tmp_path):
    (tmp_path / "faultCode.json").write_text('{"RestartNPUCodes": ["80E18005", "40F84E00"]}')
    policy = load_policy(overlay(tmp_path))
    assert {code: grade.level for code, grade in policy.codes.items()} == {
        0x80E18005: Level.SEPARATE_NPU, 0x40F84E00: Level.RESTART_NPU,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[level]\n80E18005 = "SeparateNPU"', "did you mean levels"),
        ('80E18005 = "SeparateNPU"', "unknown key"),
        ("levels = 3", "must be a section"),
        ('[levels]\n80E1800G = "SeparateNPU"', "80E1800G.*not a fault code"),
        ('[levels]\n80E18005 = "SeperateNPU"', "did you mean SeparateNPU"),
        ('[levels]\n81078603 = "RestartNPU"', "81078603.*is not one of"),
        ('[levels]\nAB = "RestartNPU"\n0xab = "SeparateNPU"', "given twice"),
        ("[frequency]\n80E18005 = { Times = 5 }", "FaultHandling is missing"),
        ("[duration]\n80E18005 = true", "80E18005"),
        ('[duration]\nAB = { FaultTimout = 5, FaultHandling = "RestartNPU" }', "FaultTimeout"),
        ("[levels]\n80E18005 = SeparateNPU", "line 2"),
    ],
)
def test_a_mistake_in_an_overlay_is_an_error(tmp_path, text, message):
    with pytest.raises(InvalidInput, match=message):
        load_policy(overlay(tmp_path, text))


@pytest.mark.parametrize(
    ("name", "text", "loss"),
    [
        ("faultCode.json", '{"SeparateNPUCodes": ["80E18005"]}', "801 of the 802 built-in codes"),
        ("faultCustomization.json", '{"GraceTolerance": {}}', "built-in frequency rules"),
        ("SwitchFaultCode.json", '{"SeparateFaultCodes": []}', "30 of the 30 built-in switch"),
    ],
)
def test_a_file_that_drops_the_built_in_rest_is_warned_of(tmp_path, name, text, loss):
    (tmp_path / name).write_text(text)
    assert loss in check_policy(tmp_path).losses[0]


@pytest.mark.parametrize("text", ["", OVERLAY])
def test_an_export_reads_back_as_the_same_policy_and_overwrites_nothing(tmp_path, text):
    policy = load_policy(overlay(tmp_path, text))
    export_policy(policy, tmp_path / "out")
    again = check_policy(tmp_path / "out")
    assert not [*differences(policy, again.policy), *again.findings]
    assert policy_hash(again.policy) == policy_hash(policy)
    assert (policy_hash(policy) == policy_hash(load_policy(None))) == (not text)
    with pytest.raises(InvalidInput, match="exists"):
        export_policy(policy, tmp_path / "out")


def test_check_and_diff_show_what_a_one_code_file_loses(cluster, tmp_path):
    (tmp_path / "faultCode.json").write_text('{"SeparateNPUCodes": ["80E18005"]}')
    checked = cluster.run("policy", "check", tmp_path)
    assert checked.returncode == 0 and "drops 801 of the 802" in checked.stdout
    compared = cluster.run("policy", "diff", tmp_path, "--json")
    found = json.loads(compared.stdout)["differences"]
    assert (compared.returncode, sum(each["new"] is None for each in found)) == (1, 801)
    assert {
        "code": "80E18005",
        "aspect": "level",
        "old": "RestartNPU",
        "new": "SeparateNPU",
    } in found
