"""Unrelated jobs that get one name are evicted separately. No server."""

import itertools

import pytest
from lightkube.resources.core_v1 import Pod

from ftbus_agents.scheduler.kubernetes.attempts import AttemptTracker, Disruption
from ftbus_agents.scheduler.kubernetes.pods import read_pod
from tests.kubernetes.site import pod


def owned_by(kind, name="train", uid="u"):
    owner = {"apiVersion": "v1", "kind": kind, "name": name, "uid": uid, "controller": True}
    return {"ownerReferences": [owner]}


def kubeflow(operator):
    prefix = "training.kubeflow.org"
    return {"labels": {f"{prefix}/job-name": "train", f"{prefix}/operator-name": operator}}


def mindie(instance):
    env = {"MINDX_TASK_ID": "service", "APP_TYPE": "mindie-ms-server"}
    return {"env": env, **owned_by("AscendJob", instance, uid=instance)}


def member(uid, name=None, **options):
    return read_pod(Pod.from_dict(pod(name or uid, node="n1", chips=[0], uid=uid, **options)))


def groups(attempts):
    return sorted(sorted(each.uid for each in attempt.pods) for attempt in attempts)


CALLED_TRAIN = [
    owned_by("Job"),
    {"labels": {"volcano.sh/job-name": "train"}},
    {"labels": {"jobset.sigs.k8s.io/jobset-name": "train"}},
    kubeflow("pytorchjob-controller"),
    kubeflow("mpi-operator"),
    {"name": "train", **owned_by("StatefulSet")},
]


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize(
    ("one", "other"),
    [*itertools.combinations(CALLED_TRAIN, 2), (mindie("server-0"), mindie("server-1"))],
)
def test_a_move_of_one_job_takes_no_pod_of_its_namesake(one, other, restarted):
    pods, tracker = [member("a", **one), member("b", **other)], AttemptTracker()
    hit, spared = tracker.assign(pods, {})
    assert hit.job.name == spared.job.name and hit.job.attempt != spared.job.attempt
    moving = {hit.job.key: Disruption(100, ordered=True)}
    after = (AttemptTracker() if restarted else tracker).assign(pods, moving)
    assert groups(each for each in after if each.job.key == hit.job.key) == [["a"]]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (mindie("server-0"), mindie("server-0")),
        # An MPIJob's launcher belongs to a batch Job, and its workers to the MPIJob itself.
        (kubeflow("mpi-operator") | owned_by("Job", "launcher"), kubeflow("mpi-operator")),
        ({"job": "ours", **owned_by("Job")}, {"job": "ours", **mindie("server-0")}),
    ],
)
def test_the_pods_of_one_workload_or_one_given_name_move_together(one, other):
    pods = [member("a", **one), member("b", **other)]
    assert groups(AttemptTracker().assign(pods, {})) == [["a", "b"]]
