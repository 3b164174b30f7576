"""What is heard of attempts, and when that makes their job guilty."""

from datetime import UTC, datetime

import pytest

from ftbus import Event, catalog
from ftbus_agents.scheduler.core.cluster import ManagedJob
from ftbus_agents.scheduler.core.history import AttemptHistory, AttemptRecord


def hear(history, seq, space, name, **fields):
    time = datetime.fromtimestamp(seq, UTC)
    fields |= {"seq": seq, "id": str(seq), "stored": time, "severity": "error"}
    fields = {"time": time, "job": "train", "node": "n1", **fields}
    history.hear(Event(space=space, name=name, **fields))


def test_answers_and_witnesses_with_no_attempt_count_for_their_own_job():
    history = AttemptHistory()
    hear(history, 1, "ftb.mpi.ftbus", "FTB_MPI_PROCS_DEAD", attempt="a")
    hear(history, 2, "ftb.mpi.ftbus", "FTB_MPI_PROCS_COMM_ERROR")
    hear(history, 3, "ftb.mpi.ftbus", "FTB_MPI_PROCS_CKPTED")
    heard = history.of(ManagedJob("train", "a"))
    assert (heard.witness.seq, heard.answered) == (2, 3)
    assert history.of(ManagedJob("other", "a")) == AttemptRecord()


def test_a_past_fault_with_no_attempt_is_held_against_none():
    history = AttemptHistory()
    fault = {"device": 3, "code": "80E18005", "level": "RestartNPU"}
    hear(history, 1, "ftb.npu.ascend", "NPU_FAULT", payload=fault, role="agent", attempt="a")
    hear(history, 2, "ftb.npu.ascend", "NPU_FAULT", payload=fault, role="agent")
    assert history.of(ManagedJob("train", "a")).faults["n1"].event.seq == 1
    assert not history.of(ManagedJob("train", "b")).faults


def test_a_job_is_found_guilty_though_its_nodes_clock_is_wrong():
    history = AttemptHistory()
    fault = {"device": 3, "code": "80E18005", "level": "RestartNPU"}
    for seq in (1000, 2000, 3000):
        about = {"attempt": str(seq), "role": "agent", "time": datetime.fromtimestamp(0, UTC)}
        hear(history, seq, "ftb.npu.ascend", "NPU_FAULT", payload=fault, **about)
        blame = {"code": "80E18005", "chips": 3, "nodes": 1, "since": seq - 30, "until": seq + 30}
        hear(history, seq + 1, "ftb.reset.ftbus", "JOB_BLAMED", payload=blame, role="controller")
    assert "80E18005" in history.blamed_for(ManagedJob("train", "3000"))


@pytest.mark.parametrize(
    ("case", "guilty"),
    [
        ({}, True),
        ({"chips": 2, "others": 2}, True),
        ({"chips": 3}, False),
        ({"chips": 0}, False),
        ({"nodes": ["n1", "n2", "n1", "n2"]}, False),
        ({"others": 3}, False),
        ({"fault": {"code": "40F84E00"}}, False),
        ({"fault": {"track": "network"}}, False),
        ({"fault": {"first": 0}}, False),
    ],
    ids=str,
)
def test_a_small_job_is_guilty_only_of_a_code_that_follows_it_alone(case, guilty):
    history, nodes = AttemptHistory(), case.get("nodes", ["n1", "n2", "n3"])
    fault = {"device": 0, "code": "80E18005", "level": "RestartNPU", **case.get("fault", {})}
    hits = [(f"other{at}", f"m{at}") for at in range(case.get("others", 0))]
    for seq, (job, node) in enumerate(hits + [("train", node) for node in nodes], 1000):
        about = {"job": job, "attempt": str(seq), "node": node, "role": "agent"}
        hear(history, seq, "ftb.npu.ascend", "NPU_FAULT", payload=fault, **about)
    seats = tuple(catalog.scheduling.Seat(device=at) for at in range(case.get("chips", 1)))
    assert bool(history.blamed_for(ManagedJob("train", str(seq), seats={node: seats}))) == guilty
