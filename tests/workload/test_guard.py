"""`ftbus.guard()`, in real processes."""

import re
import signal
import sys
import textwrap

import pytest

import ftbus
from ftbus_agents.scheduler.core.cluster import ManagedJob
from ftbus_agents.scheduler.core.history import AttemptHistory
from tests.support.cluster import history
from tests.support.waiting import until
from tests.workload.rig import RUN, alive, rig_of, says, statuses

RESTART_REQUEST = 0x80BB8000
RESTART_BUSINESS = 0x80E01801


def python(script):
    header = "import ftbus, os, subprocess, sys, time\n"
    return sys.executable, "-u", "-c", header + textwrap.dedent(script)


async def test_a_fault_ends_a_blocked_rank_and_its_children_with_the_broker_away(cluster):
    script = """
        with ftbus.guard():
            child = subprocess.Popen(["sleep", "600"])
            print("pid", child.pid, "ready")
            child.wait()"""
    broker = cluster.broker()
    async with rig_of(cluster, "n1", broker=broker) as rig:
        rank = rig.rank(*python(script))
        await says(rank, "ready")
        await rig.bound(1)
        broker.kill()
        rig.fault(0)
        assert await statuses(rank) == [75]
        await until(lambda: not alive([int(re.search(r"pid (\d+)", rank.output)[1])]))
        broker.start()
        [fault] = await rig.events("name=NPU_FAULT,job=train")
        [aborted] = await rig.events("name=FTB_MPI_PROCS_ABORTED")
        assert (aborted.cause, aborted.role) == (fault.id, "local")


async def test_only_an_aborting_guard_takes_the_interpreter_from_a_program_that_computes(rig):
    script = """
        class Stream:
            def flush(self):
                os.write(1, b"interval %f\\n" % sys.getswitchinterval())

        sys.setswitchinterval(0.02)
        with ftbus.guard():
            print("ready at", sys.getswitchinterval())
            sys.stdout = Stream()
            while True:
                pass"""
    rank = rig.rank(*python(script))
    await says(rank, "ready at 0.02\n")
    rig.fault(0)
    assert await statuses(rank) == [75]
    assert float(re.search(r"interval (\S+)", rank.output)[1]) < 0.001


async def test_on_fault_has_its_say_inside_a_wrapper(rig):
    script = """
        def decide(event):
            print("heard", event.payload["code"])
            return event.payload["level"] == "RestartBusiness"
        with ftbus.guard(on_fault=decide):
            print("ready")
            time.sleep(600)"""
    rank = rig.rank(*RUN, "--", *python(script))
    await says(rank, "ready")
    await rig.bound(1)
    rig.fault(0, RESTART_BUSINESS)
    await rig.events("name=NPU_FAULT")
    await says(rank, "heard 80E01801")
    rig.fault(0, RESTART_BUSINESS)
    rig.fault(0)
    assert await statuses(rank) == [75]
    assert re.findall(r"heard (\w+)", rank.output) == ["80E01801", "80E18005"]
    await rig.bound(0)
    [aborted] = await history(rig.bus, "name=FTB_MPI_PROCS_ABORTED|FTB_MPI_PROCS_DEAD")
    assert "80E18005" in aborted.payload["reason"]


async def test_ranks_at_different_speeds_redo_and_checkpoint_at_one_step(rig):
    script = """
        def save():
            print("save", step)
            if job.rank:
                raise OSError("disk full")
        with ftbus.guard(on_checkpoint=save, on_redo=lambda _: print("redo", step)) as job:
            print("ready")
            for step in range(10**6):
                time.sleep(0.01 + 0.002 * job.rank)
                job.progress()"""
    job = [rig.rank(*python(script), rank=at, size=2) for at in range(2)]
    for rank in job:
        await says(rank, "ready")
    rig.fault(1, RESTART_REQUEST)
    for rank in job:
        await says(rank, "redo")
    await rig.evacuate()
    assert await statuses(*job) == [76, 76]
    first, second = (re.findall(r"^(redo|save) (\d+)", rank.output, re.M) for rank in job)
    assert first == second and [what for what, _ in first] == ["redo", "save"]
    [saved] = await rig.events("name=FTB_MPI_PROCS_CKPTED")
    [failed] = await rig.events("name=FTB_MPI_PROCS_CKPT_FAIL")
    assert (saved.ranks, failed.ranks) == ((0,), (1,))
    assert failed.payload["reason"] == "OSError: disk full"


@pytest.mark.parametrize("size", [1, 2])
async def test_a_scheduler_that_named_the_attempt_itself_hears_once_all_have_saved(rig, size):
    script = """
        with ftbus.guard(on_checkpoint=lambda: None) as job:
            print("ready")
            while True:
                time.sleep(0.01)
                job.progress()"""
    pod = {"FTBUS_RANK": "", "TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_RESTART_COUNT": "0"}
    job = [
        rig.rank(*python(script), rank=at, size=size, attempt="", RANK=str(at), **pod)
        for at in range(size)
    ]
    for rank in job:
        await says(rank, "ready")
    await rig.evacuate(attempt="pods-1")
    assert await statuses(*job) == [76] * size
    *each_ranks, last = await history(rig.bus, "name=FTB_MPI_PROCS_CKPTED")
    assert sorted(each.ranks for each in each_ranks) == [(at,) for at in range(size)]
    evidence, moving = AttemptHistory(), ManagedJob("train", "pods-1", "running", {})
    for each in each_ranks:
        evidence.hear(each)
    assert not evidence.of(moving).answered  # or it would evict ranks that are still saving
    evidence.hear(last)
    assert evidence.of(moving).answered


@pytest.mark.parametrize(
    ("trouble", "evidence", "ends"),
    [("os.kill(os.getpid(), 19)", "stopped by a signal", -9), ("pass", "at step 1, while", 77)],
)
async def test_a_hang_report_names_the_rank_that_stopped_first(rig, trouble, evidence, ends):
    go = rig.folder / "go"
    script = f"""
        with ftbus.guard(hang_timeout=1) as job:
            while not os.path.exists("{go}"):
                time.sleep(0.01)
            job.progress()
            if job.rank == 0:
                {trouble}
            else:
                job.progress()
            time.sleep(600)"""
    job = [rig.rank(*python(script), rank=at, size=2) for at in range(2)]
    await rig.bound(2)
    go.touch()
    assert await statuses(*job) == [ends, 77]
    [hung] = await rig.events("name=RANKS_HUNG")
    assert hung.ranks == (0,) and evidence in hung.payload["reason"]
    await rig.bound(0)
    assert not await history(rig.bus, "name=FTB_MPI_PROCS_DEAD")


@pytest.mark.parametrize("wrapper", [(), (*RUN, "--")], ids=["alone", "wrapped"])
async def test_no_rank_is_hung_while_one_has_suspended_its_timer(rig, wrapper):
    go, saved = rig.folder / "go", rig.folder / "saved"
    script = f"""
        def wait_for(path):
            while not os.path.exists(path):
                time.sleep(0.01)
        with ftbus.guard() as job:
            if job.rank == 0:
                job.progress()
                with job.suspend_hang_timer():
                    with job.suspend_hang_timer():
                        open("{go}", "w").close()
                    wait_for("{saved}")
            else:
                wait_for("{go}")
                job.progress()
            time.sleep(600)"""
    command = (*wrapper, *python(script))
    job = [rig.rank(*command, rank=at, size=2, FTBUS_HANG_TIMEOUT="1") for at in range(2)]
    dismissed = await rig.events("name=ROLL_DISMISSED", 2)
    assert {each.ranks for each in dismissed} == {(0,)}
    assert not await history(rig.bus, "name=RANKS_HUNG|FTB_MPI_PROCS_ABORTED")
    saved.touch()
    assert await statuses(*job) == [77, 77]
    await rig.events("name=RANKS_HUNG")


async def test_an_exception_is_a_crash_and_a_broker_serves_in_place_of_a_node_socket(rig):
    direct = {"FTBUS_URL": rig.cluster.url, "size": 2}
    peer = rig.rank(*python("with ftbus.guard(): time.sleep(600)"), **direct)
    script = """
        with ftbus.guard() as job:
            job.report("resources", MemoryError("no room for " + os.fsdecode(bytes([255]))))
            job.report("communication", peer=0)
            1 / 0"""
    assert await statuses(rig.rank(*python(script), rank=1, **direct), peer) == [1, 77]
    assert [(each.name, each.ranks) for each in await rig.events("job=train", 4)] == [
        ("FTB_MPICH_RESOURCES", (1,)),
        ("FTB_MPI_PROCS_COMM_ERROR", (0,)),
        ("FTB_MPI_PROCS_DEAD", (1,)),
        ("FTB_MPI_PROCS_ABORTED", (0,)),
    ]
    assert "ZeroDivisionError" in peer.output and "no chip is bound" in peer.output


async def test_a_launcher_is_wrapped_with_all_its_chips_and_may_restart_its_ranks(rig):
    inner = """
        with ftbus.guard() as job:
            print("ready" if job.attempt == "0.1" else 1 / 0)
            time.sleep(600)"""
    torchrun = "export TORCHELASTIC_RUN_ID=none RANK=9 LOCAL_RANK=1 WORLD_SIZE=16\n" + (
        'for count in 0 1; do TORCHELASTIC_RESTART_COUNT=$count "$@"; done'
    )
    slurm = {"SLURM_JOB_ID": "42", "SLURM_STEP_ID": "0", "SLURM_PROCID": "1"}
    launcher = rig.cluster.spawn(
        *(*RUN, "--launcher", "--", "sh", "-c", torchrun, "sh", *python(inner)),
        env={"FTBUS_URL": rig.cluster.node_url("n1"), "ASCEND_RT_VISIBLE_DEVICES": "6,7", **slurm},
    )
    await says(launcher, "ready\n")
    bound = await rig.bound(2, "job=42")
    assert [(each.attempt, each.ranks, each.payload["devices"]) for each in bound] == [
        ("0", (), [6, 7]),
        ("0.1", (9,), [7]),
    ]
    rig.fault(6)
    assert await statuses(launcher) == [75]


def test_with_no_bus_the_job_finishes_with_one_warning(cluster, caplog):
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    with ftbus.guard(url=cluster.url, job="train", rank=3, hang_timeout=60) as job:
        job.progress()
        job.report("other", "nobody hears this")
        with pytest.raises(ftbus.InvalidInput, match="use other, resources"):
            job.report("oops")
        with pytest.raises(ftbus.InvalidInput, match="whole number"):
            job.resumed("last")
    assert (job.name, job.rank) == ("train", 3)
    assert ["the job runs on" in each.message for each in caplog.records] == [True]
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == before


@pytest.mark.parametrize(
    "bad",
    [
        {"hang_timeout": 0},
        {"rank": -1},
        {"job": ""},
        {"devices": "3"},
        {"devices": 3},
        {"on_checkpoint": "save"},
        {"on_checkpoint": until},
    ],
)
def test_bad_arguments_are_refused(cluster, bad):
    with pytest.raises(ftbus.InvalidInput), ftbus.guard(url=cluster.url, **bad):
        pass
