"""The pure decisions: whom a rank obeys, whom a hang is blamed on, and where a program waits."""

import threading
from functools import partial

import pytest

from ftbus.events.catalog.npu import Level
from ftbus.events.catalog.ranks import Pulse
from ftbus.events.event import Event
from ftbus.workload import rules, steps
from ftbus.workload.identity import Identity
from tests.support.waiting import until_blocking

BEGAN = 1_000_000
DEAD = {"space": "FTB.MPI.HYDRA", "name": "ftb_mpi_procs_dead", "role": "local", "user": "ann"}
FAULT = {"space": "ftb.npu.ascend", "name": "NPU_FAULT", "role": "agent", "user": "n1"}
EVACUATE = {"space": "ftb.rm_js.ftbus", "name": "JOB_EVACUATE", "role": "controller", "user": "s"}
MOVED = {**EVACUATE, "name": "JOB_RESCHEDULED", "condition": "move", "closes": True}


def event(kind, **fields):
    base = {"id": "e", "seq": 1, "time": BEGAN + 1, "stored": BEGAN + 1, "severity": "error"}
    return Event(**{**base, "job": "train", **kind, **fields})


@pytest.mark.parametrize(
    ("attempt", "heard", "obeyed"),
    [
        ("2", event(DEAD, attempt="2"), True),
        ("2", event(DEAD, attempt="2", stored=BEGAN - 60, time=BEGAN - 60), True),
        ("2", event(DEAD, attempt="1"), False),
        ("21", event(DEAD, attempt="2"), False),
        ("2.1", event(EVACUATE, attempt="2"), True),
        ("2.1", event(DEAD, attempt="2.0"), False),
        ("2", event(DEAD, attempt="2.0"), False),
        ("2", event(DEAD, attempt="2", job="TRAIN"), False),
        ("2", event(DEAD, attempt="2", user="bob"), False),
        ("2", event(DEAD, attempt="2", role="publisher"), False),
        ("2", event(DEAD, attempt="2", role="operator", user="root"), True),
        ("2", event(FAULT), True),
        ("2", event(FAULT, stored=BEGAN - 1), False),
        ("2", event(MOVED, attempt="2"), True),
        (None, event(MOVED, attempt="2"), False),
        (None, event(DEAD), True),
        (None, event(DEAD, stored=BEGAN - 1), False),
        (None, event(DEAD, time=BEGAN - 60), False),
        (None, event(FAULT, time=BEGAN - 60), False),
        (None, event(DEAD, attempt="0"), False),
        (None, event(FAULT, seq=0, stored=BEGAN - 60), True),
    ],
)
def test_a_rank_obeys_only_its_own_attempt_and_those_it_trusts(attempt, heard, obeyed):
    identity = Identity("train", attempt, scheduled=attempt is not None)
    assert rules.obeys(identity, heard, ("ann", "local"), BEGAN) is obeyed


def test_a_launchers_own_counter_is_not_compared_with_a_schedulers_attempt():
    obeys = partial(rules.obeys, Identity("train", "0"), known_as=("ann", "local"), began=BEGAN)
    assert obeys(event(EVACUATE, attempt="pods-1"))
    assert not obeys(event(MOVED, attempt="0"))


@pytest.mark.parametrize(
    ("heard", "status"),
    [
        (event(FAULT, payload={"level": "RestartBusiness"}), 75),
        (event(FAULT, payload={"level": "SeparateNPU"}), 75),
        (event(FAULT, payload={"level": "RestartRequest"}), None),
        (event(FAULT, payload={"level": "PreSeparateNPU"}), None),
        (event(FAULT, payload={"level": ["odd"]}), None),
        (event(DEAD), 77),
        (event(DEAD, name="FTB_MPI_PROCS_UNREACHABLE", severity="info"), 77),
        (event(DEAD, name="FTB_MPI_PROCS_COMM_ERROR"), None),
        (event(MOVED), 77),
        (event(MOVED, payload={"why": "evacuation"}), 76),
    ],
)
def test_an_event_gives_its_exit_status(heard, status):
    ending = rules.ending_for(heard)
    assert (ending and ending.status) == status


def test_a_fault_keeps_the_words_and_the_incident_that_released_ranks_know():
    payload = {"device": 3, "code": "80E18005", "level": "RestartNPU", "first": 17.5, "count": 2}
    alarm = rules.interpret(event(FAULT, node="n1", payload=payload))
    assert alarm.reason == "fault 80E18005 (RestartNPU) on device 3 of n1"
    assert alarm.incident == "['n1', 3, '80E18005', 17.5, 'RestartNPU']"


@pytest.mark.parametrize("level", Level)
def test_a_level_ends_a_rank_warns_it_or_passes_it_by(level):
    alarm = rules.interpret(event(FAULT, payload={"device": 0, "code": "1", "level": level.value}))
    assert (alarm is None) == (level is Level.NOT_HANDLE)
    assert (alarm is not None and alarm.status == 75) == level.aborts_job


def test_a_problem_that_is_no_chip_fault_reaches_a_rank_too():
    probe = event(FAULT, name="NPU_PROBE_FAILED", node="n1", payload={"device": 2, "reason": "x"})
    alarm = rules.interpret(probe)
    assert (alarm.reason, alarm.status) == ("n1: chip 2 cannot be read", None)


@pytest.mark.parametrize(
    ("answers", "silent", "blamed"),
    [
        ({0: Pulse(step=3), 1: Pulse(step=4, stopped=True)}, {2}, [1]),
        ({0: Pulse(step=3), 1: Pulse(step=4)}, {2}, [2]),
        ({0: Pulse(step=4), 1: Pulse(step=3), 2: Pulse(step=3)}, set(), [1, 2]),
        ({0: Pulse(step=4, idle_s=9), 1: Pulse(step=4, idle_s=8)}, set(), []),
        ({0: Pulse(step=4), 1: Pulse(step=3), 2: Pulse()}, set(), []),
    ],
)
def test_a_hang_is_blamed_only_on_evidence(answers, silent, blamed):
    assert rules.first_to_stop(answers, silent)[0] == blamed


def test_a_program_waits_at_the_step_that_it_promised_and_acts_at_the_agreed_one():
    counter, acted = steps.StepCounter(), []
    assert counter.promise() == 1
    program = threading.Thread(target=lambda: [counter.progress() for _ in range(9)])
    program.start()
    until_blocking(lambda: counter.suspensions)
    assert counter.count == 1
    assert counter.schedule(4, lambda: acted.append(counter.count))
    program.join()
    assert (acted, counter.count) == ([4], 9)


def test_with_no_agreement_a_program_runs_on_and_a_late_one_is_refused(monkeypatch):
    monkeypatch.setattr(steps, "_HOLD_S", 0.01)
    counter = steps.StepCounter()
    promised = counter.promise()
    counter.progress()
    assert not counter.schedule(promised, pytest.fail)
    counter.progress()


@pytest.mark.parametrize("impact", ["note", "avoid", "hold", "drain", "abort"])
def test_of_a_nodes_faults_only_abort_ends_a_rank(impact):
    payload = {"source": "bmc", "component": "fan/1", "code": "failed", "impact": impact}
    fault = event(FAULT, space="ftb.node.ftbus", name="NODE_FAULT", node="n1", payload=payload)
    ending = rules.Ending(rules.HARDWARE_FAULT, "n1: failed (abort) on fan/1", fault.id)
    assert rules.ending_for(fault) == (ending if impact == "abort" else None)
    assert (rules.interpret(fault) is None) == (impact == "note")
    assert rules.interpret(fault.model_copy(update={"space": "site.bmc.fans"})) is None
