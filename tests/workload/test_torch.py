"""Real torchrun with gloo. Torch starts slowly, so each launch goes through several things."""

import os
import signal
import zipfile

import pytest

from tests.support.cluster import history
from tests.support.needs import ROOT
from tests.support.netns import private_network
from tests.support.waiting import until
from tests.workload.rig import RUN, alive, environment, statuses

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

EXAMPLE = ROOT / "examples" / "torch_job.py"


def contents(checkpoint):
    """The step and the weights, to the bit, with no wait for torch to load."""
    with zipfile.ZipFile(checkpoint) as archive:
        names = {name.partition("/")[2]: name for name in archive.namelist()}
        parts = ("data.pkl", "data/0", "data/1", "data/2", "data/3")
        return [archive.read(names[part]) for part in parts]


async def test_training_survives_a_kill_a_stop_a_fault_and_an_evacuation(rig):
    programs, checkpoint = environment("torch"), rig.folder / "model.pt"

    def start(attempt, chips, *command, **more):
        variables = {
            "FTBUS_URL": rig.cluster.node_url("n1"),
            "FTBUS_HANG_TIMEOUT": "4",
            "SLURM_JOB_ID": "train",
            "SLURM_RESTART_COUNT": str(attempt),
            "ASCEND_RT_VISIBLE_DEVICES": chips,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "TMPDIR": str(rig.folder),
        }
        return rig.cluster.spawn(*inside, *command, env=variables | more)

    def torchrun(attempt, chips):
        """As `srun ftbus run -- torchrun ...` starts it."""
        flags = "--nproc-per-node 2 --max-restarts 2 --rdzv-backend c10d --local-addr 127.0.0.1"
        meeting = ("--rdzv-endpoint", f"127.0.0.1:{29400 + attempt}")  # in a network of its own
        launcher = (programs / "torchrun", *flags.split(), *meeting)
        return start(attempt, chips, *RUN, "--", *launcher, EXAMPLE, checkpoint, 10**9)

    def bare_ranks(attempt, chips, path, steps):
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(29400 + attempt), "WORLD_SIZE": "2"}
        command = (programs / "python", EXAMPLE, path, steps)
        return [start(attempt, chips, *command, RANK=at, LOCAL_RANK=at, **world) for at in "01"]

    def stamp():
        return checkpoint.exists() and checkpoint.stat().st_mtime_ns

    async def training(attempt):
        bound = await rig.bound(2, f"attempt={attempt}")
        before = stamp()
        await until(lambda: stamp() != before)
        return [each.payload["pid"] for each in bound]

    async def ranks_of(name, attempt):
        return [each.ranks for each in await rig.events(f"name={name},attempt={attempt}")]

    with private_network() as inside:
        job = torchrun(0, chips="2,3")
        os.kill((await training("0.0"))[1], signal.SIGKILL)
        assert (await ranks_of("FTB_MPI_PROCS_DEAD", "0.0"))[0] == (1,)

        os.kill((await training("0.1"))[1], signal.SIGSTOP)
        assert await ranks_of("RANKS_HUNG", "0.1") == [(1,)]

        pids = await training("0.2")
        rig.fault(3)
        assert await statuses(job) == [75]
        assert not alive(pids)
        assert await ranks_of("NPU_FAULT", "0.2") == [(1,)]

        job = torchrun(1, chips="4,5")
        await training("1.0")
        await rig.evacuate(attempt="1")
        assert await statuses(job) == [76]
        assert sorted(await ranks_of("FTB_MPI_PROCS_CKPTED", "1.0")) == [(0,), (1,)]
        [resumed] = await history(rig.bus, "name=FTB_MPI_PROCS_RESTARTED,attempt=1.0,rank=0")
        [agreed] = await history(rig.bus, "name=STEP_AGREED")
        evacuated_at = resumed.payload["step"] + agreed.payload["step"]

        # Side by side: one job resumes, and one was never disturbed.
        steps, reference = evacuated_at + 10, rig.folder / "reference.pt"
        last = bare_ranks(2, "4,5", checkpoint, steps) + bare_ranks(3, "6,7", reference, steps)
        await until(lambda: all(rank.popen.poll() is not None for rank in last), timeout=240)
        assert await statuses(*last) == [0] * 4
    [resumed] = await history(rig.bus, "name=FTB_MPI_PROCS_RESTARTED,attempt=2,rank=0")
    assert resumed.payload["step"] == evacuated_at
    assert contents(checkpoint) == contents(reference)


async def test_a_trainer_with_a_data_loader_saves_on_sigterm(cluster):
    """A loader's worker that is signalled too makes the trainer raise while it saves."""
    program = """
import itertools, signal, time, torch
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=1))
print("step", next(batches), flush=True)
while not asked:
    time.sleep(0.01)
print("saved after", len(list(itertools.islice(batches, 20))))"""
    job = cluster.spawn(
        *RUN, "--grace", "60s", "--", environment("torch") / "python", "-c", program
    )
    job.wait_for("step", timeout=240)
    job.send_signal(signal.SIGTERM)
    assert await statuses(job) == [0]
    assert "saved after 20" in job.output
