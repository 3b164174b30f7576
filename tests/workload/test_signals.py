"""Whom `ftbus run` signals: for a signal from outside, for a checkpoint, and at the end."""

import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from ftbus.events.catalog import Note
from ftbus.events.catalog.scheduling import SCHEDULING_CLOSED
from ftbus.workload import processes
from tests.support.cluster import history
from tests.support.netns import private_network
from tests.support.waiting import PATIENCE_S
from tests.workload.launchers import (
    TRAINER,
    Traces,
    mpiexec,
    msrun,
    path_with,
    python,
    script,
    torchrun,
)
from tests.workload.rig import RUN, alive, says, statuses

CHECKPOINTING = (*RUN, "--checkpoint-signal", "USR1", "--")
# A script starts it, so the wrapper does not lead its process group.
IN_A_SCRIPT = ("sh", "-c", 'trap : TERM; "$@"', "script")


@pytest.fixture
def traces(cluster):
    return Traces(cluster.folder / "traces")


def train(traces, happening="clean"):
    return TRAINER, traces.folder, happening


def shell(text, *flags):
    return *RUN, *flags, "--", "sh", "-c", text


def command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")


@pytest.mark.parametrize("above", [(), IN_A_SCRIPT], ids=["leader", "member"])
@pytest.mark.parametrize(
    "whom", ["wrapper", "family", "group", "everyone", "ftbus run", "trainer.py"]
)
async def test_a_signal_from_outside_arrives_once_where_it_would(cluster, traces, whom, above):
    """The family is the wrapper and its children. The last two are patterns for `pkill -f`."""
    job = cluster.spawn(*above, *RUN, "--", *python(*train(traces)))
    await traces.training(1)
    wrapper = processes.children(job.pid)[0] if above else job.pid
    everyone = [wrapper, *processes.descendants(wrapper)]
    matching = [pid for pid in everyone if whom in command_line(pid)]
    family = [*processes.children(wrapper), wrapper]
    named = {"wrapper": [wrapper], "family": family, "group": [-job.pid], "everyone": everyone}
    for pid in named.get(whom, matching):
        os.kill(pid, signal.SIGTERM)
    assert await statuses(job) == [0]
    hit = ["rank-0"] if whom in ("wrapper", "family", "ftbus run") else ["rank-0", "loader-0"]
    assert traces.files(".signals") == {f"{name}.signals": ["SIGTERM"] for name in hit}


async def test_ctrl_c_at_a_terminal_arrives_once(cluster, traces):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *RUN, "--", *python(*train(traces))]
    with subprocess.Popen(command, stdin=theirs, env=cluster.environment) as process:
        await traces.training(1)
        os.write(ours, b"\x03")
        assert process.wait(PATIENCE_S) == 0
    os.close(ours), os.close(theirs)
    assert list(traces.files(".signals").values()) == [["SIGINT"]] * 2


async def test_a_signal_that_was_ignored_reaches_a_command_that_handles_it(cluster, traces):
    ignoring = ("sh", "-c", 'trap "" INT; exec "$@"', "script")
    job = cluster.spawn(*ignoring, *RUN, "--", *python(*train(traces)))
    await traces.training(1)
    job.send_signal(signal.SIGINT)
    assert await statuses(job) == [0]
    assert traces.files(".signals") == {"rank-0.signals": ["SIGINT"]}


@pytest.mark.parametrize("guarded", [False, True])
async def test_a_rank_that_saves_on_sigterm_outlasts_the_peers_that_have_exited(rig, guarded):
    slow = f"""import contextlib, ftbus, os, signal, time
signal.signal(signal.SIGTERM, lambda *_: print("saving", flush=True))
with {"ftbus.guard()" if guarded else "contextlib.nullcontext()"}:
    print("ready", flush=True)
    while not os.path.exists("{rig.folder}/saved"):
        time.sleep(0.05)"""
    quick = rig.rank(*shell("echo ready; exec sleep 600"), size=2)
    saver = rig.rank(*RUN, "--", *python("-c", slow), rank=1, size=2)
    await says(quick, "ready"), await says(saver, "ready")
    saver.send_signal(signal.SIGTERM)
    await says(saver, "saving")
    quick.send_signal(signal.SIGTERM)
    await rig.events("name=FTB_MPI_PROCS_ABORTED")
    rig.fault(1, 0x80BB8000)  # it is only printed, and shows that the peer's end has been heard
    await says(saver, "80BB8000")
    (rig.folder / "saved").touch()
    assert await statuses(quick, saver) == [-signal.SIGTERM, 0]


def test_a_script_runs_as_it_would_from_a_shell(cluster):
    """It has no #! line, leads its process group, and is in the C locale."""
    path = cluster.folder / "script"
    path.write_text('echo "locale:$LC_CTYPE $1"; trap "exit 5" TERM; kill -TERM -$$')
    path.chmod(0o755)
    variables = {"PATH": os.defpath, "FTBUS_URL": cluster.url}
    done = subprocess.run(
        [*RUN, "--", path, "a b"], env=variables, capture_output=True, start_new_session=True
    )
    assert (done.returncode, done.stdout) == (5, b"locale: a b\n")


def test_only_the_wrapper_and_its_command_hold_the_launchers_descriptors(cluster):
    """MPICH's mpiexec exits with 9 if a rank that it has killed still seems to have them open."""

    def holds_a_pipe(pid):
        return not pipes.isdisjoint(map(Path.readlink, Path(f"/proc/{pid}/fd").iterdir()))

    ours, theirs = os.pipe()
    with (
        os.fdopen(ours), os.fdopen(theirs, "w"),
        subprocess.Popen(
            [*RUN, "--", "sh", "-c", "echo $$; read line"], env={"FTBUS_URL": cluster.url},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[theirs],
        ) as wrapper,
    ):  # fmt: skip
        command = int(wrapper.stdout.readline())
        ends = ours, wrapper.stdin.fileno(), wrapper.stdout.fileno()
        pipes = {Path(f"/proc/self/fd/{each}").readlink() for each in ends}
        below = processes.descendants(wrapper.pid)
        assert len(below) == 3 and list(filter(holds_a_pipe, below)) == [command]


@pytest.mark.parametrize(
    ("status", "flags", "survives"),
    [(0, (), True), (1, (), False), (0, ["--end-leftovers"], False)],
)
async def test_a_leftover_is_ended_after_a_crash_or_on_request(cluster, status, flags, survives):
    job = cluster.spawn(*shell(f"setsid sleep 600 & echo pid $!; exit {status}", *flags))
    assert await statuses(job) == [status]
    left = alive([int(job.wait_for(r"pid (\d+)")[1])])
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert bool(left) == survives


async def test_the_wrapper_stays_with_the_ranks_that_a_script_leaves_running(rig, traces):
    starter = ("sh", "-c", 'for rank in 0 1; do RANK_ID=$rank "$@" & done', "script")
    job = rig.rank(*RUN, "--", *starter, *python(*train(traces)))
    await traces.training(2, job)
    await says(job, "waiting for them")
    rig.fault(0)
    assert await statuses(job) == [75]
    assert not alive(traces.pids())


BETWEEN = {
    "script": lambda train, _: script(*python(*train)),
    "wrapper": lambda train, _: (*RUN, "--", "timeout", "1h", *script(*python(*train))),
    "torchrun": lambda train, _: script(*torchrun(*train)),
    "msrun": lambda train, logs: msrun(*train, logs=logs, join=True),
    "mpich": lambda train, _: mpiexec(*script(*python(*train))),
    "openmpi": lambda train, _: mpiexec(*python(*train), kind="openmpi"),
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("between", "ranks"),
    [
        ("script", 1),
        ("wrapper", 1),
        pytest.param("torchrun", 2, marks=pytest.mark.torch),
        pytest.param("msrun", 2, marks=pytest.mark.mindspore),
        pytest.param("mpich", 2, marks=pytest.mark.mpi),
        pytest.param("openmpi", 2, marks=pytest.mark.mpi),
    ],
)
async def test_the_checkpoint_signal_reaches_the_trainers_alone(rig, traces, between, ranks):
    with private_network() as inside:
        command = BETWEEN[between](train(traces), rig.folder / "logs")
        job = rig.rank(*inside, *CHECKPOINTING, *command, PATH=path_with())
        await traces.training(ranks, job)
        await rig.evacuate()
        assert await statuses(job) == [76]
    await rig.events("name=FTB_MPI_PROCS_CKPTED")
    assert traces.files(".signals") == {f"rank-{at}.signals": ["SIGUSR1"] for at in range(ranks)}
    assert len(traces.files(".saved")) == ranks


@pytest.mark.mpi
async def test_the_checkpoint_signal_goes_to_a_launcher_with_ranks_on_other_hosts(rig, traces):
    """Both hosts are this one, but the wrapper cannot know that. mpiexec signals whole groups."""
    command = mpiexec(*python(*train(traces)))
    command = ["127.0.0.1,127.0.0.2" if each == "127.0.0.1" else each for each in command]
    with private_network() as inside:
        job = rig.rank(*inside, *CHECKPOINTING, *command)
        await traces.training(2, job)
        await rig.evacuate()
        assert await statuses(job) == [76]
    assert list(traces.files(".signals").values()) == [["SIGUSR1"]] * 4


async def test_the_checkpoint_signal_waits_until_the_trainer_has_a_handler(rig, traces):
    starting = f'echo starting; until [ -e {rig.folder}/loaded ]; do sleep 0.05; done; exec "$@"'
    job = rig.rank(*CHECKPOINTING, "sh", "-c", starting, "script", *python(*train(traces)))
    await says(job, "starting")
    await rig.evacuate()
    await says(job, "no process handles SIGUSR1 yet")
    (rig.folder / "loaded").touch()
    assert await statuses(job) == [76]
    await rig.events("name=FTB_MPI_PROCS_CKPTED")


# `ftbus`, for which /proc blocks on the process `stuck`, as on one that is stuck in the driver.
BLOCKING_PROC = """
import pathlib, threading
from ftbus.cli.main import main
from ftbus.workload import launchers

def read_bytes(path, read=pathlib.Path.read_bytes):
    if path.name == "cmdline" and read(path).startswith(b"stuck"):
        threading.Event().wait()
    return read(path)

pathlib.Path.read_bytes, launchers._SEARCH_S = read_bytes, 0.2
main()
"""


@pytest.mark.parametrize("status", [76, 77], ids=["evacuation", "dead peer"])
async def test_a_trainer_that_cannot_be_read_is_still_ended(rig, status):
    command = ("bash", "-c", "exec -a stuck sh -c 'echo ready; sleep 600; exit'")
    wrapper = python("-c", BLOCKING_PROC, "run", "--checkpoint-signal", "USR1", "--")
    job = rig.rank(*wrapper, *command)
    await says(job, "ready")
    if status == 76:
        await rig.evacuate(within_s=2)
    else:
        await rig.bus.publish("site.mpi.test", "FTB_MPI_PROCS_DEAD", "error", job="train")
    assert await statuses(job) == [status]


async def test_a_command_that_outlives_a_withdrawn_order_ends_with_its_own_status(rig):
    loop = f"echo ready; until [ -e {rig.folder}/done ]; do sleep 0.05; done"
    job = rig.rank(*CHECKPOINTING, "sh", "-c", f"trap 'echo saved' USR1; {loop}")
    await says(job, "ready")
    order = await rig.evacuate(within_s=3, condition="evacuate/train")
    await rig.bus.send(SCHEDULING_CLOSED.closing(order, Note()))
    await says(job, "saved"), await says(job, "no longer stands")
    (rig.folder / "done").touch()
    assert await statuses(job) == [0]
    await rig.bound(0)
    assert not await history(rig.bus, "name=FTB_MPI_PROCS_CKPTED")
