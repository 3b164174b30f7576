"""Who restarts a Volcano Job or an AscendJob. No server."""

from dataclasses import replace

import pytest
from lightkube.resources.core_v1 import Pod

from ftbus_agents.scheduler.kubernetes import restarts
from ftbus_agents.scheduler.kubernetes.pods import read_pod
from tests.kubernetes.site import pod

ASCEND, VOLCANO = ("mindxdl.gitee.com/v1", "AscendJob"), ("batch.volcano.sh/v1alpha1", "Job")


def member(owner=VOLCANO, exited=None, socket="/run/ftbus", policy="Never", **options):
    reference = {"apiVersion": owner[0], "kind": owner[1], "name": "j", "uid": "j"}
    options["ownerReferences"] = [reference | {"controller": True}]
    annotations = {"scheduling.k8s.io/group-name": "g", "volcano.sh/task-spec": "worker"}
    manifest = pod("p", chips=[0], uid="p", annotations=annotations, **options)
    volumes = [{"name": "v", "hostPath": {"path": socket}}]
    manifest["spec"] |= {"restartPolicy": policy, "volumes": volumes}
    if exited:
        container = {"name": "main", "image": "", "imageID": "", "ready": False, "restartCount": 0}
        container["state"] = {"terminated": {"exitCode": exited}}
        manifest["status"] = {"phase": "Failed", "containerStatuses": [container]}
    return read_pod(Pod.from_dict(manifest))


@pytest.mark.parametrize(
    ("of_group", "of_pods", "theirs"),
    [
        ("grace", [None, None], True),
        ("external-force", ["external-force", None], True),
        (None, ["force", None], True),  # one pod's label counts for its peers
        (None, [None, None], False),
        ("off", [None, None], False),
        ("grace", ["force", None], False),  # the plugin reads "grace|force", and does nothing
        ("off", ["grace", "grace"], False),
    ],
)
def test_the_labels_of_a_pod_group_and_its_pods_count_together(of_group, of_pods, theirs):
    pods = [member(labels={"fault-scheduling": each} if each else {}) for each in of_pods]
    groups = [(("default", "g"), of_group)] if of_group else []
    groups.append((("elsewhere", "g"), "force"))
    assert [each.unmanaged for each in restarts.leave_to_huawei(pods, groups)] == [theirs] * 2


def marked(*pods, **spec):
    job = restarts.VolcanoJob({"metadata": {"uid": "j"}, "spec": spec})
    jobs = [restarts.read_volcano_job(job)] if spec else []
    return restarts.mark_fatal_exits(pods, dict(filter(None, jobs)))[0]


@pytest.mark.parametrize("status", [1, 75, 76, 77])
def test_a_failed_pod_ends_an_ascend_job_unless_it_is_being_deleted(status):
    assert f"exited with {status}" in marked(member(ASCEND, status)).ended
    assert not marked(member(ASCEND, status, deletionTimestamp="2026-01-01T00:00:00Z")).ended
    assert not marked(member(("batch/v1", "Job"), status)).ended


@pytest.mark.parametrize(
    ("options", "fatal"),
    [
        ({}, True),
        ({"socket": "/var/run/ftbus/agent.sock"}, True),
        ({"socket": "/run"}, True),
        ({"socket": "/var/run/"}, True),
        ({"socket": "/data", "env": {"FTBUS_URL": "tcp://head:7420"}}, True),
        ({"socket": "/run/ftbus-other"}, False),  # no rank hears the order, so it is just evicted
        ({"policy": "OnFailure"}, False),
    ],
)
def test_an_evacuation_fails_an_ascend_job_only_through_ranks_that_exit(options, fatal):
    assert bool(marked(member(ASCEND, **options)).no_evacuation) is fatal


def on(event, action="RestartJob"):
    return {"exitCode" if isinstance(event, int) else "event": event, "action": action}


@pytest.mark.parametrize(
    ("of_job", "of_task", "restarts_after"),
    [
        ([], [], set()),
        ([on("PodFailed")], [], {75, 76, 77}),
        ([{"events": ["PodEvicted", "PodFailed"], "action": "RestartJob"}], [], {75, 76, 77}),
        ([], [on("*", "RestartTask")], {75, 76, 77}),
        ([on(75), on(76), on("PodFailed", "AbortJob")], [], {75, 76}),
        ([on("PodFailed")], [on(77, "TerminateJob")], {75, 76}),
        ([on("PodEvicted")], [], set()),
    ],
)
def test_the_first_policy_that_matches_decides_for_a_volcano_job(of_job, of_task, restarts_after):
    tasks = [{"name": "other", "policies": [on("*")]}, {"name": "worker", "policies": of_task}]
    spec = {"policies": of_job, "tasks": tasks}
    assert {n for n in (75, 76, 77) if not marked(member(exited=n), **spec).ended} == restarts_after
    assert bool(marked(member(), **spec).no_evacuation) is (76 not in restarts_after)


def test_the_eviction_of_a_peer_can_restart_a_volcano_job_with_a_failed_pod():
    peer = replace(member(), uid="peer")
    assert not marked(member(exited=75), peer, policies=[on("PodEvicted")]).ended


def test_a_volcano_job_that_cannot_be_read_is_taken_to_restart():
    assert not marked(member(exited=75)).ended
    assert not marked(member(exited=75), policies="what").ended
