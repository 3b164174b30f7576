"""Real MindSpore on CPUs, under an msrun that returns at once and leaves its workers running."""

import pytest

from tests.support.netns import private_network
from tests.workload.launchers import Traces, msrun, path_with
from tests.workload.rig import RUN, alive, environment, says, statuses

pytestmark = [pytest.mark.mindspore, pytest.mark.timeout(600)]

# The scheduler runs this too, and stays in `init`. The ranks agree on the step at which they save.
TRAINING = """
import os, signal, sys, time
from pathlib import Path
asked = []
signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
import mindspore
from mindspore import communication, ops
mindspore.set_device("CPU")
communication.init("mccl")
mine = Path(sys.argv[1], f"rank-{communication.get_rank()}")
mine.with_suffix(".new").write_text(str(os.getpid()))
mine.with_suffix(".new").rename(mine.with_suffix(".pid"))
step = 0
while not ops.AllReduce()(mindspore.Tensor([len(asked)], mindspore.float32)).asnumpy()[0]:
    step += 1
    time.sleep(0.05)
mine.with_suffix(".saved").write_text(str(step))
"""


async def test_the_wrapper_stays_with_the_workers_until_they_have_saved(rig):
    traces, program = Traces(rig.folder / "traces"), rig.folder / "train.py"
    program.write_text(TRAINING)
    command = msrun(program, traces.folder, logs=rig.folder / "logs")
    path = path_with(environment("mindspore"))
    with private_network() as inside:
        job = rig.rank(*inside, *RUN, "--checkpoint-signal", "USR1", "--", *command, PATH=path)
        await traces.training(2, job)
        await says(job, "waiting for them")
        await rig.evacuate()
        assert await statuses(job) == [76]
    await rig.events("name=FTB_MPI_PROCS_CKPTED")
    first, second = traces.files(".saved").values()
    assert first == second and not alive(traces.pids())
