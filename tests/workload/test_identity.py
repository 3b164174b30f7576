import pytest

from ftbus.errors import InvalidInput
from ftbus.launcher_names import is_launcher
from ftbus.workload.identity import WRAPPED, Overrides, identify

SLURM = "SLURM_JOB_ID=42 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1"
TORCHRUN = (
    "TORCHELASTIC_RUN_ID=j1 TORCHELASTIC_RESTART_COUNT=3 RANK=6 WORLD_SIZE=16 LOCAL_RANK=2 "
    "LOCAL_WORLD_SIZE=4"
)
OURS = "FTBUS_JOB=llama FTBUS_ATTEMPT=7 FTBUS_RANK=1 FTBUS_WORLD_SIZE=2 FTBUS_DEVICES=4,5,6"
OPERATOR = "MINDX_TASK_ID=uid RANK=1 WORLD_SIZE=8 LOCAL_RANK=0,1,2,3"


def found(text, above=None, **given):
    variables = dict(each.split("=") for each in text.split())
    if above:
        variables[WRAPPED] = above.as_json()
    return identify(variables, Overrides(**given), "fallback")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", ("fallback", None, None, None)),
        (SLURM, ("42", "0", 5, 8)),
        (f"{SLURM} SLURM_RESTART_COUNT=2 PMI_RANK=5", ("42", "2", 5, 8)),
        (TORCHRUN, ("j1", "3", 6, 16)),
        (f"{SLURM} SLURM_RESTART_COUNT=2 {TORCHRUN}", ("42", "2.3", 6, 16)),
        (f"{SLURM} MPI_LOCALRANKID=0 PMI_RANK=2 PMI_SIZE=3", ("42", "0", 2, 3)),
        ("PMIX_NAMESPACE=p@1 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", ("p@1", None, 1, 2)),
        (f"{SLURM} {TORCHRUN} {OURS}", ("llama", "7", 1, 2)),
        (OPERATOR, ("uid", None, None, None)),
        ("MINDX_TASK_ID=uid RANK=1 LOCAL_RANK=0", ("uid", None, None, None)),
        (f"{OPERATOR} {TORCHRUN}", ("uid", "3", 6, 16)),
        (f"{OPERATOR} FTBUS_JOB=named RANK_ID=9 RANK_SIZE=16", ("named", None, 9, 16)),
    ],
)
def test_job_attempt_and_rank_come_from_the_launchers(variables, expected):
    identity = found(variables)
    assert (identity.job, identity.attempt, identity.rank, identity.size) == expected


@pytest.mark.parametrize(
    "variables", ["PMI_RANK=1 PMI_SIZE=2", f"{TORCHRUN} TORCHELASTIC_RUN_ID=none"]
)
def test_ranks_of_an_unnamed_job_stand_alone_and_say_so(variables):
    identity = found(variables)
    assert (identity.job, identity.size) == ("fallback", None)
    assert "cannot tell the job" in identity.doubts[0]


@pytest.mark.parametrize(
    ("variables", "devices", "logic_ids"),
    [
        (OURS + " ASCEND_VISIBLE_DEVICES=0", (4, 5, 6), ()),
        (TORCHRUN + " ASCEND_VISIBLE_DEVICES=4-7", (6,), ()),
        (TORCHRUN + " ASCEND_VISIBLE_DEVICES=Ascend910-1,Ascend910-10,Ascend910-2", (10,), ()),
        (TORCHRUN + " ASCEND_RT_VISIBLE_DEVICES=7,5,3,1", (), (3,)),
        (TORCHRUN + " ASCEND_VISIBLE_DEVICES=4-7 ASCEND_RT_VISIBLE_DEVICES=3,2,1", (5,), ()),
        (TORCHRUN + " ASCEND_VISIBLE_DEVICES=4-7 ASCEND_DEVICE_ID=0", (4,), ()),
        (TORCHRUN + " ASCEND_VISIBLE_DEVICES=3", (3,), ()),
        ("ASCEND_VISIBLE_DEVICES=Ascend910-5c.1cpu.16g-100-3", (3,), ()),
        ("FTBUS_JOB=j RANK_ID=9 DEVICE_ID=1", (), (1,)),
        (OPERATOR + " ASCEND_VISIBLE_DEVICES=0-3", (0, 1, 2, 3), ()),
        (SLURM + " SLURM_NNODES=8 ASCEND_VISIBLE_DEVICES=0,1", (0, 1), ()),
        (SLURM + " SLURM_NNODES=4 ASCEND_VISIBLE_DEVICES=2,3", (3,), ()),
        (TORCHRUN, (), ()),
    ],
)
def test_the_chip_follows_the_visible_devices(variables, devices, logic_ids):
    identity = found(variables)
    assert (identity.devices, identity.logic_ids, identity.doubts) == (devices, logic_ids, ())


@pytest.mark.parametrize(
    "variables",
    [
        TORCHRUN + " ASCEND_VISIBLE_DEVICES=0,1",
        TORCHRUN + " ASCEND_VISIBLE_DEVICES=all",
        TORCHRUN + " ASCEND_VISIBLE_DEVICES=7-4",
        TORCHRUN + " ASCEND_VISIBLE_DEVICES=4,5 ASCEND_RT_VISIBLE_DEVICES=4,5",
        "FTBUS_JOB=j RANK_ID=3 ASCEND_VISIBLE_DEVICES=0-7",
    ],
)
def test_a_chip_is_never_guessed(variables):
    identity = found(variables)
    assert (identity.devices, identity.logic_ids) == ((), ())
    assert "cannot tell the chip" in identity.doubts[0]


def test_what_is_given_outranks_every_variable():
    identity = found(f"{OURS} {TORCHRUN}", job="x", attempt="a", rank=0, devices=[2])
    assert (identity.job, identity.attempt, identity.rank, identity.devices) == ("x", "a", 0, (2,))


@pytest.mark.parametrize(
    "variables", ["FTBUS_DEVICES=npu", "FTBUS_WORLD_SIZE=-2", "FTBUS_JOB=\x07"]
)
def test_our_own_variables_must_be_right(variables):
    with pytest.raises(InvalidInput):
        found(variables)


def test_a_guard_is_its_wrappers_rank_unless_a_launcher_stands_between():
    wrapper = found(OURS, job="flag")
    same = found(OURS, wrapper)
    assert (same.job, same.rank, same.devices, same.inherited) == ("flag", 1, (4, 5, 6), True)
    inner = found(f"{OURS} {TORCHRUN}", wrapper)
    assert (inner.job, inner.attempt, inner.rank, inner.size) == ("flag", "7.3", 6, 16)
    assert (inner.devices, inner.inherited, inner.attempt_is_unique) == ((6,), False, False)


def test_a_wrapped_launcher_has_all_its_chips_and_no_rank():
    identity = found(f"{SLURM} ASCEND_VISIBLE_DEVICES=0-3", launcher=True)
    assert (identity.rank, identity.devices) == (None, (0, 1, 2, 3))
    assert is_launcher(["/opt/bin/torchrun"]) and is_launcher(
        ["python", "-m", "torch.distributed.run"]
    )
    assert not is_launcher(["python", "torchrun"])
