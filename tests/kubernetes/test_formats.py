"""What goes into MindCluster's ConfigMaps. No server."""

import json
from datetime import UTC, datetime

import pytest
from lightkube.resources.core_v1 import ConfigMap

from ftbus import Event, catalog
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.core.cluster import ManagedJob
from ftbus_agents.scheduler.kubernetes.mindcluster import plugin
from ftbus_agents.scheduler.kubernetes.mindcluster.deviceinfo import device_info, device_info_cfg
from ftbus_agents.scheduler.kubernetes.mindcluster.formats import Version, check_code, go_json
from ftbus_agents.scheduler.kubernetes.mindcluster.resetconfig import (
    JobFault,
    RankDevice,
    ResetInfo,
    advance,
    fault_config,
    find_job_fault,
    read_reset_config,
    reset_config,
)
from ftbus_agents.scheduler.kubernetes.pods import Seat
from tests.support.needs import outside_data

npu, resets = catalog.npu, catalog.resets
NOW = 1700000000
RANKS = (RankDevice(3, 3, "80E18005"),)
RESETTING = ResetInfo(RANKS, "unrecovered", "reset", "reset", 1)


def fleet(*conditions, chips=8, family="910B"):
    """One node, n1, whose chips reset in fours, and have logic ids 100 above their own."""
    listed = [
        npu.Chip(device=n, logic_id=100 + n, card=n, family=family, reset_group=range(g, g + 4))
        for n in range(chips)
        for g in [n - n % 4]
    ]
    time = datetime.fromtimestamp(NOW, UTC)
    common = {"id": "e", "time": time, "stored": time, "severity": "info", "node": "n1"}
    return Fleet(
        Event(space=kind.space, name=kind.name, condition=str(n), payload=dict(payload), **common)
        for n, (kind, payload) in enumerate([(npu.NPU_INVENTORY, {"chips": listed}), *conditions])
    )


def fault(device, level, code="80E18005", **fields):
    return npu.NPU_FAULT, {"device": device, "code": code, "level": level, **fields}


def lists(*conditions, used=(), version=Version.V6, **node):
    data = device_info(fleet(*conditions, **node).nodes["n1"], used, version, NOW)
    found = json.loads(data["DeviceInfoCfg"])["DeviceInfo"]["DeviceList"]
    return {key.removeprefix("huawei.com/"): value for key, value in found.items()}


def sample(name):
    return outside_data(f"ascend/configmaps/{name}").read_text()


def vectors():
    lines = map(json.loads, sample("go-json-vectors.jsonl").rstrip().split("\n"))
    return {line["name"]: line for line in lines}


@pytest.mark.data
def test_json_and_check_codes_are_those_of_go():
    for vector in vectors().values():
        text = go_json(json.loads(vector["bytes"]))
        assert (text, check_code(text)) == (vector["bytes"], vector["sha256"])


@pytest.mark.data
@pytest.mark.parametrize(
    ("name", "right"), [("8npu", True), ("a3-faults", True), ("edited-BADSUM", False)]
)
def test_the_check_codes_of_huaweis_samples(name, right):
    theirs = json.loads(sample(f"deviceinfo-{name}.json"))
    shuffled = dict(reversed(theirs["DeviceInfo"]["DeviceList"].items()))
    ours = json.loads(device_info_cfg(shuffled, theirs["DeviceInfo"]["UpdateTime"]))
    assert (ours["CheckCode"] == theirs["CheckCode"]) is right


@pytest.mark.data
def test_the_faults_of_a_real_node_give_its_device_info_byte_for_byte():
    levels = {"A8028801": "SeparateNPU", "A4028801": "NotHandleFault"}
    levels |= {"80E18402": "SeparateNPU", "80E18401": "NotHandleFault"}
    node = fleet(
        *(fault(4, level, code, first=1744167455.784) for code, level in levels.items()),
        fault(0, "PreSeparateNPU", "81078603", track="network", first=1744168468.259),
        family="910A3",
    ).nodes["n1"]
    data = device_info(node, (), Version.MASTER, 1744182144)
    assert data["DeviceInfoCfg"] == sample("deviceinfo-a3-faults.json").strip()


@pytest.mark.data
@pytest.mark.parametrize(
    ("version", "fields"), [(Version.V6_RC3, 3), (Version.V6, 5), (Version.MASTER, 6)]
)
def test_each_version_has_its_own_reset_fields(version, fields):
    data, vector = reset_config(RESETTING, version, NOW), vectors()[f"reset-{fields}-fields"]
    assert (data["reset.json"], data["checkCode"]) == (vector["bytes"], vector["sha256"])


@pytest.mark.data
def test_an_empty_reset_and_a_list_of_faulty_ranks():
    empty = reset_config(ResetInfo(), Version.V6_RC3, NOW)
    assert empty["checkCode"] == vectors()["reset-empty"]["sha256"]
    ranks = fault_config(ResetInfo((RankDevice(0, 4, ""), RankDevice(1, 5, ""))), NOW)
    assert ranks["checkCode"] == vectors()["fault-npus"]["sha256"]


@pytest.mark.data
def test_a_reset_has_the_keys_of_huaweis_sample_in_their_order():
    theirs = json.loads(sample("reset-unrecovered.json"))
    ours = json.loads(reset_config(RESETTING, Version.V6_RC3, NOW)["reset.json"])
    assert [*ours, *ours["RankList"][0]] == [*theirs, *theirs["RankList"][0]]


@pytest.mark.parametrize(
    ("level", "idle", "in_use"),
    [
        ("NotHandleFault", False, False),
        ("SubHealthFault", False, False),
        ("RestartRequest", True, True),
        ("RestartBusiness", True, True),
        ("FreeRestartNPU", True, False),
        ("RestartNPU", True, True),
        ("PreSeparateNPU", True, False),
        ("SeparateNPU", True, True),
        ("ManuallySeparateNPU", True, True),
    ],
)
def test_which_levels_make_a_chip_unhealthy(level, idle, in_use):
    assert bool(lists(fault(1, level))["Ascend910-Unhealthy"]) is idle
    assert bool(lists(fault(1, level), used={1})["Ascend910-Unhealthy"]) is in_use


def node_fault(impact, **fields):
    payload = {"source": "bmc", "component": "fan/1", "code": "failed", "impact": impact}
    return catalog.node.NODE_FAULT, payload | fields


@pytest.mark.parametrize(
    ("impact", "unhealthy"),
    [("note", []), ("avoid", []), ("hold", [1]), ("drain", [1]), ("abort", [0, 1])],
)
def test_a_fault_of_the_node_gives_every_chip_the_like_level(impact, unhealthy):
    found = lists(node_fault(impact), node_fault("avoid", code="slow"), used={0}, chips=2)
    assert found["Ascend910-Unhealthy"] == ",".join(f"Ascend910-{each}" for each in unhealthy)
    assert [each["fault_code"] for each in json.loads(found["Ascend910-Fault"])] == ["", ""]


def test_a_fault_of_one_chips_link_leaves_the_other_chips_and_the_chips_own_codes():
    conditions = node_fault("abort", device=3), fault(3, "SubHealthFault")
    [entry] = json.loads(lists(*conditions)["Ascend910-Fault"])
    assert (entry["npu_name"], entry["fault_level"]) == ("Ascend910-3", "SeparateNPU")
    assert entry["fault_code"] == "80E18005"
    assert find_job_fault(JOB, fleet(*conditions)).policy == "isolate"


def test_free_chips_are_the_healthy_and_unused_sorted_as_text():
    found = lists(fault(0, "RestartNPU"), used=set(range(3, 10)), chips=11)
    assert found["Ascend910"] == "Ascend910-1,Ascend910-10,Ascend910-2"


def test_fault_times_came_with_version_6():
    def item(version):
        hit_twice = [fault(1, "RestartNPU", "020001002")] * 2
        (only,) = json.loads(lists(*hit_twice, version=version)["Ascend910-Fault"])
        return only

    assert item(Version.V6_RC3)["fault_code"] == "20001002"
    assert item(Version.V6).keys() - item(Version.V6_RC3).keys() == {"fault_time_and_level_map"}


def test_isolated_chips_and_those_under_reset_are_listed():
    order = {"devices": [4, 5], "faults": [], "start_by": 0, "deadline": 0}
    conditions = (
        (resets.DEVICE_ISOLATED, {"device": 2, "reason": ""}),
        (resets.RESET_ORDERED, order),
    )
    found = lists(*conditions)
    assert found["Ascend910-Recovering"] == "Ascend910-4,Ascend910-5"
    assert found["Ascend910-Unhealthy"] == "Ascend910-2,Ascend910-4,Ascend910-5"
    data = device_info(fleet(*conditions).nodes["n1"], (), Version.V6, NOW)
    assert data["ManuallySeparateNPU"] == "Ascend910-2"


def test_a_310p_has_no_network_and_no_recovering_list():
    assert list(lists(family="310P")) == ["Ascend310P", "Ascend310P-Fault", "Ascend310P-Unhealthy"]
    assert [next(iter(lists(family=each))) for each in ("950", "310B")] == ["npu", "Ascend310"]


JOB = ManagedJob("train", "a", seats={"n1": tuple(Seat(device=n, rank=8 + n) for n in (2, 3, 4))})


def test_a_hit_lists_the_jobs_chips_in_the_whole_reset_group():
    hit = find_job_fault(JOB, fleet(fault(3, "RestartBusiness"), fault(7, "RestartNPU")))
    assert hit == JobFault("restart", (RankDevice(10, 102, ""), RankDevice(11, 103, "80E18005")))


@pytest.mark.parametrize("level", ["SubHealthFault", "FreeRestartNPU", "PreSeparateNPU"])
def test_a_job_that_runs_on_is_not_hit(level):
    assert find_job_fault(JOB, fleet(fault(3, level))) is None


def test_a_reset_request_raises_the_policy():
    request = resets.RESET_REQUESTED, {"devices": [0, 1, 2, 3], "faults": []}
    assert find_job_fault(JOB, fleet(fault(3, "RestartRequest"), request)).policy == "reset"


@pytest.mark.parametrize(
    ("policies", "expected"),
    [
        (["restart"], ("unrecovered", "restart", "restart", 1)),
        (["restart_request", None], ("recovered", "restart_request", "restart_request", 1)),
        (["restart_request", "reset"], ("unrecovered", "reset", "restart_request", 1)),
        (["reset", "restart"], ("unrecovered", "reset", "reset", 1)),
        (["restart", None, "reset"], ("unrecovered", "reset", "reset", 2)),
        (["reset", "isolate", None, "restart"], ("failed", "isolate", "reset", 1)),
        (["isolate"], ("", "", "", 0)),
    ],
)
def test_the_transitions_of_a_reset_config(policies, expected):
    state = ResetInfo()
    for policy in policies:
        state = advance(state, policy and JobFault(policy, RANKS))
        assert read_reset_config(reset_config(state, Version.V6, NOW)) == state
    assert (state.status, state.policy, state.initial_policy, state.retries) == expected


@pytest.mark.parametrize("text", ["", "{", "[]", '{"DeviceInfo":{"DeviceList":null}}'])
def test_a_device_map_that_cannot_be_read_is_still_the_plugins(text):
    manifest = {"metadata": {"name": "mindx-dl-deviceinfo-n1"}, "data": {"DeviceInfoCfg": text}}
    found = plugin.read_device_map(ConfigMap.from_dict(manifest))
    assert (found.node, found.ours, found.resetting) == ("n1", None, ())


def test_only_jobs_on_chips_that_the_plugin_resets_are_left_to_it():
    beside = ManagedJob("beside", "b", seats={"n1": (Seat(device=7),)})
    jobs = plugin.defer_to_plugin([JOB, beside], [plugin.DeviceInfoMap("n1", resetting=(2, 3))])
    assert {job.name for job in jobs if not job.unmanaged} == {"beside"}
