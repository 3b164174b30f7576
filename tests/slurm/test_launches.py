"""Several launches in one job of a real Slurm. A crash ends the ranks of its own launch alone."""

import shlex

import pytest

from tests.support.cluster import FTBUS
from tests.support.waiting import until
from tests.workload.rig import environment, rig_of

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm")]

# `rank.sh LAUNCH` runs one rank, which waits to be given an exit status, and records the wrapper's.
RANK = """
cd {folder}; me=$1.${{OMPI_COMM_WORLD_RANK:-${{PMI_RANK:-$SLURM_PROCID}}}}
TMPDIR=$PWD {ftbus} run --url {url} --device 0 -- \\
    sh -c 'until [ -s $0.go ]; do sleep 0.05; done; exit $(cat $0.go)' $me
echo $? > $me.status
"""
HETEROGENEOUS = "#SBATCH -n2 -wn1\n#SBATCH hetjob\n#SBATCH -n2 -wn2"
MPIEXEC = {
    "mpich": "-launcher fork -hosts 127.0.0.1",
    "openmpi": "--allow-run-as-root --oversubscribe --bind-to none --prtemca ras ^slurm",
}


@pytest.fixture
async def site(cluster, slurm):
    async with rig_of(cluster, "n1", "n2") as rig:
        url = cluster.node_url("$SLURMD_NODENAME")
        script = RANK.format(folder=rig.folder, ftbus=shlex.join(FTBUS), url=url)
        (rig.folder / "rank.sh").write_text(script)
        yield rig


async def statuses(site, *ranks):
    files = [site.folder / f"{rank}.status" for rank in ranks]
    await until(lambda: all(file.exists() and file.read_text() for file in files))
    return [int(file.read_text()) for file in files]


async def crash_first_launch(site, ranks_each):
    """Crashes rank 0 of launch a. Once all of that launch has left, launch b is let finish."""
    first, second = ([f"{launch}.{n}" for n in range(ranks_each)] for launch in "ab")
    await site.bound(2 * ranks_each, "node=n1|n2")
    (site.folder / "a.0.go").write_text("3")
    assert await statuses(site, *first) == [3, 77][:ranks_each]
    await site.bound(ranks_each, "node=n1|n2")
    for rank in second:
        (site.folder / f"{rank}.go").write_text("0")
    assert await statuses(site, *second) == [0] * ranks_each


@pytest.mark.parametrize(
    ("options", "launch", "ranks_each"),
    [
        ("#SBATCH -n2 -wn1", "srun --overlap -n1 {rank}", 1),
        ("#SBATCH -n4 -N2 -wn[1-2]", "srun --overlap -n2 -N2 {rank}", 2),
        ("#SBATCH -n2 -wn1", "{rank}", 1),
        (HETEROGENEOUS, "srun --overlap -n1 {rank} : --overlap -n1 {rank}", 2),
    ],
    ids=["lone tasks", "steps", "no srun", "heterogeneous"],
)
async def test_two_launches_of_a_job(site, slurm, options, launch, ranks_each):
    launches = (launch.format(rank=f"sh {site.folder}/rank.sh {name}") for name in "ab")
    job = await slurm.submit(f"{options}\n" + " & ".join([*launches, "wait"]))
    await site.bound(2 * ranks_each, f"job={job},attempt=0")
    await crash_first_launch(site, ranks_each)


@pytest.mark.mpi
@pytest.mark.parametrize("mpi", MPIEXEC)
async def test_two_mpiexec_of_a_job(site, slurm, mpi):
    mpiexec = f"HOME={site.folder} {environment(mpi)}/mpiexec {MPIEXEC[mpi]} -n 2"
    launches = (f"{mpiexec} sh {site.folder}/rank.sh {name}" for name in "ab")
    await slurm.submit(" & ".join([*launches, "wait"]), "-n4", "-wn1")
    await crash_first_launch(site, 2)


async def test_two_tasks_of_an_array(site, slurm):
    name = "$(echo $SLURM_ARRAY_TASK_ID | tr 01 ab)"
    await slurm.submit(f"srun sh {site.folder}/rank.sh {name}", "--array=0-1", "-n2", "-wn1")
    await crash_first_launch(site, 2)


async def test_a_fault_ends_every_step_of_the_job(site, slurm):
    steps = (f"srun -N1 -n1 -w{node} sh {site.folder}/rank.sh {node}" for node in ("n1", "n2"))
    job = await slurm.submit(" & ".join([*steps, "wait"]), "-n2", "-wn[1-2]")
    await site.bound(2, f"job={job}")
    site.fault(0, node="n2")
    assert await statuses(site, "n1.0", "n2.0") == [75, 75]
