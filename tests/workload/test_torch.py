"""Real torchrun with gloo. Torch starts slowly, so each launch goes through several things."""

import os
import signal
import subprocess

import pytest

from tests.support.cluster import history
from tests.support.needs import ROOT
from tests.support.netns import private_network
from tests.support.waiting import until
from tests.workload.rig import RUN, alive, environment, statuses

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

COMPARE = """
import sys, torch
ours, theirs = map(torch.load, sys.argv[1:])
assert ours["done"] == theirs["done"] and ours["model"].keys() == theirs["model"].keys()
assert all(torch.equal(ours["model"][name], theirs["model"][name]) for name in ours["model"])
"""


async def test_training_survives_a_kill_a_stop_a_fault_and_an_evacuation(rig):
    programs, checkpoint = environment("torch"), rig.folder / "model.pt"

    def torchrun(attempt, steps=10**9, path=checkpoint, chips="2,3", wrapper=(*RUN, "--")):
        """As `srun ftbus run -- torchrun ...` starts it."""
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
        flags = "--nproc-per-node 2 --max-restarts 2 --rdzv-backend c10d --local-addr 127.0.0.1"
        meeting = ("--rdzv-endpoint", f"127.0.0.1:{29400 + attempt}")  # in a network of its own
        example = (ROOT / "examples" / "torch_job.py", path, steps)
        command = (*inside, *wrapper, programs / "torchrun", *flags.split(), *meeting, *example)
        return rig.cluster.spawn(*command, env=variables)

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
        job = torchrun(0)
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

        # The last two are bare, side by side: one resumes, and one was never disturbed.
        steps, reference = evacuated_at + 10, rig.folder / "reference.pt"
        last = torchrun(2, steps, chips="4,5", wrapper=())
        undisturbed = torchrun(3, steps, reference, chips="6,7", wrapper=())
        await until(lambda: None not in (last.popen.poll(), undisturbed.popen.poll()), timeout=240)
        assert await statuses(last, undisturbed) == [0, 0]
    [resumed] = await history(rig.bus, "name=FTB_MPI_PROCS_RESTARTED,attempt=2.0,rank=0")
    assert resumed.payload["step"] == evacuated_at
    subprocess.run([programs / "python", "-c", COMPARE, checkpoint, reference], check=True)
