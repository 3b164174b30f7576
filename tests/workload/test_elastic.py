"""Real torchrun with --nnodes 1:2, whose second node is lost and then comes back."""

import math
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ftbus.workload import processes
from tests.support.cluster import history
from tests.support.netns import private_network
from tests.support.waiting import until
from tests.workload.rig import RUN, environment, rig_of, statuses

TRAINER = """
import ftbus, time
with ftbus.guard(on_checkpoint=lambda: None) as job:
    print(f"attempt {job.attempt} of size {job.size}", flush=True)
    while True:
        time.sleep(0.05)
        job.progress()
"""


@pytest.mark.torch
@pytest.mark.timeout(600)
async def test_a_job_outlives_a_node_and_its_ranks_agree_after_the_node_has_rejoined(cluster):
    def torchrun(node, device):
        timing = f"keep_alive_interval=2,last_call_timeout=1,is_host={int(node == 'n1')}"
        flags = "--nnodes 1:2 --max-restarts 3 --monitor-interval 0.1 --rdzv-backend c10d"
        meeting = f"--rdzv-id 1 --rdzv-endpoint 127.0.0.1:29400 --rdzv-conf {timing}"
        launcher = (environment("torch") / "torchrun", *f"{flags} {meeting}".split())
        trainer = ("--local-addr", "127.0.0.1", "--no-python", sys.executable, "-c", TRAINER)
        # As most jobs are launched: by a script, so the wrapper's own command does not tell.
        script = ("sh", "-c", '. "$0"', cluster.folder / f"{node}.sh")
        script[-1].write_text(f"exec {shlex.join(map(str, (*launcher, *trainer)))}")
        variables = {"FTBUS_URL": cluster.node_url(node), "TMPDIR": str(cluster.folder)}
        variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or torchrun hangs at a rejoin
        wrapper = (*RUN, "--job", "train", "--device", device, "--")
        return cluster.spawn(*inside, *wrapper, *script, env=variables)

    async def trains(node, size):
        def last_round():
            assert node.popen.poll() is None, node.output
            rounds = re.findall(r"attempt (\d+) of size (\d)", node.output)
            return rounds and rounds[-1][1] == str(size) and rounds[-1][0]

        return await until(last_round, timeout=240)

    async with rig_of(cluster, "n1", "n2") as rig:
        with private_network() as inside:
            first, second = torchrun("n1", 0), torchrun("n2", 0)
            assert [await trains(node, 2) for node in (first, second)] == ["0", "0"]

            below = processes.descendants(second.pid)
            os.kill(next(pid for pid in below if b"--nnodes" in command_of(pid)), signal.SIGKILL)
            assert await trains(first, 1) == "1"
            assert await statuses(second) == [-signal.SIGKILL]

            second = torchrun("n2", 0)
            assert [await trains(node, 2) for node in (first, second)] == ["1", "0"]
            await rig.evacuate(attempt=None)
            assert await statuses(first, second) == [76, 76]
        saved = await history(rig.bus, "name=FTB_MPI_PROCS_CKPTED")
    assert sorted(each.attempt for each in saved) == ["0", "1"]


def command_of(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


ASKS = "from ftbus.workload.launchers import *; print(peer_loss_delay_s(is_wrapper={}))"
PARENT = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
RANK = {"TORCHELASTIC_RUN_ID": "1", "TORCHELASTIC_RESTART_COUNT": "0"}


@pytest.mark.parametrize(
    ("command", "variables", "leaves_it"),
    [
        ("torchrun --nnodes 2 train.py", {}, False),
        ("torchrun --nnodes=2:2 --max-restarts=0 train.py", {}, False),
        ("torchrun --nnodes=1:2 train.py", {}, True),
        ("-m torch.distributed.run --nnodes 2 --max_restarts 3 train.py", {}, True),
        ("/opt/bin/torchrun train.py", {"PET_NNODES": "1:4"}, True),
        ("train.py --nnodes 1:2", {}, False),
    ],
)
def test_a_wrapper_leaves_a_lost_peer_to_a_launcher_that_can_outlive_it(
    command, variables, leaves_it
):
    delay_s = ask(ASKS.format(True), *command.split(), **variables)
    assert delay_s == (math.inf if leaves_it else 0)


@pytest.mark.parametrize(
    ("flags", "restarts", "delay_s"),
    [
        ("--nnodes 2", "3", 0),
        ("--nnodes 1:2", "3", 7),
        ("--nnodes 1:2 --monitor-interval 0.5", "3", 2.5),
        ("--nnodes 1:2", "0", math.inf),
    ],
)
def test_a_rank_lets_an_elastic_torchrun_act_first(flags, restarts, delay_s):
    command = (PARENT, ASKS.format(False), "torchrun", *flags.split())
    assert ask(*command, **RANK, TORCHELASTIC_MAX_RESTARTS=restarts) == delay_s


def ask(*arguments, **variables):
    command = [sys.executable, "-c", *arguments]
    return float(subprocess.check_output(command, env=os.environ | variables))
