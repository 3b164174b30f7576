"""Which pods make up an attempt. No server."""

from dataclasses import replace
from unittest.mock import AsyncMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from ftbus_agents.scheduler.kubernetes.attempts import AttemptTracker, Disruption
from ftbus_agents.scheduler.kubernetes.backend import KubernetesBackend
from ftbus_agents.scheduler.kubernetes.pods import JobPod, Seat

FAULT, MOVE = Disruption(100, ordered=False), Disruption(100, ordered=True)


def job_pod(uid, created=0, namespace="default", **fields):
    fields = {"node": f"node-{uid}", "seats": (Seat(device=0),), **fields}
    return JobPod(uid, namespace, uid, created, "train", **fields)


A, B, LATER = job_pod("a"), job_pod("b"), job_pod("later", created=100)


def only(runs):
    (run,) = runs
    return run.job


def shown(runs):
    return [(run.job.state, {pod.uid for pod in run.pods}) for run in runs]


def test_an_attempt_keeps_its_name_while_pods_come_or_go_but_not_when_one_is_replaced():
    attempts = AttemptTracker()
    names = [only(attempts.assign(pods, {})).attempt for pods in ([A], [A, B], [B], [B, LATER])]
    assert names[0] == names[1] == names[2] != names[3]
    assert "." not in names[0], "a dot would begin a launcher's own attempt"


@pytest.mark.parametrize("disruption", [FAULT, MOVE])
@pytest.mark.parametrize("restarted", [False, True])
def test_a_replacement_never_joins_a_disrupted_attempt(disruption, restarted):
    attempts = AttemptTracker()
    key = only(attempts.assign([A, B], {})).key
    runs = (AttemptTracker() if restarted else attempts).assign([B, LATER], {key: disruption})
    assert shown(runs) == [("running", {"b"}), ("running", {"later"})]
    assert runs[0].job.key == key != runs[1].job.key


def test_the_peers_of_a_pod_that_failed_unseen_are_still_on_the_faulty_node():
    key = only(AttemptTracker().assign([A, B], {})).key
    job = only(AttemptTracker().assign([replace(A, state="failed"), B], {key: FAULT}))
    assert job.key == key and job.seats == {"node-a": (), "node-b": B.seats}


def test_an_attempt_that_is_spared_goes_on_under_its_name():
    attempts = AttemptTracker()
    attempts.assign([A], {})
    key = only(attempts.assign([A, B], {})).key
    attempts.assign([A, B], {key: MOVE})
    assert only(attempts.assign([A, B], {})).key == key


def test_an_attempt_that_is_being_moved_falters_once_a_pod_has_left():
    attempts = AttemptTracker()
    key = only(attempts.assign([A, B], {})).key
    seen = ([A, B], [replace(A, state="leaving"), B], [B])
    assert [only(attempts.assign(pods, {key: MOVE})).faltering for pods in seen] == [
        False, True, True,
    ]  # fmt: skip


async def test_a_view_that_is_left_from_a_lost_lease_gives_no_pod_the_name_of_a_moved_attempt():
    backend, pods = KubernetesBackend(None, SchedulerSettings()), [job_pod("a", attempt="1")]
    backend._nodes.items = backend._device_maps.items = AsyncMock(return_value=[])
    backend._pods.items = AsyncMock(return_value=pods)
    backend._knows_retired.set()

    async def read_late(read):
        backend._tracker = AttemptTracker()  # the next lease, which is still reading the log
        return read(Fleet())

    backend.read_fleet = read_late
    await backend.look()
    backend._tracker.retire(("train", "1"))
    assert only(backend._tracker.assign(pods, {})).attempt != "1"


def test_terminating_pods_hold_up_a_drain_but_name_no_chips():
    job = only(AttemptTracker().assign([replace(A, state="leaving")], {}))
    assert (job.state, job.seats) == ("leaving", {"node-a": ()})


def test_failed_pods_matter_only_while_their_attempt_is_being_moved():
    attempts, failed = AttemptTracker(), [replace(A, state="failed")]
    key = only(attempts.assign([A], {})).key
    assert only(attempts.assign(failed, {key: MOVE})).state == "failed"
    assert attempts.assign(failed, {key: FAULT}) == attempts.assign(failed, {}) == []


def test_a_pod_without_chips_moves_with_its_job_but_has_no_seat():
    launcher = job_pod("launcher", seats=None)
    (run,) = AttemptTracker().assign([A, launcher], {})
    assert run.pods == (A, launcher) and list(run.job.seats) == ["node-a"]
    assert AttemptTracker().assign([launcher], {}) == []


def test_one_pod_with_unknown_chips_makes_those_of_its_node_unknown():
    assert only(AttemptTracker().assign([A, job_pod("b", node="node-a", seats=())], {})).seats == {
        "node-a": ()
    }


def test_ftbus_attempt_names_the_attempt_if_all_pods_agree():
    first, second = replace(A, attempt="3"), replace(B, attempt="3")
    assert only(AttemptTracker().assign([first, second], {})).attempt == "3"
    assert only(AttemptTracker().assign([first, replace(B, attempt="4")], {})).attempt not in "34"


@pytest.mark.parametrize("restarted", [False, True])
def test_an_ftbus_attempt_that_was_moved_is_not_used_again(restarted):
    attempts, key = AttemptTracker(), ("train", "0")
    if restarted:
        attempts.retire(key)
    else:
        attempts.assign([replace(A, attempt="0")], {})
        attempts.assign([replace(A, attempt="0")], {key: MOVE})
    again = [replace(LATER, attempt="0")]
    job = only(attempts.assign(again, {}))
    assert job.attempt != "0"
    assert only(attempts.assign(again, {key: Disruption(500, ordered=False)})) == job


@pytest.mark.parametrize("attempt", [None, "0"])
def test_namesakes_in_two_namespaces_are_never_one_attempt(attempt):
    pods = [replace(A, attempt=attempt), job_pod("b", namespace="other", attempt=attempt)]
    ours, theirs = (run.job.key for run in AttemptTracker().assign(pods, {}))
    assert ours != theirs
    runs = AttemptTracker().assign(pods, {ours: MOVE})
    assert [run.pods for run in runs if run.job.key == ours] == [(pods[0],)]


@given(st.lists(st.sampled_from(["add", "fail", "evict", "remove", "restart"]), max_size=25))
def test_whatever_follows_a_disruption_its_attempt_has_exactly_its_own_live_pods(steps):
    attempts, pods = AttemptTracker(), [A, B, job_pod("c")]
    key = only(attempts.assign(pods, {})).key
    for number, step in enumerate(steps):
        if step == "add":
            pods.append(job_pod(f"new{number}", created=100 + number))
        elif step == "restart":
            attempts = AttemptTracker()
        elif pods:
            chosen = pods.pop(number % len(pods))
            if step != "remove":
                pods.append(replace(chosen, state="failed" if step == "fail" else "leaving"))
        runs = attempts.assign(pods, {key: MOVE})
        live = [(run.job.key, pod) for run in runs for pod in run.pods if pod.state == "live"]
        assert len(live) == sum(pod.state == "live" for pod in pods)
        assert all((attempt == key) == (pod.created == 0) for attempt, pod in live)
        assert len({run.job.key for run in runs}) == len(runs)


@pytest.mark.parametrize("state", ["live", "leaving"])
def test_a_job_without_chips_keeps_its_node_from_being_empty(state):
    pod = job_pod("cpu", seats=None, state=state)
    job = only(AttemptTracker().assign([pod], {}, {"node-cpu"}))
    assert job.may_use("node-cpu", None) and not job.may_use("node-cpu", range(8))
