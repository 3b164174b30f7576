"""Parsing and joining, on output captured from Slurm 22.05.8 (its JSON with fewer fields).

16 has one chip, and 17 has two on each of two nodes, with a hostile name. 18 is an array, whose
running tasks are 26 and 27. 19 and 20 are one heterogeneous job. 21 was aborted, 22 failed by
itself, 23 went on after its step was evacuated, and 24 succeeded. 25 has no chips. 28 has just been
requeued, and 29 cancelled. 30 was started by srun.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftbus import InvalidInput
from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.core.cluster import Host
from ftbus_agents.scheduler.slurm import gres, jobs, nodes
from ftbus_agents.scheduler.slurm.backend import SlurmSettings
from ftbus_agents.scheduler.slurm.output import OutputFormat
from ftbus_agents.scheduler.slurm.programs import run
from ftbus_agents.scheduler.slurm.snapshot import SlurmSnapshot

MARK = "|k7|"
OURS = nodes.drain_reason("a fault")
OUR_FAIL = nodes.drain_reason("a fault", fail=True)


def captured(name):
    return (Path(__file__).parent / "captured" / name).read_text(encoding="utf-8")


def snapshot(changes=None, **fields):
    """`changes` replaces fields of squeue's rows, by job id."""
    rows = OutputFormat(jobs.FIELDS, MARK).rows(captured("squeue.txt"))
    named = [dict(zip(jobs.FIELDS, row, strict=True)) for row in rows]
    changed = [[*(row | (changes or {}).get(row["JobID"], {})).values()] for row in named]
    whole = SlurmSnapshot(
        nodes.read_nodes(OutputFormat(nodes.FIELDS, MARK).rows(captured("sinfo.txt")), "npu"),
        jobs.read_jobs(changed),
        gres.read_allocations(captured("squeue.json"), "npu"),
        dict.fromkeys(("n1", "n2", "n3"), range(8)),
    )
    return replace(whole, **fields)


def attempts(name, changes=None, **fields):
    return [
        (job.attempt, job.state, {n: [s.device for s in seats] for n, seats in job.seats.items()})
        for job in snapshot(changes, **fields).cluster(cancel=False).jobs
        if job.name == name
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("16", [("0", "running", {"n1": [0]})]),
        ("17", [("0", "running", {"n1": [1, 2], "n2": [0, 1]})]),
        ("18", []),
        ("26", [("0", "running", {"n2": [2]})]),
        ("19", [("0", "running", {"n1": [3], "n3": [0, 1, 2]})]),
        ("20", []),
        ("21", [("0", "failed", {"n3": []})]),
        ("22", [("0", "failed", {})]),
        ("23", [("0", "failed", {})]),
        ("24", []),
        ("25", [("0", "running", {})]),
        ("28", [("0", "leaving", {"n3": []}), ("1", "waiting", {})]),
        ("29", [("0", "running", {"n3": []})]),
        ("99", []),
    ],
)
def test_each_captured_job_becomes_its_attempts(name, expected):
    assert attempts(name) == expected


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ("RUNNING SUSPENDED STOPPED CONFIGURING COMPLETING STAGE_OUT YET_UNKNOWN", ["running"]),
        ("PENDING REQUEUED EXPEDITING", ["waiting"]),
        ("FAILED NODE_FAIL OUT_OF_MEMORY BOOT_FAIL", ["failed"]),
        ("COMPLETED CANCELLED TIMEOUT DEADLINE PREEMPTED", []),
    ],
)
def test_states_of_a_later_attempt(states, expected):
    for state in states.split():
        found = attempts("16", {"16": {"State": state, "RestartCnt": "2"}})
        assert [each[:2] for each in found] == [("2", each) for each in expected], state


@pytest.mark.parametrize("state", ["REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"])
def test_an_attempt_has_not_moved_while_slurm_holds_the_next(state):
    assert attempts("16", {"16": {"State": state, "RestartCnt": "2"}}) == [("1", "failed", {})]
    assert attempts("16", {"16": {"State": state}}) == []


def test_a_leaving_attempt_keeps_its_chips_on_the_nodes_that_it_has_not_left():
    row = {"State": "COMPLETING", "RestartCnt": "1", "TimeUsed": "0:00", "NodeList": "n2"}
    assert attempts("17", {"17": row}) == [("0", "leaving", {"n2": [0, 1]}), ("1", "waiting", {})]


def test_a_heterogeneous_job_leaves_until_its_last_component_has():
    requeued = {"RestartCnt": "1", "TimeUsed": "0:00"}
    rows = {"19": requeued | {"State": "PENDING"}, "20": requeued | {"State": "COMPLETING"}}
    assert attempts("19", rows) == [("0", "leaving", {"n3": [0, 1, 2]}), ("1", "waiting", {})]


@pytest.mark.parametrize(("derived", "moves"), [("76:0", True), ("0:0", False), ("256", False)])
def test_a_script_that_hides_its_steps_abort_still_counts_as_failed(derived, moves):
    assert bool(attempts("24", {"24": {"DerivedEC": derived}})) == moves


def test_an_abort_that_may_be_an_earlier_attempts_is_no_proof_against_a_later_one():
    """Slurm 22.05 keeps DerivedEC across a requeue."""
    stale = {"RestartCnt": "1", "DerivedEC": str(75 << 8)}
    found = {job.name: job for job in snapshot({"22": stale, "24": stale}).cluster(False).jobs}
    assert (found["22"].state, found["22"].seats) == ("failed", {}), "no dead node brings it back"
    assert [name for name, job in found.items() if job.doubtful] == ["24"]


def test_array_tasks_are_named_to_slurm_by_array_and_index():
    targets = {job.id: job.target for job in snapshot().jobs}
    assert (targets["26"], targets["27"], targets["16"]) == ("18_1", "18_2", "16")


def test_only_running_jobs_that_cannot_be_requeued_are_offered_for_cancelling():
    found = {job.name: job for job in snapshot().cluster(cancel=True).jobs}
    assert [name for name, job in found.items() if job.cancel] == ["30"]
    assert "srun" in found["30"].immovable
    assert "Requeue=0" in found["21"].immovable
    assert not any(job.cancel for job in snapshot().cluster(cancel=False).jobs)


def test_an_index_is_a_place_among_the_nodes_physical_ids():
    chips = {"n1": [15, 14, 13, 12, 11, 10, 9, 8], "n2": range(7)}
    assert attempts("17", chips=chips) == [("0", "running", {"n1": [9, 10], "n2": []})]
    assert list(snapshot(chips=chips).mismatched_nodes()) == ["n2"]


def test_without_the_gres_every_job_may_be_on_any_chip_and_no_json_is_needed():
    plain = {name: replace(node, gres_count=0) for name, node in snapshot().nodes.items()}
    assert attempts("25", nodes=plain) == [("0", "running", {"n3": []})]
    assert not snapshot(nodes=plain, allocations={}).lacks_allocations()


def test_json_is_needed_only_for_a_run_that_has_not_been_seen():
    assert not snapshot().lacks_allocations()
    assert snapshot({"16": {"RestartCnt": "1"}}).lacks_allocations()


def test_the_later_json_schemas_give_the_same_allocations():
    report = json.loads(captured("squeue.json"))
    for job in report["jobs"]:
        job["job_state"] = [job["job_state"]]
        hosts = job.get("job_resources", {}).get("nodes")
        job["job_resources"] = hosts and {"nodes": {"count": 1, "list": hosts}}
        job["nodes"] = "in-another-order"
    assert gres.read_allocations(json.dumps(report), "npu") == snapshot().allocations


@pytest.mark.parametrize("absent", [{"gres_detail": [], "job_resources": {}}, {}])
def test_a_job_without_its_details_may_be_on_any_chip(absent):
    """Derived from the source of Slurm 23.02.0, whose squeue asks for no details with --json."""
    job = {"job_id": 16, "restart_cnt": 0, "job_state": "RUNNING", "nodes": "n1", **absent}
    allocations = gres.read_allocations(json.dumps({"jobs": [job]}), "npu")
    assert attempts("16", allocations=allocations) == [("0", "running", {"n1": []})]


@pytest.mark.parametrize(
    "output", ["", "[]", "{}", '{"jobs": [{}]}', '{"jobs": [], "errors": [{"error": "down"}]}']
)
def test_unreadable_json_is_an_error_and_not_an_empty_cluster(output):
    with pytest.raises(BackendError, match="squeue --json"):
        gres.read_allocations(output, "npu")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("npu:1(IDX:0)", (0,)),
        ("npu(IDX:0-1)", (0, 1)),
        ("nic:2(IDX:4,5),npu:910b:4(IDX:0,2-3,15)", (0, 2, 3, 15)),
        ("npu:a:1(IDX:7),npu:b:1(IDX:1)", (1, 7)),
        ("npux:1(IDX:0),gpu:npu:1(IDX:1)", ()),
        ("npu:0(IDX:N/A)", ()),
        ("", ()),
        ("npu(CNT:2)", None),
        ("npu:2", None),
    ],
)
def test_gres_indexes(text, expected):
    assert gres.indexes(text, "npu") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("npu:8", 8), ("npu:a:4(S:0,1),npu:b:4(S:2-3),nic:2", 8), ("npu", 1), ("(null)", 0)],
)
def test_gres_counts(text, expected):
    assert gres.count(text, "npu") == expected


def test_a_captured_reason_cannot_forge_another_nodes_row():
    hosts = snapshot().cluster(cancel=False).hosts
    assert hosts["n1"].foreign.startswith("n2|idle|")
    assert hosts["n2"] == hosts["n3"] == Host()


def foreign(reason, down=False):
    return Host(foreign=reason, exclusive=True, down=down)


@pytest.mark.parametrize(
    ("state", "reason", "expected"),
    [
        ("mixed+planned", "none", Host()),
        ("idle+maintenance+reserved", "none", Host()),
        ("allocated+reboot_requested", "none", Host()),
        ("allocated+not_responding", "none", Host()),
        ("IDLE+DRAIN", OURS, Host(held="a fault")),
        ("idle+drain", f"{OURS} : reboot issued", Host(held="a fault")),
        ("down+drain+not_responding", OURS, Host(held="a fault", down=True)),
        ("idle+drain+powered_down", OURS, Host(held="a fault")),
        ("idle+drain", "ftbus: trying it out", foreign("ftbus: trying it out")),
        ("idle+drain", f"{OURS} : and the fan", foreign(f"{OURS} : and the fan")),
        ("idle+drain", OURS.replace("a ", "no "), foreign(OURS.replace("a ", "no "))),
        ("idle+drain", "", foreign("no reason given")),
        ("down", OURS, foreign(OURS, down=True)),
        ("down+not_responding", "Not responding", foreign("Not responding", down=True)),
        ("allocated+fail", "disk", foreign("disk")),
        ("mixed+drain+reboot_requested", OURS, foreign("Slurm has it as reboot_requested")),
        ("idle+drain+invalid_reg", OURS, foreign("Slurm has it as invalid_reg")),
        ("allocated+fail", OURS, foreign("Slurm has it as fail")),
        ("allocated+fail", OUR_FAIL, Host(held="a fault")),
        ("down+drain", f"{OURS} : reboot issued : reboot timed out", Host("a fault", down=True)),
        ("down", f"{OURS} : reboot issued : reboot timed out", Host("", down=True)),
        ("down+drain", f"{OURS} : reboot complete", foreign(f"{OURS} : reboot complete", True)),
        ("idle+cloud+powered_down", "none", None),
        ("idle+powering_down", "none", None),
    ],
)
def test_whose_drain_it_is(state, reason, expected):
    found = nodes.read_nodes([["n1", state, "npu:8", reason]], "npu")
    assert SlurmSnapshot(found, [], {}, {}).cluster(cancel=False).hosts.get("n1") == expected


def test_a_node_that_is_switched_off_is_known_but_needs_no_agent():
    rows = [["n1", "idle+powered_down", "npu:8", "none"], ["n2", "idle", "npu:8", "none"]]
    found = nodes.read_nodes([*rows, ["login", "idle", "(null)", "none"]], "npu")
    view = SlurmSnapshot(found, [], {}, {}).cluster(cancel=False)
    assert (view.switched_off, view.with_chips) == ({"n1"}, {"n2"})


def test_a_hold_does_not_end_while_an_epilog_runs():
    found = nodes.read_nodes([["n1", "idle+completing+fail", "npu:8", OUR_FAIL]], "npu")
    assert found["n1"].release_update() == ()


def test_only_a_lasting_silence_is_a_witness_against_a_node():
    silences = nodes.NotRespondingTimer()

    def down(state, now):
        found = nodes.read_nodes([["n1", state, "npu:8", "none"]], "npu")
        return silences.apply(found, now)["n1"].host.down

    silent = "mixed+not_responding"
    looks = [(silent, 0), ("mixed", 5), (silent, 20), (silent, 30), (silent, 35), ("mixed", 40)]
    assert [now for state, now in looks if down(state, now)] == [35]


@given(st.lists(st.text("a |\n\r\x85,", max_size=8), max_size=4))
def test_any_last_field_stays_in_its_row(texts):
    output = "".join(f"n1{MARK}{text}{MARK}\n" for text in texts)
    assert OutputFormat(("a", "b"), MARK).rows(output) == [["n1", text.strip()] for text in texts]


@pytest.mark.parametrize("output", ["n1 idle\n", f"n1{MARK}\n", f"a{MARK}b{MARK}c{MARK}\n"])
def test_a_table_of_another_shape_is_an_error(output):
    with pytest.raises(BackendError, match="expected a, b from Slurm"):
        OutputFormat(("a", "b"), MARK).rows(output)


@pytest.mark.parametrize("change", [{"RestartCnt": "N/A"}, {"NodeList": "n[1"}])
def test_an_unreadable_job_is_an_error(change):
    with pytest.raises(BackendError, match="cannot read the output of squeue"):
        snapshot({"16": change})


async def test_a_missing_program_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendError, match="cannot run Slurm's sinfo: No such file"):
        await run("sinfo")


@pytest.mark.parametrize("settings", [{"gres": "npu:8"}, {"gres": ""}, {"poll_s": 0}])
def test_bad_settings_name_their_flag(settings):
    with pytest.raises(InvalidInput, match="--slurm-"):
        SlurmSettings(**settings)
