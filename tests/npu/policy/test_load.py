import json

import pytest

from ftbus.errors import InvalidInput
from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.policy import check_policy, load_policy
from ftbus_agents.npu.policy.rules import DurationRule, FrequencyRule
from tests.support.needs import outside_data

CODES, RULES, SWITCH = "faultCode.json", "faultCustomization.json", "SwitchFaultCode.json"
FREQUENCY = {
    "EventId": ["80E18005"],
    "TimeWindow": 3600,
    "Times": 2,
    "FaultHandling": "ManuallySeparateNPU",
}
DURATION = {
    "EventId": ["81078603"],
    "FaultTimeout": 5,
    "RecoverTimeout": 9,
    "FaultHandling": "SeparateNPU",
}
CLEAN = {
    CODES: {"RestartNPUCodes": ["80E18005", "81998008"], "SubHealthFaultCodes": ["020000002"]},
    RULES: {
        "GraceTolerance": {"WaitDeviceResetTime": 90},
        "FaultFrequency": [FREQUENCY],
        "FaultDuration": [DURATION],
    },
    SWITCH: {"ResetFaultCodes": ["[0x00f103b0,155907,L2,na]"]},
}


@pytest.fixture
def check(tmp_path):
    def write_and_check(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return check_policy(tmp_path)

    return write_and_check


def levels(table):
    return {code: grade.level for code, grade in table.items()}


def only_finding(checked):
    (finding,) = checked.findings
    return finding


@pytest.mark.data
def test_the_built_in_policy_equals_huaweis_newest():
    ours, theirs = load_policy(None), load_policy(outside_data("ascend/policy/master-2026-08"))
    assert (len(theirs.codes), len(theirs.switch_codes), len(theirs.frequency)) == (802, 30, 43)
    assert levels(ours.codes) == levels(theirs.codes)
    assert levels(ours.switch_codes) == levels(theirs.switch_codes)
    assert (ours.frequency, ours.duration) == (theirs.frequency, theirs.duration)
    assert ours.boot_s == theirs.boot_s


@pytest.mark.data
@pytest.mark.parametrize("version", ["2023-12", "v6.0.0-RC3", "master-2026-08"])
def test_huaweis_files_load_with_nothing_skipped(version):
    folder = outside_data(f"ascend/policy/{version}")
    checked = check_policy(folder)
    assert set(checked.files.values()) == set(folder.iterdir())
    assert checked.findings
    assert not any(finding.skipped for finding in checked.findings)
    expected = {}
    lists = json.loads((folder / CODES).read_text())
    for level in Level:
        expected |= {int(code, 16): level for code in lists.get(f"{level}Codes", [])}
    assert levels(checked.policy.codes) == expected


@pytest.mark.parametrize(
    ("code", "level"),
    [
        (0x40F84E00, Level.RESTART_NPU),
        (0x80E01801, Level.RESTART_BUSINESS),
        (0x80E18401, Level.NOT_HANDLE),
        (0x80E18402, Level.SEPARATE_NPU),
        (0x80C98009, Level.RESTART_REQUEST),
        (0x8C084E00, Level.FREE_RESTART_NPU),
        (0x81078605, Level.SUB_HEALTH),
        (0x110001024, Level.PRE_SEPARATE_NPU),
        (0xA2301001, Level.SEPARATE_NPU),
    ],
)
def test_built_in_levels(code, level):
    assert load_policy(None).grade(code, severity=0).level is level


def test_unlisted_codes_go_by_severity_except_on_the_network(check):
    policy = check(CODES, CLEAN[CODES]).policy
    graded = [policy.grade(0x1234, severity).level for severity in (0, 1, 2, 3, 4, None)]
    assert graded == [Level.NOT_HANDLE] * 2 + [Level.SEPARATE_NPU] * 4
    assert policy.grade(0x81078603, 0).level is Level.PRE_SEPARATE_NPU


def test_a_file_replaces_its_whole_counterpart_and_no_other(check):
    policy, built_in = check(RULES, {"FaultDuration": [DURATION]}).policy, load_policy(None)
    assert policy.frequency == {}
    assert policy.duration == {0x81078603: DurationRule(5, 9, Level.SEPARATE_NPU)}
    assert (policy.codes, policy.switch_codes) == (built_in.codes, built_in.switch_codes)


@pytest.mark.parametrize("name", CLEAN)
def test_a_lone_file_is_told_by_its_name_or_its_keys(tmp_path, name):
    for path in (tmp_path / name.upper(), tmp_path / "site.json"):
        path.write_text(json.dumps(CLEAN[name]))
        assert check_policy(path).files == {name: path}


def mapped(value, change):
    if isinstance(value, dict):
        return {key: mapped(each, change) for key, each in reversed(value.items())}
    return [mapped(each, change) for each in value] if isinstance(value, list) else change(value)


def respelled(change):
    return lambda text: json.dumps(mapped(json.loads(text), change)).encode()


def is_code(value):
    return isinstance(value, str) and value[0].isdigit()


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "lower case": lambda text: text.lower().encode(),
    "upper case": lambda text: text.upper().encode(),
    "0x": respelled(lambda value: f"0x{value}" if is_code(value) else value),
    "padded strings": respelled(lambda value: f" {value} "),
    "bare numbers": respelled(lambda value: int(value) if str(value).isdigit() else value),
    "floats": respelled(lambda value: float(value) if isinstance(value, int) else value),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_give_the_same_policy(tmp_path, form):
    for name, content in CLEAN.items():
        (tmp_path / name).write_text(json.dumps(content))
    clean = load_policy(tmp_path)
    assert clean.boot_s == 90
    assert clean.frequency == {0x80E18005: FrequencyRule(2, 3600, Level.MANUALLY_SEPARATE_NPU)}
    for name, content in CLEAN.items():
        (tmp_path / name).write_bytes(SAVED_AS[form](json.dumps(content, indent=1)))
    checked = check_policy(tmp_path)
    assert checked.policy == clean
    assert not any(finding.skipped for finding in checked.findings)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (CODES, "", "is empty"),
        (CODES, '{\n"RestartNPUCodes": ["1",]}', "line 2, column"),
        (CODES, "[]", "top level: expected an object"),
        (CODES, '{"RestartNPUCodes": "80E18005"}', "RestartNPUCodes: expected a list"),
        (CODES, '{"RestartNPUCodes": [80E18005]}', r"RestartNPUCodes\[0\].*quote it"),
        (CODES, '{"RestartNPUCodes": [2162262021]}', 'decimal or hex.*"80E18005"'),
        (CODES, '{"RestartNPUCodes": ["1"], "restartnpucodes": ["2"]}', "two spellings"),
        (CODES, '{"RestartNPUCodes": ["1"], "RestartNPUCodes": ["2"]}', "given twice"),
        (RULES, '{"FaultFrequency": [3]}', r"FaultFrequency\[0\]: expected an object"),
        (RULES, '{"GraceTolerance": []}', "GraceTolerance: expected an object"),
        (SWITCH, '{"ResetFaultCodes": {}}', "ResetFaultCodes: expected a list"),
    ],
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_place(check, name, text, words):
    with pytest.raises(InvalidInput, match=f"{name}.*{words}"):
        check(name, text)


def test_a_path_with_no_policy_is_refused(tmp_path, check):
    with pytest.raises(InvalidInput, match="No such file"):
        load_policy(tmp_path / "absent")
    with pytest.raises(InvalidInput, match=r"has none of .*did you mean faultCode\.json"):
        check("faultCodes.json", {"NotHandleFaultCodes": []})
    with pytest.raises(InvalidInput, match="cannot tell which"):
        load_policy(tmp_path / "faultCodes.json")


def test_a_misnamed_file_beside_a_good_one_is_found(tmp_path, check):
    for name in ("fault_customization.json", "package.json", "faultCode.old.json"):
        (tmp_path / name).write_text("{}")
    finding = only_finding(check(CODES, CLEAN[CODES]))
    assert finding.skipped
    assert RULES in finding.message


@pytest.mark.parametrize(
    ("lists", "level", "skipped", "words"),
    [
        ({"RestartNPUCodes": ["AB", "80G1"]}, Level.RESTART_NPU, True, '"80G1" is not a hex'),
        ({"RestartNPUCodes": ["AB", "F" * 16]}, Level.RESTART_NPU, True, "is not a hex"),
        ({"RestartNPUCodes": ["AB", True]}, Level.RESTART_NPU, True, "true is not a hex"),
        ({"RestartNPUCodes": ["AB", "ab"]}, Level.RESTART_NPU, False, "twice"),
        ({"RestartNPUCodes": ["0xAB"]}, Level.RESTART_NPU, False, "only form MindCluster"),
        ({"RestartNPUCodes": ["AB"], "_comment": "x"}, Level.RESTART_NPU, False, "comment"),
        (
            {"SubHealthFaultCodes": ["AB"], "NotHandleFaultCodes": ["AB"]},
            Level.SUB_HEALTH,
            False,
            "higher level, SubHealthFault",
        ),
        (
            {"RestartNPUCodes": ["AB"], "SeperateNPUCodes": ["AB"]},
            Level.RESTART_NPU,
            True,
            "did you mean SeparateNPUCodes?",
        ),
        (
            {"RestartNPUCodes": ["AB"], "SeparateNPUNetworkCodes": ["AB"]},
            Level.RESTART_NPU,
            True,
            "not a network code",
        ),
    ],
)
def test_oddities_in_a_table_are_found(check, lists, level, skipped, words):
    checked = check(CODES, lists)
    assert levels(checked.policy.codes) == {0xAB: level}
    assert only_finding(checked).skipped is skipped
    assert words in only_finding(checked).message


@pytest.mark.parametrize(
    ("key", "level", "findings"),
    [
        ("RestartNPUCodes", Level.NOT_HANDLE, 1),
        ("SeparateNPUCodes", Level.SEPARATE_NPU, 0),
        ("SubHealthFaultNetworkCodes", Level.SUB_HEALTH, 0),
    ],
)
def test_a_network_code_never_asks_for_a_restart(check, key, level, findings):
    checked = check(CODES, {key: ["81078603"]})
    assert (checked.policy.grade(0x81078603).level, len(checked.findings)) == (level, findings)


def test_switch_codes(check):
    checked = check(
        SWITCH,
        {
            "ResetFaultCodes": ["[0x1,,L2,na]", "[0x2,1,na]", f"[0x3,{'1' * 40},na,na]"],
            "NotHandleFaultCodes": ["[0x1,,L2,na]"],
            "PreSeparateFaultCodes": ["[0x1,na,L2,na]"],
        },
    )
    assert levels(checked.policy.switch_codes) == {
        "[0x1,,L2,na]": Level.SEPARATE_NPU,
        "[0x1,na,L2,na]": Level.PRE_SEPARATE_NPU,
    }
    skipped = [finding.place for finding in checked.findings if finding.skipped]
    assert skipped == ["ResetFaultCodes[1]", "ResetFaultCodes[2]"]


@pytest.mark.parametrize(
    ("section", "key", "good", "bad"),
    [
        ("FaultFrequency", "TimeWindow", [60, 864000], [59, 864001, None, "1h"]),
        ("FaultFrequency", "Times", [1, 100], [0, 101, 2.5, True]),
        ("FaultFrequency", "ReleaseTimeWindow", [None, 0, 60, 2**32], [59, 2**32 + 1]),
        ("FaultFrequency", "FaultHandling", list(Level), ["Separate", None]),
        ("FaultFrequency", "EventId", [["1"]], [None]),
        ("FaultDuration", "FaultTimeout", [None, 0, 600], [-1, 601]),
        ("FaultDuration", "RecoverTimeout", [None, 0, 86400], [-1, 86401]),
        ("FaultDuration", "FaultHandling", ["SeparateNPU"], ["ManuallySeparateNPU"]),
    ],
)
def test_a_rule_out_of_range_is_dropped_and_found(check, section, key, good, bad):
    rule = FREQUENCY if section == "FaultFrequency" else DURATION
    for value in good + bad:
        checked = check(RULES, {section: [rule | {key: value}]})
        kept = bool(checked.policy.frequency or checked.policy.duration)
        dropped = [each.place for each in checked.findings if each.skipped]
        assert (kept, dropped) == ((False, [f"{section}[0]"]) if not kept else (True, []))
        assert kept == any(value is each for each in good), value


def test_the_first_valid_rule_for_a_code_wins(check):
    rules = [FREQUENCY | {"Times": times} for times in (0, 4, 5)]
    checked = check(RULES, {"FaultFrequency": rules})
    assert checked.policy.frequency[0x80E18005].times == 4
    places = [finding.place for finding in checked.findings]
    assert places == ["FaultFrequency[0]", "FaultFrequency[2].EventId[0]"]


def test_a_grace_value_out_of_range_takes_its_default(check):
    grace = {"WaitDeviceResetTime": 181, "WaitProcessReadCMTime": 5, "WaitFaultSelfHealingTime": 30}
    checked = check(RULES, {"GraceTolerance": grace})
    assert checked.policy.boot_s == 150
    assert "60..180" in only_finding(checked).message
