"""`ftbus run`, around shell commands."""

import os
import pty
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from ftbus.events.catalog import Note
from ftbus.events.catalog.ranks import FTB_MPI_PROCS_DEAD
from ftbus.events.catalog.scheduling import SCHEDULING_CLOSED
from ftbus.workload import processes
from tests.support.cluster import history
from tests.support.waiting import PATIENCE_S, until, until_blocking
from tests.workload.rig import RUN, alive, rig_of, says, statuses

# Ignores SIGTERM; one child leaves its session and parent, and another is stopped.
STUBBORN = """trap '' TERM
    (setsid sleep 600 & echo pid $!)
    sleep 600 & kill -STOP $!; echo pid $!
    echo pid $$ ready; while :; do sleep 1; done"""
LINGERING = "sleep 1; echo still here; exec sleep 600"
STEPPING = 'echo pid $$ ready; while :; do touch "$FTBUS_PROGRESS_FILE"; sleep 0.05; done'


def shell(script, *flags):
    return (*RUN, *flags, "--", "sh", "-c", script)


async def pids_of(process):
    await says(process, "ready")
    return [int(pid) for pid in re.findall(r"pid (\d+)", process.output)]


def test_streams_descriptors_and_status_pass_through_with_one_warning_and_no_bus(cluster):
    reading, writing = os.pipe()
    done = subprocess.run(
        [*RUN, "--", "bash", "-c", f"cat; echo err >&2; echo pmi >&{writing}; yes | true; exit 3"],
        env=cluster.environment,
        input="in\n",
        capture_output=True,
        text=True,
        pass_fds=[writing],
        timeout=PATIENCE_S,
    )
    assert (done.returncode, done.stdout, os.read(reading, 9)) == (3, "in\n", b"pmi\n")
    [warning] = set(done.stderr.splitlines()) - {"err"}
    assert len(done.stderr.splitlines()) == 2
    assert "no such socket" in warning and "the job runs on" in warning
    os.close(reading), os.close(writing)


async def test_signals_reach_the_command_and_its_death_by_one_is_passed_back(cluster):
    script = "trap 'echo usr1' USR1; echo ready; while :; do sleep 0.05; done"
    rank = cluster.spawn(*shell(script))
    missing = cluster.spawn(*RUN, "--", "no-such-program")
    await says(rank, "ready")
    rank.send_signal(signal.SIGUSR1)
    await says(rank, "usr1")
    rank.send_signal(signal.SIGUSR2)
    assert await statuses(rank, missing) == [-signal.SIGUSR2, 127]
    assert "cannot run 'no-such-program'" in missing.output


def test_the_command_can_read_the_terminal(cluster):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *shell("read line; exit $line")]
    with subprocess.Popen(command, stdin=theirs, env=cluster.environment) as process:
        os.write(ours, b"7\n")
        assert process.wait(PATIENCE_S) == 7
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("flags", "variables", "complaint"),
    [
        (["--checkpoint-signal", "KILL"], {}, "such as USR1"),
        (["--device", "-1"], {}, "physical id"),
        ([], {"FTBUS_RANK": "first"}, "FTBUS_RANK"),
    ],
)
def test_a_bad_call_starts_nothing(cluster, flags, variables, complaint):
    done = cluster.run("run", *flags, "--", "echo", "started", env=variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


async def test_no_process_survives_whichever_way_its_rank_ends(rig):
    launcher = ("sh", "-c", 'TORCHELASTIC_RUN_ID=x "$@" & wait', "launcher")
    torchrun = {"FTBUS_RANK": "", "RANK": "4"}
    command = shell(STUBBORN, "--grace", "0.2")
    ways = ("fault", "term", "kill", "reaper")
    started = {way: rig.rank(*command, job=way, rank=at) for at, way in enumerate(ways)}
    started["launcher"] = rig.rank(*launcher, *command, job="launcher", rank=4, **torchrun)
    pids = [pid for rank in started.values() for pid in await pids_of(rank)]
    await rig.bound(5, "node=n1")
    assert len(alive(pids)) == 15

    rig.fault(0)
    started["term"].send_signal(signal.SIGTERM)
    started["kill"].kill_group()
    os.kill(processes.descendants(started["reaper"].pid)[0], signal.SIGKILL)
    started["launcher"].kill()

    assert await statuses(*started.values()) == [75, -9, -9, -9, -9]
    await until(lambda: not alive(pids) and not list(rig.folder.glob("ftbus-run-*")))
    await rig.bound(0, "node=n1")
    reports = await history(rig.bus, "name=FTB_MPI_PROCS_DEAD|FTB_MPI_PROCS_ABORTED")
    assert sorted((each.job, each.name[14:]) for each in reports) == [
        ("fault", "ABORTED"),
        ("kill", "DEAD"),
        ("launcher", "ABORTED"),
        ("reaper", "DEAD"),
        ("term", "ABORTED"),
    ]


async def test_a_rank_outlives_the_script_that_started_it_but_not_its_launcher(rig):
    go = rig.folder / "go"
    script = ("sh", "-c", f'"$@" & until [ -e {go} ]; do sleep 0.05; done', "script")
    step = ("sh", "-c", 'SLURM_STEP_ID=0 "$@"; echo script gone; exec sleep 600', "step")
    command = shell(f"echo pid $$ ready; until [ -e {go} ]; do sleep 0.05; done; {LINGERING}")
    launcher = rig.rank(*step, *script, *command, FTBUS_RANK="")
    pids = await pids_of(launcher)
    go.touch()
    await says(launcher, "script gone"), await says(launcher, "still here")
    launcher.kill()
    [ended] = await rig.events("name=FTB_MPI_PROCS_ABORTED")
    assert ended.payload["reason"] == "its launcher is gone"
    await until(lambda: not alive(pids))


async def test_a_command_never_starts_on_a_chip_with_a_fatal_fault(rig):
    rig.fault(0)
    await rig.events("name=NPU_FAULT")
    rank = rig.rank(*shell("echo started"))
    assert await statuses(rank) == [75]
    assert "started" not in rank.output


async def test_an_unkillable_rank_gives_a_bounded_wait_a_page_and_a_hold(rig, monkeypatch):
    """No signal arrives, from the wrapper or from the agent, as in an uninterruptible sleep."""
    deaf = """
        from ftbus.cli.main import main
        from ftbus.workload import processes
        processes.send, processes.UNKILLABLE_S = lambda *_: None, 0.2
        main()"""
    monkeypatch.setattr(processes, "send", lambda *_: None)
    walk, ancestries = processes.descendants, []

    def walk_late(wrapper):
        time.sleep(0.1)  # time enough for the tree to fall apart, if it were going to
        ancestries.append([each.pid for each in processes.lineage(stuck)])
        return walk(wrapper)

    monkeypatch.setattr(processes, "descendants", walk_late)
    script = "sleep 600 & echo pid $! ready; wait"
    rank = rig.rank(sys.executable, "-c", textwrap.dedent(deaf), *shell(script, "--grace", "0")[3:])
    rig.cluster.start("scheduler")
    [stuck] = await pids_of(rank)
    ancestry = [each.pid for each in processes.lineage(stuck)]
    try:
        await rig.bus.send(FTB_MPI_PROCS_DEAD.draft(Note(), job="train", attempt="1"))
        assert await statuses(rank) == [77]
        [page] = await rig.events("name=OPERATOR_NEEDED")
        assert ancestries == [ancestry], "a walk can miss a process that is changing parents"
        assert page.payload["devices"] == [0] and str(stuck) in page.payload["reason"]
        [held] = await rig.events(f"name=NODE_HELD,cause={page.id}")
        assert (held.node, held.payload["devices"]) == ("n1", [0])
    finally:
        os.kill(stuck, signal.SIGKILL)
    [closed] = await rig.events("name=INCIDENT_CLOSED")
    assert closed.key == page.key
    assert held.key in [each.key for each in await rig.events("name=NODE_RELEASED")]


async def test_a_crash_aborts_peers_early_or_late_but_a_clean_finish_aborts_nobody(rig):
    trigger = rig.folder / "crash"
    assert await statuses(rig.rank(*shell("true"), size=4)) == [0]
    crasher = rig.rank(
        *shell(f"until [ -e {trigger} ]; do sleep 0.05; done; exit 9"), rank=1, size=4
    )
    peer = rig.rank(*shell("sleep 600"), rank=2, size=4)
    await rig.bound(2)
    trigger.touch()
    assert await statuses(crasher, peer) == [9, 77]
    assert await statuses(rig.rank(*shell("sleep 600"), rank=3, size=4)) == [77]
    [dead] = await rig.events("name=FTB_MPI_PROCS_DEAD")
    aborted = await rig.events("name=FTB_MPI_PROCS_ABORTED", 2)
    assert (dead.ranks, dead.payload["reason"]) == ((1,), "exit status 9")
    assert [(each.ranks, each.cause) for each in aborted] == [((2,), dead.id), ((3,), dead.id)]

    await rig.bound(0)
    again = rig.rank(*shell("sleep 600"), rank=2, size=4)  # not late, but a new run of that name
    await rig.bound(1)
    await rig.evacuate(within_s=0)
    assert await statuses(again) == [76]


async def test_a_hang_report_names_the_stopped_rank(rig):
    job = [rig.rank(*shell(STEPPING, "--hang-timeout", "2"), rank=at, size=2) for at in range(2)]
    _, [stopped] = [await pids_of(rank) for rank in job]
    await rig.bound(2)
    await until(lambda: len(list(rig.folder.glob("ftbus-run-*/progress"))) == 2)
    os.kill(stopped, signal.SIGSTOP)
    assert await statuses(*job) == [77, 77]
    [hung] = await rig.events("name=RANKS_HUNG")
    assert hung.ranks == (1,) and "stopped by a signal" in hung.payload["reason"]
    assert not alive([stopped])


async def test_peers_wait_for_a_rank_that_has_removed_its_progress_file(rig):
    pause, resume = rig.folder / "pause", rig.folder / "resume"
    step = 'touch "$FTBUS_PROGRESS_FILE"; sleep 0.05'
    saver = f"""for _ in 1 2 3 4 5; do {step}; done; rm "$FTBUS_PROGRESS_FILE"; touch {pause}
        until [ -e {resume} ]; do sleep 0.05; done; {step}; sleep 600"""
    waiter = f"until [ -e {pause} ]; do sleep 0.05; done; {step}; sleep 600"
    job = [
        rig.rank(*shell(script, "--hang-timeout", "1"), rank=at, size=2)
        for at, script in enumerate([saver, waiter])
    ]
    assert {each.ranks for each in await rig.events("name=ROLL_DISMISSED", 2)} == {(0,)}
    resume.touch()
    assert await statuses(*job) == [77, 77]
    await rig.events("name=RANKS_HUNG")


async def test_an_evacuation_signals_each_rank_and_none_exits_before_all_have_answered(rig):
    """Rank 0 is wrapped twice, as when a submitted command brings its own `ftbus run`."""
    slow = rig.folder / "saved"
    loop = "echo ready; while :; do sleep 0.05; done"
    saving = f"trap 'until [ -e {slow} ]; do sleep 0.05; done; exit 1' USR1; {loop}"
    flags = ("--checkpoint-signal", "usr1")
    quick = rig.rank(*RUN, "--", *shell(f"trap 'exit 0' USR1; {loop}", *flags), size=2)
    failing = rig.rank(*shell(saving, *flags), rank=1, size=2)
    await says(quick, "ready"), await says(failing, "ready")
    order = await rig.evacuate()
    await rig.events("name=FTB_MPI_PROCS_CKPTED")
    assert quick.popen.poll() is None and not await history(rig.bus, "name=RANK_LEFT")
    slow.touch()
    assert await statuses(quick, failing) == [76, 76]
    await rig.bound(0)
    told = [each for each in await history(rig.bus, "job=train") if each.name.startswith("FTB_")]
    assert [(each.name[14:], each.ranks, each.cause) for each in told] == [
        ("CKPTED", (0,), order.id),
        ("CKPT_FAIL", (1,), order.id),
    ]
    assert len(await history(rig.bus, "name=RANK_BOUND")) == 2


async def test_the_deadline_ends_a_rank_unless_the_order_was_withdrawn(rig):
    withdrawn = await rig.evacuate(within_s=0, job="spared", condition="evacuate/spared")
    await rig.bus.send(SCHEDULING_CLOSED.closing(withdrawn, Note()))
    spared = rig.rank(*shell("sleep 600"), job="spared", rank=1)
    await rig.bound(1, "job=spared")
    rank = rig.rank(*shell("sleep 600"))
    order = await rig.evacuate(within_s=0.2, condition="evacuate/train")
    assert await statuses(rank) == [76]
    [failed] = await rig.events("name=FTB_MPI_PROCS_CKPT_FAIL")
    assert (failed.job, failed.cause) == ("train", order.id)
    rig.fault(1)
    assert await statuses(spared) == [75]


@pytest.mark.parametrize("who", ["wrapper", "agent"])
async def test_an_observer_only_reports(cluster, who):
    async with rig_of(cluster, "n1", observe=who == "agent") as rig:
        done = rig.folder / "done"
        flags = ["--observe"] if who == "wrapper" else []
        rank = rig.rank(*shell(f"until [ -e {done} ]; do sleep 0.05; done", *flags))
        await rig.bound(1)
        rig.fault(0)
        await rig.evacuate(within_s=0)
        await says(rank, "only observing: fault 80E18005")
        await says(rank, "only observing: asked to evacuate")
        done.touch()
        assert await statuses(rank) == [0]


def test_a_tree_is_found_on_kernels_with_no_children_files(monkeypatch):
    with subprocess.Popen(["sh", "-c", "cat <&0 | cat; :"], stdin=subprocess.PIPE) as shell:
        until_blocking(lambda: len(processes.descendants(shell.pid)) == 2)
        listed = processes.descendants(shell.pid)
        monkeypatch.setattr(Path, "exists", lambda _: False)
        assert sorted(processes.descendants(shell.pid)) == sorted(listed)
