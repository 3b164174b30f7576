"""Real mpi4py, under MPICH and Open MPI."""

import json
import os
import signal

import pytest

from tests.support.cluster import history
from tests.support.needs import ROOT
from tests.support.netns import private_network
from tests.support.waiting import until
from tests.workload.rig import RUN, alive, environment, says, statuses

pytestmark = pytest.mark.mpi

FLAGS = {
    "mpich": ("-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1"),
    "openmpi": ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
}
# Knows nothing of ftbus. Rank 1 never joins the second collective.
UNCHANGED = """
import os, time
from mpi4py import MPI
MPI.COMM_WORLD.allreduce(1)
if MPI.COMM_WORLD.rank == 0:
    print("ready", flush=True)
else:
    time.sleep(600)
MPI.COMM_WORLD.allreduce(1)
"""
GUARDED = "import ftbus\nwith ftbus.guard():" + UNCHANGED.replace("\n", "\n    ")


@pytest.fixture(params=list(FLAGS))
def mpiexec(request, rig):
    programs = environment(request.param)
    with private_network() as inside:

        def launch(*arguments, wrapper=(), **variables):
            launcher = (*inside, programs / "mpiexec", *FLAGS[request.param], "-n", 2)
            defaults = {
                "FTBUS_URL": rig.cluster.node_url("n1"),
                "FTBUS_JOB": "train",
                "ASCEND_RT_VISIBLE_DEVICES": "4,5",
                "MPIR_CVAR_NOLOCAL": "1",  # a killed MPICH job would leave its shared memory
                "TMPDIR": str(rig.folder),
            }
            command = (*launcher, *wrapper, programs / "python", *arguments)
            return rig.cluster.spawn(*command, env=defaults | variables)

        yield launch


@pytest.mark.parametrize("how", ["guard", "run"])
async def test_a_fatal_fault_ends_ranks_that_wait_in_an_allreduce(rig, mpiexec, how):
    job = (
        mpiexec("-c", GUARDED) if how == "guard" else mpiexec("-c", UNCHANGED, wrapper=(*RUN, "--"))
    )
    await says(job, "ready")
    bound = await rig.bound(2)
    assert [(each.ranks, each.payload["devices"]) for each in bound] == [((0,), [4]), ((1,), [5])]
    rig.fault(5)
    assert await statuses(job) == [75]
    await rig.bound(0)
    await until(lambda: not alive(each.payload["pid"] for each in bound))
    [fault] = await rig.events("name=NPU_FAULT,job=train")
    reports = await history(rig.bus, "name=FTB_MPI_PROCS_ABORTED|FTB_MPI_PROCS_DEAD")
    assert fault.ranks == (1,)
    assert [(each.name[14:], each.cause) for each in reports] == [("ABORTED", fault.id)] * 2


async def test_the_example_survives_a_kill_a_stop_and_an_evacuation(rig, mpiexec):
    checkpoint, example = rig.folder / "pi.json", ROOT / "examples" / "mpi_job.py"

    def saved():
        return json.loads(checkpoint.read_text()) if checkpoint.exists() else {"steps": 0}

    async def running(attempt, **variables):
        await rig.bound(0)
        before = saved()["steps"]
        job = mpiexec(example, checkpoint, 10**9, FTBUS_ATTEMPT=attempt, **variables)
        await until(lambda: saved()["steps"] > before)
        return job, (await rig.bound(2))[1].payload["pid"], before

    job, second, _ = await running("1")
    os.kill(second, signal.SIGKILL)
    assert await statuses(job) != [0]
    await rig.bound(0)
    assert (1,) in [each.ranks for each in await rig.events("name=FTB_MPI_PROCS_DEAD")]

    job, second, _ = await running("2", FTBUS_HANG_TIMEOUT="2")
    os.kill(second, signal.SIGSTOP)
    assert await statuses(job) != [0]
    assert [each.ranks for each in await rig.events("name=RANKS_HUNG")] == [(1,)]
    await until(lambda: not alive([second]))

    job, _, before = await running("3")
    await rig.evacuate(attempt="3")
    assert await statuses(job) == [76]
    await rig.events("name=FTB_MPI_PROCS_CKPTED", 2)
    [agreed] = await rig.events("name=STEP_AGREED")
    assert saved()["steps"] == before + agreed.payload["step"]

    steps, reference = saved()["steps"] + 3, rig.folder / "reference.json"
    assert await statuses(mpiexec(example, checkpoint, steps, FTBUS_ATTEMPT="4")) == [0]
    assert await statuses(mpiexec(example, reference, steps, FTBUS_ATTEMPT="5")) == [0]
    assert saved() == json.loads(reference.read_text())
