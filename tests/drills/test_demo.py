import contextlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ftbus.errors import InvalidInput
from ftbus_agents.drills.trace import parse_trace, read_trace
from tests.docs.pages import blocks
from tests.support.needs import outside_data
from tests.support.netns import private_network
from tests.workload.rig import environment

pytestmark = pytest.mark.timeout(400)


def survivors(cluster):
    """The demo's processes all inherit this cluster's private state folder."""
    mark, found = cluster.environment["XDG_STATE_HOME"].encode(), []
    for environ_file in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [environ_file.parent.name] * (mark in environ_file.read_bytes())
    return found


def events_in(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def test_the_loop_closes_and_the_kept_cluster_takes_the_suggested_commands(cluster):
    demo = cluster.start("demo", "--keep", "--json")
    demo.wait_for("ftbus monitor", timeout=200)
    events = events_in(demo.output)
    names = [event["name"] for event in events]
    steps = ["NPU_FAULT", "FTB_MPI_PROCS_ABORTED", "JOB_RESCHEDULED", "JOB_FINISHED"]
    assert sorted(steps, key=names.index) == steps
    fault = events[names.index("NPU_FAULT")]
    assert (fault["severity"], fault["job"], fault["ranks"]) == ("fatal", "train", [2])
    assert fault["payload"]["code"] == "80E18005"
    assert [names.count(name) for name in ("RESET_ORDERED", "RESET_DONE", "JOB_STARTED")] == [
        1,
        1,
        2,
    ]
    assert "equals that of an undisturbed run" in demo.output

    script = "\n".join(line for line in demo.output.splitlines() if line.startswith("  "))
    tried = subprocess.run(
        ["sh", "-ec", script], env=cluster.environment, capture_output=True, text=True
    )
    assert tried.returncode == 0, tried.stderr
    assert re.search("NPU_FAULT.*node=n2", tried.stdout)
    assert survivors(cluster)
    assert demo.stop(signal.SIGINT) == 0
    assert survivors(cluster) == []


def test_ctrl_c_in_the_middle_leaves_nothing(cluster):
    (temporary := cluster.folder / "tmp").mkdir()
    demo = cluster.start("demo", env={"TMPDIR": str(temporary)})
    demo.wait_for("NPU_FAULT +n1 chip 2: 80E18005", timeout=200)
    assert demo.stop(signal.SIGINT) == 130
    assert (survivors(cluster), list(temporary.iterdir())) == ([], [])
    assert "Traceback" not in demo.output


def test_a_loop_that_does_not_close_fails(cluster):
    (cluster.folder / "faultCode.json").write_text('{"NotHandleFaultCodes": ["80E18005"]}')
    demo = cluster.start("demo", "--policy", cluster.folder)
    assert demo.popen.wait(300) == 1
    assert "the loop did not close: there was no FTB_MPI_PROCS_ABORTED" in demo.output
    assert survivors(cluster) == []


@pytest.mark.torch
def test_a_pytorch_job_recovers_in_place_as_the_manual_shows(cluster):
    with private_network() as inside:  # PyTorch's store listens on every address
        python = environment("torch") / "python"
        demo = cluster.spawn(*inside, python, "-m", "ftbus", "demo", "--recover")
        assert demo.popen.wait(300) == 0
    assert survivors(cluster) == []

    def lines_of(text):
        """Without times, steps and attempts. Which of two events comes first may vary too."""
        story = text[text.index("JOB_STARTED") :].splitlines()[1:]
        untimed = (re.sub(r"^ *\+[\d.]+ m?s ", "", line) for line in story if line)
        return sorted(re.sub(r"step \d+|\d+ steps", "", line) for line in untimed)

    [picture] = [each.text for each in blocks("recovery-in-place") if "JOB_RECOVERED" in each.text]
    assert lines_of(demo.output) == lines_of(picture)


def test_without_pytorch_the_demo_says_how_to_get_it(cluster):
    hide = "import runpy, sys; sys.modules['torch'] = None; runpy._run_module_as_main('ftbus')"
    demo = cluster.spawn(sys.executable, "-c", hide, "demo", "--recover")
    assert demo.popen.wait(60) == 2
    assert "-m pip install torch" in demo.output


@pytest.mark.data
def test_the_opening_of_a_production_trace_is_counted_from_the_log(cluster):
    trace, policy = (
        outside_data("infinitehbd/fault_trace.json"),
        outside_data("ascend/policy/master-2026-08"),
    )
    demo = cluster.start("demo", "--policy", policy, "--trace", trace, "--json")
    assert demo.popen.wait(300) == 0
    names = [event["name"] for event in events_in(demo.output)]
    assert "made up" in demo.output
    assert names.count("JOB_RESCHEDULED") > 0
    assert (
        f"{names.count('JOB_RESCHEDULED')} job restarts, {names.count('RESET_DONE')} resets"
        in demo.output
    )


@pytest.mark.data
def test_the_whole_trace_is_read_with_its_own_counts():
    faults = read_trace(outside_data("infinitehbd/fault_trace.json"))
    assert (len(faults), len({fault.node for fault in faults})) == (584, 231)
    assert sum(fault.start_s == fault.end_s for fault in faults) == 14


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"event_type": "fault_end"}, "event 1: it ends a fault that has not started"),
        ({"event_type": "oops"}, "event 1: event_type must be"),
        ({"event_time": "1,5"}, "event 1: event_time must be a number of days"),
        ({"node_id": None}, "event 1: node_id is missing"),
    ],
)
def test_a_bad_trace_is_placed(change, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_trace([{"node_id": "a", "event_time": 1, "event_type": "fault_start"} | change], "t")
