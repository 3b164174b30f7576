"""Reading pods and nodes. No server."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightkube.resources.core_v1 import Node, Pod

from ftbus import catalog
from ftbus.workload.identity import Overrides, identify
from ftbus_agents.scheduler.core.cluster import Host
from ftbus_agents.scheduler.kubernetes.nodes import condition_patch, read_node, taint_patch
from ftbus_agents.scheduler.kubernetes.pods import read_pod, read_seats, seated_by_die_id
from tests.kubernetes.site import pod

CONFIGURATION = "ascend.kubectl.kubernetes.io/ascend-910-configuration"
OF_A_950 = "ascend.kubectl.kubernetes.io/ascend-npu-configuration"
CCE = "cce.kubectl.kubernetes.io/ascend-1980-configuration"


def read(*arguments, phase="Running", **options):
    manifest = pod("p", *arguments, uid="u1", **options)
    return read_pod(Pod.from_dict(manifest | {"status": {"phase": phase}}))


def owned_by(kind):
    owner = {"apiVersion": "v1", "kind": kind, "name": "boss", "uid": "b", "controller": True}
    return {"ownerReferences": [owner]}


def field(path):
    return {"fieldRef": {"fieldPath": path}}


@pytest.mark.parametrize(
    "env",
    [
        {"FTBUS_JOB": "llama", "MINDX_TASK_ID": "uid-7"},
        {"MINDX_TASK_ID": "uid-7"},
        {"FTBUS_JOB": " ", "MINDX_TASK_ID": "uid-7"},
        {"FTBUS_JOB": " llama ", "FTBUS_ATTEMPT": "3"},
    ],
)
def test_a_pod_is_named_as_its_ranks_name_themselves(env):
    member, rank = read(chips=[0], env=env), identify(env, Overrides(), "unnamed")
    assert (member.job, member.attempt) == (rank.job, rank.attempt)


@pytest.mark.parametrize(
    ("options", "job"),
    [
        ({"env": {"FTBUS_JOB": field("metadata.labels['run']")}, "labels": {"run": "r"}}, "r"),
        ({"env": {"FTBUS_JOB": field("metadata.uid")}}, "u1"),
        ({"env": {"NS": field("metadata.namespace"), "FTBUS_JOB": "$(NS)/a$$b"}}, "default/a$b"),
        ({"env": {"FTBUS_JOB": "$(FROM_A_SECRET)"}}, "default/p"),
        ({"env": {"FTBUS_JOB": {"configMapKeyRef": {"key": "job"}}}}, "default/p"),
        ({"env": {"FTBUS_JOB": "two\nlines"}}, "default/p"),
        ({"env": {"FTBUS_JOB": "x" * 256}}, "default/p"),
        ({"labels": {"volcano.sh/job-name": "v"}}, "default/v"),
        ({"labels": {"training.kubeflow.org/job-name": "k"}}, "default/k"),
        ({"labels": {"jobset.sigs.k8s.io/jobset-name": "s"}, **owned_by("Job")}, "default/s"),
        (owned_by("Job"), "default/boss"),
        (owned_by("ReplicaSet"), "default/p"),  # one replica's fault must not evict the others
    ],
)
def test_the_job_of_a_pod(options, job):
    assert read(chips=[0], **options).job == job


@pytest.mark.parametrize(
    ("annotations", "seats"),
    [
        (
            {"huawei.com/AscendReal": "Ascend910-10,Ascend910-2"},
            [(2, None, None), (10, None, None)],
        ),
        (
            {"huawei.com/AscendReal": "Ascend910-4", "huawei.com/Ascend910": "Ascend910-0"},
            [(4, None, None)],
        ),
        (
            {"huawei.com/Ascend910": "Ascend910-5,Ascend910-4", "hccl/rankIndex": "3"},
            [(4, 6, None), (5, 7, None)],
        ),
        ({CONFIGURATION: json.dumps({"devices": [{"device_id": "6"}]})}, [(6, None, None)]),
        ({CCE: json.dumps({"devices": [{"device_id": "7"}]})}, [(7, None, None)]),
        ({OF_A_950: json.dumps({"devices": [{"device_id": "5"}]})}, [(5, None, None)]),
        ({"huawei.com/npu": "npu-3,npu-1"}, [(1, None, None), (3, None, None)]),
        ({"huawei.com/AscendReal": "Ascend910-5c.1cpu.16g-100-3"}, [(3, None, 100)]),
        ({"huawei.com/AscendReal": "Ascend310P-2c-101-1"}, [(1, None, 101)]),
        ({"huawei.com/AscendReal": "Ascend310P-1-17"}, [(1, None, None)]),
        ({"huawei.com/AscendReal": "Ascend310P-VPro-2"}, [(2, None, None)]),
        ({"huawei.com/npu-core": "2-vir04_3c"}, [(2, None, None)]),
        ({"huawei.com/AscendReal": "Ascend910-1", "hccl/rankIndex": "-1"}, [(1, None, None)]),
        ({"huawei.com/AscendReal": "Ascend910-1,what"}, []),
        ({CONFIGURATION: '{"devices": 7}'}, []),
        ({CONFIGURATION: "[" * 100_000}, []),
    ],
)
def test_the_chips_and_ranks_of_a_pod(annotations, seats):
    assert [(each.device, each.rank, each.vnpu) for each in read_seats(annotations)] == seats


def test_a_pod_that_asks_for_chips_and_names_none_may_be_on_any():
    assert read(chips=[0], annotations={"huawei.com/AscendReal": ""}).seats == ()
    assert read("train").seats is None


@pytest.mark.parametrize("part", ["containers", "initContainers"])
@pytest.mark.parametrize("resource", ["Ascend910B3", "ascend-1980", "ascend-310", "npu"])
def test_each_vendors_name_for_the_resource_asks_for_chips(resource, part):
    manifest = pod("p", uid="u1")
    asking = {"name": "c", "resources": {"limits": {f"huawei.com/{resource}": "1"}}}
    manifest["spec"][part] = [asking]
    assert read_pod(Pod.from_dict(manifest)).seats == ()


def test_a_pod_with_a_die_that_its_node_does_not_list_may_be_on_any_chip():
    allocated = "A,Ascend910B3,65536,0:B,Ascend910B3,65536,0:;A,Ascend910B3,16384,0:;"
    annotations = {"hami.io/Ascend910B3-devices-allocated": allocated, "huawei.com/AscendReal": ""}
    member = read(chips=[0], annotations=annotations)
    chips = [SimpleNamespace(device=5, die_id="A"), SimpleNamespace(device=2, die_id="B")]
    assert [seat.device for seat in seated_by_die_id(member, chips).seats] == [5, 2]
    assert seated_by_die_id(member, chips[:1]).seats == ()


def test_pods_that_can_never_matter_are_not_kept():
    assert read() is None
    assert read(chips=[0], phase="Succeeded") is None
    assert read(chips=[0], **owned_by("DaemonSet")) is None


def test_a_pod_that_nothing_would_bring_back_is_immovable():
    assert "nothing would create" in read(chips=[0]).immovable
    assert not read(chips=[0], **owned_by("StatefulSet")).immovable


@pytest.mark.parametrize(("value", "theirs"), [("grace", True), ("force", True), ("off", False)])
@pytest.mark.parametrize("place", ["labels", "annotations"])
def test_fault_scheduling_leaves_a_job_to_huawei(place, value, theirs):
    assert read(chips=[0], **{place: {"fault-scheduling": value}}).unmanaged is theirs


@given(
    st.dictionaries(st.sampled_from(["FTBUS_JOB", "FTBUS_ATTEMPT"]), st.text()),
    st.dictionaries(
        st.sampled_from(["huawei.com/AscendReal", "hccl/rankIndex", CONFIGURATION]),
        st.text() | st.from_regex(r"(Ascend910-)?\d{1,12}", fullmatch=True),
    ),
)
def test_whatever_a_user_writes_in_a_pod_can_be_published(env, annotations):
    member = read(chips=[0], env=env, annotations=annotations)
    ranks = [seat.rank for seat in member.seats if seat.rank is not None]
    draft = catalog.scheduling.CHIPS_ALLOCATED.draft(
        catalog.scheduling.Allocation(seats=member.seats),
        job=member.job,
        attempt=member.attempt,
        ranks=ranks,
    )
    assert draft.job.isprintable() or draft.job == env["FTBUS_JOB"].strip()
    assert all(0 <= rank < 2**31 for rank in ranks)


TAINT = {"key": "ftbus/held", "effect": "NoSchedule"}
HELD = {"type": "FtbusHeld", "status": "True", "message": "why"}
HALF = Host(held="", held_devices=frozenset())


def node(*conditions, **spec):
    metadata = {"name": "n1", "resourceVersion": "7"}
    status = {"conditions": list(conditions)}
    return Node.from_dict({"metadata": metadata, "spec": spec, "status": status})


@pytest.mark.parametrize(
    ("marked", "host"),
    [
        (node(), Host()),
        (node(HELD, taints=[TAINT]), Host(held="why")),
        (node(HELD), HALF),
        (node(taints=[TAINT]), HALF),
        (node(HELD, taints=[TAINT | {"effect": "PreferNoSchedule"}]), HALF),
        (node(unschedulable=True), Host(foreign="cordoned")),
        (node(taints=[TAINT | {"key": "reserved"}]), Host()),
        (node({"type": "Ready", "status": "Unknown"}), Host(down=True)),
        (node({"type": "Ready", "status": "False"}), Host()),
    ],
)
def test_what_a_nodes_marks_mean(marked, host):
    assert read_node(marked) == ("n1", host)


def test_a_taint_is_written_only_over_the_version_that_was_read():
    assert taint_patch(node(), held=True)["metadata"] == {"resourceVersion": "7"}


def test_marks_that_are_already_right_are_not_written_again():
    held, now = node(HELD, taints=[TAINT]), datetime.now(UTC)
    assert taint_patch(held, held=True) is condition_patch(held, "why", now) is None
    assert taint_patch(node(), held=False) is condition_patch(node(), None, now) is None
