"""The warm restart of a real PyTorch job, under a real torchrun that is allowed no restart."""

import re
from pathlib import Path

import pytest

from tests.support.netns import private_network
from tests.support.waiting import until
from tests.workload.launchers import SLOW_START_S, torchrun
from tests.workload.rig import RUN, environment

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

TRAINER = Path(__file__).with_name("torch_trainer.py")


async def test_ranks_are_forked_anew_and_meet_at_a_new_store(rig):
    rank = (*RUN, "--recover", "--", environment("torch") / "python", TRAINER, rig.folder)
    variables = {
        "FTBUS_URL": rig.cluster.node_url("n1"),
        "FTBUS_JOB": "train",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TMPDIR": str(rig.folder),
    }
    with private_network() as inside:
        job = rig.cluster.spawn(*inside, *torchrun("--no-python", *rank), env=variables)
        await until(lambda: job.popen.poll() is not None, SLOW_START_S)
    assert job.popen.returncode == 0
    assert len(re.findall("finished", job.output)) == 2
    starts = re.findall(r"started (\d) (\w+) (\d+) (\d+)", job.output)
    assert [preloaded for _, preloaded, _, _ in starts] == ["False"] * 2 + ["True"] * 4
    assert len({each[2] for each in starts}) == len({each[3] for each in starts}) == 6  # seeds
    assert [each.ranks for each in await rig.events("name=JOB_RECOVERING")] == [(1,), (1,)]
