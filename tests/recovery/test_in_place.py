"""Real PyTorch ranks, caught at chosen points. The test plays their wrappers; see jobs.py."""

import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

from ftbus.workload.restart import channel
from tests.docs.pages import blocks
from tests.recovery.jobs import HERE, TRAINER, PlayedJob, TrainingLog

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

STEPS = 12
NPU = f"sys.path.append({str(HERE / 'imitation')!r}); import torch_npu"


def trap(rank, point, step=None, action="kill", **more):
    when = {} if step is None else {"step": step}
    return {"rank": rank, "point": point, "action": action, **when, **more}


EVERY_POINT = [
    trap(1, "set-up"),
    trap(0, "accumulated", 0),
    trap(2, "start", 2),
    trap(0, "accumulated", 3),
    trap(1, "summed", 4),
    trap(0, "update", 6),
    trap(2, "updated", 8),
    trap(1, "update", STEPS - 1),
    trap(1, "end"),
]


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "zero", "manual"])
def test_a_kill_at_any_point_with_the_loss_of_the_node_changes_no_bit(forker, kind):
    # A new process takes a second to get used to FSDP's tensors, so that has fewer.
    traps = EVERY_POINT[2:6:3] if kind == "fsdp" else EVERY_POINT
    with PlayedJob(forker, 3, kind=kind, steps=STEPS, traps=traps) as job:
        job.run(memory_is_lost=True)
        job.assert_ends_as_undisturbed()
        assert job.most_steps_redone() <= 1
        assert job.output.count("copies on the same node") == (kind != "ddp")
        assert "is not in `state`" not in job.output
        # The last generation's model is gone before the next is built, though an error was kept.
        assert all(each["count"] == 0 for each in job.entries("models alive"))


SLOW_BUDDY = """
from ftbus.workload.recovery.snapshots import SnapshotSlots
discard, delay_s = SnapshotSlots.discard_after, os.environ["RANK"] == "1"
SnapshotSlots.discard_after = lambda *arguments: time.sleep(delay_s) or discard(*arguments)
"""


def test_a_buddy_that_is_slow_to_join_keeps_the_first_snapshot(forker):
    """Without DDP, the program has no collective of its own before that snapshot."""
    traps = [trap(0, "accumulated", 0)]
    with PlayedJob(forker, 2, kind="manual", steps=2, traps=traps, prelude=SLOW_BUDDY) as job:
        job.run(memory_is_lost=True)
        job.assert_ends_as_undisturbed()


def test_ranks_that_are_lost_in_a_recovery_leave_no_survivor_waiting(forker):
    """A stopped rank closes no socket, so only the interrupt frees the others."""
    traps = [
        trap(1, "update", 2, "stop"),
        trap(1, "connect", action="stop", after=0),
        trap(1, "take", action="stop", after=1),
        trap(0, "give", action="stop", after=2),
        trap(2, "restore", after=3),
        trap(1, "set-up", action="stop", after=4),
        trap(2, "accumulated", 6, "stop"),
    ]
    with PlayedJob(forker, 4, kind="ddp", steps=STEPS, traps=traps) as job:
        job.run()
        job.assert_ends_as_undisturbed()


NO_WORK_FAILS = """
from ftbus.workload.recovery.devices.sockets import GroupSockets
GroupSockets.cut = lambda _: None
"""


@pytest.mark.parametrize("place", [("set-up",), ("start", 3)], ids=["construction", "buffers"])
def test_a_survivor_is_freed_from_a_collective_of_ddp_that_gloo_never_fails(forker, place):
    """gloo only seldom overlooks a transfer on a connection that is cut, so here none is cut."""
    traps = [
        trap(1, *place, action="wait", file="trap-0"),  # its own file, so it only leaves a mark
        trap(0, *place, action="wait", file="trap-0"),
        trap(0, *place, action="stop"),
    ]
    with PlayedJob(forker, 2, kind="ddp", steps=6, traps=traps, prelude=NO_WORK_FAILS) as job:
        job.run()
        job.assert_ends_as_undisturbed()


def test_fsdp_is_freed_from_a_stopped_peer(forker):
    traps = [trap(1, "accumulated", 3, "stop")]
    with PlayedJob(forker, 3, kind="fsdp", steps=STEPS, traps=traps) as job:
        job.run()
        job.assert_ends_as_undisturbed()


@pytest.mark.parametrize(
    "settings",
    [
        {"update_every": 3},
        {"ddp": {"find_unused_parameters": True, "gradient_as_bucket_view": False}},
        {"ddp": {"bucket_cap_mb": 0.001}},
    ],
    ids=str,
)
def test_other_ways_to_train_change_no_bit(forker, settings):
    traps = [trap(0, "summed", 2), trap(1, "update", 6)]
    with PlayedJob(forker, 3, kind="ddp", steps=8, traps=traps, **settings) as job:
        job.run()
        job.assert_ends_as_undisturbed()


@pytest.mark.parametrize(
    ("settings", "traps"),
    [
        ({"kind": "ddp", "warm_up": True}, [trap(1, "start", 4)]),
        ({"kind": "ddp", "epoch": 2}, [trap(1, "start", 4), trap(0, "summed", 7)]),
        ({"kind": "zero", "epoch": 2}, [trap(1, "start", 4), trap(0, "summed", 7)]),
    ],
    ids=["a scheduler built anew", "epochs", "epochs with snapshots"],
)
def test_what_the_training_function_does_again_before_its_step_changes_no_bit(
    forker, settings, traps
):
    with PlayedJob(forker, 2, steps=8, traps=traps, **settings) as job:
        job.run()
        job.assert_ends_as_undisturbed()


def test_a_survivor_that_was_evaluating_trains_again(forker):
    traps = [trap(1, "evaluation", 3)]
    with PlayedJob(forker, 2, kind="ddp", steps=6, traps=traps, evaluates=3) as job:
        job.run()
        job.assert_ends_as_undisturbed()


BUFFERS = """
import os, sys, torch, ftbus

def train(job):
    ddp = job.ddp(norm := torch.nn.BatchNorm1d(1))
    norm.eval().running_mean.fill_(5 + job.rank)
    {}
    os.write(1, f"mean: {{norm.running_mean.item()}}\\n".encode())

with ftbus.guard() as job:
    job.recover(train)
sys.exit()  # before the trainer's own program
"""


@pytest.mark.parametrize(
    "forward",
    [
        "with torch.inference_mode(): ddp(torch.ones(2, 1))",
        "torch.compile(ddp, backend='eager')(torch.ones(2, 1))",
    ],
    ids=["inference mode", "compiled"],
)
def test_ddp_broadcasts_buffers_however_the_model_is_called(forker, forward):
    with PlayedJob(forker, 2, kind="ddp", prelude=BUFFERS.format(forward)) as job:
        job.wait_for_exits()
        assert re.findall(r"mean: (.*)", job.output) == ["5.0", "5.0"]


@pytest.mark.parametrize(
    ("unnamed", "said"),
    [(["TornAdam"], "this program's TornAdam"), (["Sequential"], "the model that TornAdam trains")],
)
def test_a_model_or_optimizer_that_is_left_out_of_the_state_is_named(forker, unnamed, said):
    with PlayedJob(forker, 2, kind="ddp", steps=2, traps=[], unnamed=unnamed) as job:
        job.run()
        assert job.output.count(f"{said} is not in `state`") == 1


def test_a_survivor_that_is_half_updated_or_a_step_behind_takes_the_state(forker):
    traps = [trap(0, "update", 4, "raise"), trap(1, "summed", 7, "raise")]
    with PlayedJob(forker, 3, kind="ddp", steps=STEPS, traps=traps) as job:
        job.run()
        job.assert_ends_as_undisturbed()
        assert (0, channel.Parked(None, False, "ZeroDivisionError: the program's own")) in job.heard
        assert len({each["pid"] for each in job.entries("step")}) == 3


def test_the_memory_that_the_wrappers_keep_outlives_every_rank(forker):
    traps = [trap(rank, "updated", 5) for rank in range(3)]
    with PlayedJob(forker, 3, kind="manual", steps=STEPS, traps=traps) as job:
        job.run()
        job.assert_ends_as_undisturbed()
        assert job.most_steps_redone() == 0


def test_with_no_intact_replica_the_checkpoint_is_loaded(forker):
    settings = {"kind": "ddp", "steps": STEPS, "late_collective": True, "checkpoint": 3}
    with PlayedJob(forker, 3, traps=[trap(1, "update", 6, "wait", file="go")], **settings) as job:
        job.until(lambda: job.sprung and len(job.entries("updated", step=6)) == 2)
        os.kill(job.wrappers[1].pid, signal.SIGKILL)
        job.park()
        job.recover()
        job.run()
        job.assert_ends_as_undisturbed()
        assert [each["step"] for each in job.entries("loaded")] == [3] * 3
        assert job.output.count("rank 0: a collective follows the optimizer's step") == 1


def test_with_no_copy_and_no_checkpoint_a_restart_is_asked_for(forker):
    traps = [trap(rank, "updated", 5) for rank in (0, 1)]
    with PlayedJob(forker, 3, kind="manual", steps=STEPS, traps=traps) as job:
        job.until(lambda: job.wrappers[0].dead and job.wrappers[1].dead)
        job.park()
        job.recover(memory_is_lost=True)
        job.until(lambda: job.wrappers[2].is_(channel.RestartNeeded))
        assert len(job.entries("step", rank=2, step=0)) == 1


def test_own_state_that_cannot_be_exact_is_named(forker):
    traps = [trap(1, "update", 4)]
    with PlayedJob(forker, 2, kind="ddp", steps=6, traps=traps, late_draw=True) as job:
        job.run()
        assert (
            "rank 1: this rank's generator of torch at step 5 could not be restored" in job.output
        )
        assert len(job.results) == 2


def test_a_survivor_saves_the_last_finished_step_and_an_error_is_raised_as_it_is(forker):
    settings = {"kind": "ddp", "steps": STEPS, "digests": True}
    with PlayedJob(forker, 3, traps=[trap(0, "accumulated", 5, "raise")], **settings) as job:
        job.wait_for_failure()
        job.park()
        survivor = job.wrappers[2]
        assert (survivor.state.step, survivor.state.can_save) == (5, True)
        survivor.channel.send(channel.Save())
        job.until(lambda: survivor.is_(channel.Saved))
        [saved], [expected] = job.entries("saved"), job.entries("digest", rank=2, step=5)
        assert (saved["step"], saved["digest"]) == (5, expected["digest"])

        told = len(job.output)
        job.wrappers[0].channel.send(channel.GiveUp("enough"))
        job.until(lambda: job.output[told:].endswith("ZeroDivisionError: the program's own\n"))
        assert "in spring" in job.output[told:]


def test_without_a_wrapper_an_error_is_raised_at_once(forker):
    log = TrainingLog(forker.folder, kind="ddp", steps=3, traps=[trap(0, "start", 1, "raise")])
    forker.run_plainly([TRAINER, log.folder], log.folder / "output", 1)
    assert log.output.endswith("ZeroDivisionError: the program's own\n")
    assert len(log.entries("step")) == 1


def test_ranks_whose_job_has_no_name_still_train_together(forker):
    log = TrainingLog(forker.folder, kind="ddp", steps=2)
    plain_torchrun = {"FTBUS_JOB": "", "TORCHELASTIC_RUN_ID": "none"}
    forker.run_plainly([TRAINER, log.folder], log.folder / "output", 2, **plain_torchrun)
    assert log.results == forker.undisturbed(2, kind="ddp", steps=2).results


def test_too_little_shared_memory_is_an_error_before_the_first_step(forker):
    """A limit on the size of files stands in for a small /dev/shm, and fails the same call."""
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))"
    with PlayedJob(forker, 2, kind="manual", steps=2, width=1024, prelude=prelude) as job:
        job.wait_for_exits()
        assert job.output.count("InvalidInput: too little shared memory for snapshots") == 2
        assert not job.entries("step")


def npu_job(forker, traps, prelude="", **variables):
    calls = tempfile.mkstemp(dir=forker.folder)[1]
    settings = {"kind": "ddp", "steps": STEPS, "prelude": f"{NPU}; {prelude}", "traps": traps}
    return PlayedJob(forker, 3, {"NPU_CALLS": calls, **variables}, **settings)


def npu_calls(job, rank):
    lines = Path(job.variables["NPU_CALLS"]).read_text().splitlines()
    assert not [line for line in lines if "VIOLATION" in line]
    return [line.split()[1] for line in lines if line.split()[0] == str(job.wrappers[rank].pid)]


def test_hccl_is_stopped_restarted_and_reinitialised_in_order_and_never_in_an_update(forker):
    traps = [trap(2, "update", 3, "wait", file="go"), trap(1, "accumulated", 7)]
    with npu_job(forker, traps, RANK_TABLE_FILE="table.json") as job:
        job.until(lambda: job.sprung and len(job.entries("step", step=3)) == 2)
        job.tell(channel.Interrupt(1, "cause"))
        job.until(lambda: job.wrappers[0].is_(channel.Parked))
        (job.folder / "go").touch()
        job.park()
        assert job.wrappers[2].state.step == 4
        job.recover()
        job.run()
        job.assert_ends_as_undisturbed()
        assert npu_calls(job, 2) == ["connect", *["stop", "restart", "reinit", "connect"] * 2]


@pytest.mark.parametrize(
    ("prelude", "variables", "reason"),
    [
        ("del torch_npu.npu.restart_device", {}, "this torch_npu has no npu.restart_device"),
        ("", {"HCCL_ASYNC_ERROR_HANDLING": 1}, "HCCL_ASYNC_ERROR_HANDLING is not 0"),
        ("del dist.Reducer._push_all_rebuilt_params", {}, "has no Reducer._push_all_rebuilt"),
        ("", {"NPU_STOP_STATUS": 1}, "stop_device(5) has failed"),
    ],
)
def test_what_cannot_recover_in_place_trains_and_asks_for_a_restart(
    forker, prelude, variables, reason
):
    traps = [trap(0, "start", 2, "wait", file="never")]
    with npu_job(forker, traps, prelude, TORCH_HCCL_ASYNC_ERROR_HANDLING=0, **variables) as job:
        job.until(lambda: job.sprung)
        job.tell(channel.Interrupt(1, "cause"))
        job.until(lambda: any(reason in getattr(each, "reason", "") for _, each in job.heard))
        assert (reason in job.output) == ("NPU_STOP_STATUS" not in variables)


MISTAKES = """
import torch, torch.distributed as dist, ftbus

def steps(job, **options):
    for _ in job.steps(1, **options):
        pass

with ftbus.guard() as job:
    for train, options in [
        (steps, {"state": torch.nn.Linear(1, 1)}),
        (steps, {"state": [torch.ones(1)]}),
        (steps, {"load": lambda: {"step": 3}}),
        (lambda job: (steps(job), steps(job, state=[torch.Generator()])), {}),
        (lambda job: job.recover(steps), {}),
    ]:
        try:
            job.recover(train, **options)
        except ftbus.InvalidInput as error:
            print("refused:", error)
        if dist.is_initialized():
            dist.destroy_process_group()
"""


def test_mistakes_in_the_use_of_recover_are_named(forker, tmp_path):
    (tmp_path / "program.py").write_text(MISTAKES)
    forker.run_plainly([tmp_path / "program.py"], tmp_path / "output", 1)
    assert re.findall(r"refused: (.*?)[,;\n]", (tmp_path / "output").read_text()) == [
        "state must be a list",
        "each state must be an object with state_dict and load_state_dict",
        "what load returns must be the checkpoint's step",
        "only the first call of job.steps can take state or load",
        "job.recover makes the process group",
    ]


COPIES = """
import copy, io, torch, ftbus

def train(job):
    ddp = job.ddp(torch.nn.Linear(1, 1))
    torch.save(ddp, io.BytesIO())
    print("copied:", torch.equal(copy.deepcopy(ddp).module.weight, ddp.module.weight))

with ftbus.guard() as job:
    job.recover(train)
"""


def test_a_wrapped_model_can_be_copied_and_saved_as_under_plain_ddp(forker, tmp_path):
    (tmp_path / "program.py").write_text(COPIES)
    forker.run_plainly([tmp_path / "program.py"], tmp_path / "output", 1)
    assert "copied: True" in (tmp_path / "output").read_text()


def test_state_that_cannot_be_pickled_is_named_before_the_first_step(forker):
    prelude = "torch.amp.GradScaler.state_dict = lambda _: threading.Lock()"
    with PlayedJob(forker, 1, kind="ddp", steps=2, prelude=prelude) as job:
        job.wait_for_exits()
        assert "InvalidInput: cannot copy state[5], a GradScaler" in job.output
        assert not job.entries("step")


MANUAL = """
import torch, ftbus
from torch.distributed.fsdp import fully_shard

build_model = lambda: torch.nn.Linear(2, 2)
build = lambda: (model := build_model(), torch.optim.Adam(model.parameters()))
batch = lambda step, rank: torch.ones(2) * step
loss = lambda model, inputs: model(inputs).sum()
save = load = lambda: None
{}
print("DDP has done", job.step)
torch.distributed.destroy_process_group()
{}
with ftbus.guard() as job:
    job.recover(train)
print("FSDP has done", job.step)
"""


def test_the_manuals_programs_run(forker, tmp_path):
    examples = [each.text.replace("100_000", "3") for each in blocks("recovery-in-place", "python")]
    (tmp_path / "program.py").write_text(MANUAL.format(*examples))
    forker.run_plainly([tmp_path / "program.py"], tmp_path / "output", 1)
    assert re.findall(r"has done (\d+)", (tmp_path / "output").read_text()) == ["3", "3"]
