"""An MPI library's word, from inside a job that `ftbus run` guards."""

import pytest

from ftbus.workload.rules import PEER_FAILED
from tests.workload.rig import RUN, rig_of, statuses

pytestmark = [pytest.mark.cc, pytest.mark.xdist_group("libftb")]


async def test_mvapich2s_abort_stops_the_other_ranks_of_its_job(builds, cluster):
    abort = builds["plain"].command("mvapich2", "kvs_4821_0_node17", 1)
    cue = cluster.folder / "cue"
    # The rank lives on afterwards, so that only libftb's event can be what stops its peers.
    script = 'until [ -e "$0" ]; do sleep 0.01; done; "$@" && exec sleep 600'
    async with rig_of(cluster, "n1", "n2") as rig:
        peer = rig.rank(*RUN, "--", "sleep", 600, rank=0, size=2, node="n2", attempt="7")
        failing = ("sh", "-c", script, cue, *abort)
        rig.rank(*RUN, "--observe", "--", *failing, rank=1, size=2, attempt="7")
        await rig.bound(2)
        cue.touch()
        [event] = await rig.events("space=ftb.mpi.mvapich2")
        assert (event.job, event.attempt, event.ranks) == ("train", "7", (1,))
        assert event.payload["ftb"]["jobid"] == "kvs_4821_0_node"
        assert await statuses(peer) == [PEER_FAILED]
        assert await rig.events(f"name=FTB_MPI_PROCS_ABORTED,rank=0,cause={event.id}")


async def test_an_abort_in_a_commands_first_moment_is_its_jobs_too(builds, cluster):
    abort = builds["plain"].command("mvapich2", "kvs_4821_0_node17", 1)
    async with rig_of(cluster, "n1") as rig:
        peer = rig.rank(*RUN, "--", "sleep", 600, rank=0, size=2)
        await rig.bound(1)
        rig.rank(*RUN, "--", *abort, rank=1, size=2)
        [event] = await rig.events("space=ftb.mpi.mvapich2")
        assert (event.job, event.attempt, event.ranks) == ("train", "1", (1,))
        assert await statuses(peer) == [PEER_FAILED]
