"""Spare nodes in a real allocation, with real PyTorch."""

import asyncio
import shlex

import pytest

from tests.recovery.conftest import forker  # noqa: F401
from tests.recovery.jobs import TRAINER, TrainingLog
from tests.slurm.site import RESTART_NPU
from tests.support.cluster import FTBUS, first, history
from tests.support.waiting import PATIENCE_S, until
from tests.workload.rig import environment

LIMIT_S = 8 * PATIENCE_S

pytestmark = [
    *(pytest.mark.slurm, pytest.mark.xdist_group("slurm")),
    *(pytest.mark.torch, pytest.mark.timeout(2 * LIMIT_S)),
]

# As in docs/spares.md. All nodes are one host here, so `ftbus` is a script that finds its agent.
SCRIPT = """\
#SBATCH --nodes=2 --ntasks-per-node=2 --gres=npu:2 --no-kill --exclude=n3
export PATH={path} GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500
srun --kill-on-bad-exit=0 --wait=0 ftbus run --recover --spares 2 -- \\
    python {trainer} {folder}
"""


async def test_a_node_is_left_and_reset_within_the_allocation_and_no_bit_changes(
    open_site,
    cluster,
    slurm,
    forker,  # noqa: F811
):
    site = await open_site("n1", "n2")
    site.scheduler("--act")
    cluster.start("reset-controller", "--act")
    settings = {"kind": "ddp", "steps": 200}
    log = TrainingLog(cluster.folder, pause=0.5, **settings)
    (tools := cluster.folder / "tools").mkdir()
    url = cluster.node_url("$SLURMD_NODENAME")
    (tools / "ftbus").write_text(
        f'#!/bin/sh\nFTBUS_URL={url} FTBUS_DEVICES=$SLURM_LOCALID exec {shlex.join(FTBUS)} "$@"\n'
    )
    (tools / "ftbus").chmod(0o755)
    path = f"{tools}:{environment('torch')}:$PATH"
    script = SCRIPT.format(path=path, trainer=TRAINER, folder=log.folder)
    job = await slurm.submit(script, f"--output={log.folder}/output")
    await until(lambda: len(log.entries("step")) > 2, LIMIT_S)

    cluster.hardware("n1").raise_fault(1, RESTART_NPU)
    await slurm.flag_becomes("n1", "drain")
    await until(lambda: history(site.bus, "name=RESET_DONE,node=n1"), LIMIT_S)
    await slurm.flag_becomes("n1", "drain", present=False)
    assert not log.results, "the reset has not waited for the allocation to end"
    (log.folder / "hurry").touch()
    await until(lambda: len(log.results) == 2, LIMIT_S)
    await slurm.reaches(job, "COMPLETED")

    plans = await history(site.bus, "name=RECOVERY_PLANNED")
    assert [(p.payload["mode"], *p.payload["standbys"]) for p in plans] == [
        ("in-place", "1"),
        ("in-place", "0"),
    ]
    assert (await first(site.bus, "name=SWAP_REQUESTED")).ranks == (0,)
    assert await slurm.restarts(job) == 0
    assert not await history(site.bus, "name=JOB_MOVING|JOB_EVACUATE")
    assert log.results == (await asyncio.to_thread(forker.undisturbed, 2, **settings)).results
