"""Which pods make up an attempt. No server."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftbus_agents.scheduler.kubernetes.attempts import Attempts, Strike
from ftbus_agents.scheduler.kubernetes.pods import Member, Seat

FAULT, MOVE = Strike(100, ordered=False), Strike(100, ordered=True)


def member(uid, created=0, namespace="default", **fields):
    fields = {"node": f"node-{uid}", "seats": (Seat(device=0),), **fields}
    return Member(uid, namespace, uid, created, "train", **fields)


A, B, LATER = member("a"), member("b"), member("later", created=100)


def only(runs):
    (run,) = runs
    return run.job


def shown(runs):
    return [(run.job.state, {pod.uid for pod in run.pods}) for run in runs]


def test_an_attempt_keeps_its_name_while_pods_come_or_go_but_not_when_one_is_replaced():
    attempts = Attempts()
    names = [only(attempts.sort(pods, {})).attempt for pods in ([A], [A, B], [B], [B, LATER])]
    assert names[0] == names[1] == names[2] != names[3]
    assert "." not in names[0], "a dot would begin a launcher's own attempt"


@pytest.mark.parametrize("strike", [FAULT, MOVE])
@pytest.mark.parametrize("restarted", [False, True])
def test_a_replacement_never_joins_a_struck_attempt(strike, restarted):
    attempts = Attempts()
    key = only(attempts.sort([A, B], {})).key
    runs = (Attempts() if restarted else attempts).sort([B, LATER], {key: strike})
    assert shown(runs) == [("running", {"b"}), ("running", {"later"})]
    assert runs[0].job.key == key != runs[1].job.key


def test_the_peers_of_a_pod_that_failed_unseen_are_still_on_the_faulty_node():
    key = only(Attempts().sort([A, B], {})).key
    job = only(Attempts().sort([replace(A, state="failed"), B], {key: FAULT}))
    assert job.key == key and job.seats == {"node-a": (), "node-b": B.seats}


def test_an_attempt_that_is_spared_goes_on_under_its_name():
    attempts = Attempts()
    attempts.sort([A], {})
    key = only(attempts.sort([A, B], {})).key
    attempts.sort([A, B], {key: MOVE})
    assert only(attempts.sort([A, B], {})).key == key


def test_an_attempt_that_is_being_moved_falters_once_a_pod_has_left():
    attempts = Attempts()
    key = only(attempts.sort([A, B], {})).key
    seen = ([A, B], [replace(A, state="leaving"), B], [B])
    assert [only(attempts.sort(pods, {key: MOVE})).faltering for pods in seen] == [
        False, True, True,
    ]  # fmt: skip


def test_terminating_pods_hold_up_a_drain_but_name_no_chips():
    job = only(Attempts().sort([replace(A, state="leaving")], {}))
    assert (job.state, job.seats) == ("leaving", {"node-a": ()})


def test_failed_pods_matter_only_while_their_attempt_is_being_moved():
    attempts, failed = Attempts(), [replace(A, state="failed")]
    key = only(attempts.sort([A], {})).key
    assert only(attempts.sort(failed, {key: MOVE})).state == "failed"
    assert attempts.sort(failed, {key: FAULT}) == attempts.sort(failed, {}) == []


def test_a_pod_without_chips_moves_with_its_job_but_has_no_seat():
    launcher = member("launcher", seats=None)
    (run,) = Attempts().sort([A, launcher], {})
    assert run.pods == (A, launcher) and list(run.job.seats) == ["node-a"]
    assert Attempts().sort([launcher], {}) == []


def test_one_pod_with_unknown_chips_makes_those_of_its_node_unknown():
    assert only(Attempts().sort([A, member("b", node="node-a", seats=())], {})).seats == {
        "node-a": ()
    }


def test_ftbus_attempt_names_the_attempt_if_all_pods_agree():
    first, second = replace(A, attempt="3"), replace(B, attempt="3")
    assert only(Attempts().sort([first, second], {})).attempt == "3"
    assert only(Attempts().sort([first, replace(B, attempt="4")], {})).attempt not in "34"


@pytest.mark.parametrize("restarted", [False, True])
def test_an_ftbus_attempt_that_was_moved_is_not_used_again(restarted):
    attempts, key = Attempts(), ("train", "0")
    if restarted:
        attempts.spend(key)
    else:
        attempts.sort([replace(A, attempt="0")], {})
        attempts.sort([replace(A, attempt="0")], {key: MOVE})
    again = [replace(LATER, attempt="0")]
    job = only(attempts.sort(again, {}))
    assert job.attempt != "0"
    assert only(attempts.sort(again, {key: Strike(500, ordered=False)})) == job


@pytest.mark.parametrize("attempt", [None, "0"])
def test_namesakes_in_two_namespaces_are_never_one_attempt(attempt):
    pods = [replace(A, attempt=attempt), member("b", namespace="other", attempt=attempt)]
    ours, theirs = (run.job.key for run in Attempts().sort(pods, {}))
    assert ours != theirs
    runs = Attempts().sort(pods, {ours: MOVE})
    assert [run.pods for run in runs if run.job.key == ours] == [(pods[0],)]


@given(st.lists(st.sampled_from(["add", "fail", "evict", "remove", "restart"]), max_size=25))
def test_whatever_follows_a_strike_its_attempt_has_exactly_its_own_live_pods(steps):
    attempts, pods = Attempts(), [A, B, member("c")]
    key = only(attempts.sort(pods, {})).key
    for number, step in enumerate(steps):
        if step == "add":
            pods.append(member(f"new{number}", created=100 + number))
        elif step == "restart":
            attempts = Attempts()
        elif pods:
            chosen = pods.pop(number % len(pods))
            if step != "remove":
                pods.append(replace(chosen, state="failed" if step == "fail" else "leaving"))
        runs = attempts.sort(pods, {key: MOVE})
        live = [(run.job.key, pod) for run in runs for pod in run.pods if pod.state == "live"]
        assert len(live) == sum(pod.state == "live" for pod in pods)
        assert all((attempt == key) == (pod.created == 0) for attempt, pod in live)
        assert len({run.job.key for run in runs}) == len(runs)
