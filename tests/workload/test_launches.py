"""One launch is one unit of failure: which ranks share one, and which events stay within it."""

import asyncio
import itertools
import json
import signal
import sys

import pytest

from ftbus import catalog
from ftbus.launches import LaunchId, with_launches
from ftbus.workload import processes, rules
from ftbus.workload.identity import WRAPPED, Identity, Overrides, ProcessFacts, identify
from tests.formats.released import Released
from tests.support.cluster import history
from tests.support.waiting import until
from tests.workload.rig import RUN, rig_of, says, statuses
from tests.workload.test_rules import BEGAN, DEAD, EVACUATE, FAULT, event

STEP = "SLURM_JOB_ID=42 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=2"
BATCH = "SLURM_JOB_ID=42 SLURM_PROCID=0 SLURM_NTASKS=2 ENVIRONMENT=BATCH"
TORCHRUN = (
    "TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0 RANK=0 WORLD_SIZE=2 GROUP_WORLD_SIZE=2 "
    "MASTER_ADDR=n1 MASTER_PORT=29500"
)
ONE_NODE = f"{TORCHRUN} GROUP_WORLD_SIZE=1 MASTER_ADDR=localhost"
NAMED_RUN = f"{TORCHRUN} TORCHELASTIC_RUN_ID=42"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=prterun-n1-7@1"
OPEN_MPI_4 = f"{OPEN_MPI} PMIX_NAMESPACE=393217 OMPI_MCA_orte_hnp_uri=393216.0;tcp://n1:5"
MPICH = "MPI_LOCALRANKID=0 PMI_RANK=0 PMI_SIZE=2 control_port=n1:5"
MSRUN = "RANK_ID=0 RANK_SIZE=2 MS_SCHED_HOST=n1 MS_SCHED_PORT=8118"
MINDIE = "MINDX_TASK_ID=service APP_TYPE=mindie-ms-server host=p-0-master-0"
KEYS = itertools.count()


def variables_of(text):
    return dict(each.split("=", 1) for each in text.split())


def found(text, above=None, **given):
    """The words in lower case are the process's own facts."""
    variables = variables_of(text) | (above.as_variables() if above else {})
    host, port = variables.get("host", "n1"), variables.get("control_port")
    process = ProcessFacts(host, str(next(KEYS)), port, float(variables.get("started", BEGAN)))
    return identify(variables, Overrides(**given), "n1-7", process)


def reaches(kind, sender, receiver, **fields):
    payload = with_launches({}, [sender.launch])
    heard = event(kind, job=sender.job, attempt=sender.attempt, payload=payload, **fields)
    return rules.obeys(receiver, heard, ("ann", "local"), BEGAN)


@pytest.mark.parametrize(
    ("one", "difference"),
    [
        (STEP, "SLURM_PROCID=1 host=n2"),
        (f"{STEP} SLURM_NTASKS=1 FTBUS_JOB=pair", "SLURM_STEP_ID=1"),
        (f"{STEP} {TORCHRUN}", "RANK=1 host=n2 SLURM_STEP_ID=1"),  # an srun for each node
        (f"{STEP} {TORCHRUN}", "RANK=1 host=n2 TORCHELASTIC_RESTART_COUNT=3"),
        (NAMED_RUN, "RANK=1 host=n2 TORCHELASTIC_RESTART_COUNT=3"),
        (f"{NAMED_RUN} MASTER_ADDR=127.0.0.1", "RANK=1 host=n2 MASTER_ADDR=n1"),
        (f"{BATCH} {OPEN_MPI}", "OMPI_COMM_WORLD_RANK=1 host=n2 SLURM_STEP_ID=0"),
        (f"{BATCH} {MPICH}", "PMI_RANK=1 host=n2"),
        (f"{BATCH} {MSRUN}", "RANK_ID=1 host=n2"),
        (f"{BATCH} RANK_ID=0 RANK_SIZE=2", "RANK_ID=1"),
        (f"{BATCH} RANK=0 WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=1", "RANK=1 host=n2"),
        ("SLURM_JOB_ID=42 SLURM_PROCID=0 SLURM_NTASKS=2", "SLURM_PROCID=1"),  # in a container
        ("MINDX_TASK_ID=uid host=a-master-0", "host=a-worker-0"),
        (MINDIE, "host=p-0-worker-0"),
        ("FTBUS_JOB=j FTBUS_RANK=0", "FTBUS_RANK=1 host=n2"),
    ],
)
def test_the_ranks_of_one_launch_hear_of_each_others_crashes_and_faults(one, difference):
    for pair in itertools.permutations([found(one), found(f"{one} {difference}")]):
        assert reaches(DEAD, *pair) and reaches(FAULT, *pair)


@pytest.mark.parametrize(
    ("one", "difference"),
    [
        (STEP, "SLURM_STEP_ID=1"),
        (f"{STEP} FTBUS_JOB=42", "SLURM_STEP_ID=1"),
        (f"{STEP} SLURM_NTASKS=1", ""),  # two programs in the shell of `srun --pty`
        (f"{STEP} SLURM_STEP_ID=4294967290", ""),
        (BATCH, ""),
        (BATCH, "SLURM_STEP_ID=0"),
        (f"{BATCH} {TORCHRUN}", "MASTER_PORT=29501"),
        (f"{STEP} {TORCHRUN}", "MASTER_ADDR=n3"),
        (f"{STEP} {ONE_NODE}", "host=n2"),
        (f"FTBUS_JOB=j {ONE_NODE}", "host=n2"),
        (f"{BATCH} {OPEN_MPI}", "PMIX_NAMESPACE=prterun-n1-8@1"),
        (f"{BATCH} {MPICH}", "control_port=n1:6"),
        (f"{BATCH} {MSRUN}", "MS_SCHED_PORT=8119"),
        (f"{STEP} SLURM_NTASKS=1 RANK=0 MASTER_ADDR=localhost MASTER_PORT=1", "host=n2"),
    ],
)
def test_the_launches_of_one_job_share_its_faults_but_not_their_crashes(one, difference):
    for pair in itertools.permutations([found(one), found(f"{one} {difference}")]):
        assert reaches(FAULT, *pair) and not reaches(DEAD, *pair)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (NAMED_RUN, f"{NAMED_RUN} MASTER_ADDR=n3"),
        (NAMED_RUN, STEP),
        (OPEN_MPI_4, f"{OPEN_MPI_4} OMPI_MCA_orte_hnp_uri=393216.0;tcp://n3:5"),
        (MINDIE, f"{MINDIE} host=p-1-master-0"),
        (f"{MINDIE} host=n1", f"{MINDIE} host=n1"),  # with hostNetwork
        ("", ""),  # two containers with their host's name, and the same pid
    ],
)
def test_jobs_that_only_happen_to_share_a_name_share_nothing(one, other):
    for pair in itertools.permutations([found(one), found(other)]):
        assert pair[0].job == pair[1].job
        assert not reaches(FAULT, *pair) and not reaches(DEAD, *pair)


@pytest.mark.parametrize(
    ("difference", "fields"),
    [
        ("WORLD_SIZE=4", {}),
        (f"TORCHELASTIC_RESTART_COUNT=1 started={BEGAN - 60}", {}),  # a rank that was left behind
        ("TORCHELASTIC_RESTART_COUNT=1", {"time": BEGAN - 1, "stored": BEGAN - 1}),
        ("TORCHELASTIC_RESTART_COUNT=1 SLURM_RESTART_COUNT=1", {}),
    ],
)
def test_another_round_of_torchrun_ends_no_rank(difference, fields):
    ours = f"{STEP} {TORCHRUN}"
    assert not reaches(DEAD, found(f"{ours} {difference}"), found(ours), **fields)


def test_a_launch_obeys_the_scheduler_and_older_ranks_and_they_obey_it():
    step, older = found(STEP), Identity("42", "0", scheduled=True)
    assert reaches(EVACUATE, older, step)
    assert reaches(DEAD, older, step) and reaches(DEAD, step, older)


@pytest.mark.parametrize("launches", [7, [7], [{"name": 7}], {"name": "x"}, None])
def test_a_malformed_launch_counts_as_none(launches):
    heard = event(DEAD, job="42", attempt="0", payload={"launches": launches})
    assert rules.obeys(found(STEP), heard, ("ann", "local"), BEGAN)


@pytest.mark.parametrize("address", ["x" * 9999, "\udcff", "\x1b[2J"])
def test_any_variable_makes_a_launch_that_fits_an_event(address):
    launch = found(f"{NAMED_RUN} MASTER_ADDR={address}").launch
    assert launch.name.isalnum() and len(launch.name) == len(launch.scope) == 64


@pytest.mark.parametrize("outer", ["", "FTBUS_JOB=j FTBUS_ATTEMPT=7 FTBUS_RANK=0", BATCH])
def test_a_wrapper_shares_faults_with_the_launches_in_its_command_but_not_their_crashes(outer):
    wrapper = found(outer)
    assert found(outer, wrapper).launch == wrapper.launch
    inner = found(f"{outer} {OPEN_MPI}", wrapper)
    assert reaches(FAULT, inner, wrapper) and reaches(FAULT, wrapper, inner)
    assert not reaches(DEAD, inner, wrapper)


@pytest.mark.parametrize(
    ("outer", "inner", "job"),
    [
        (BATCH, f"{BATCH} SLURM_JOB_ID=43", "43"),
        ("", BATCH, "42"),
        ("", STEP, "n1-7"),  # `ftbus run -- srun` on a login node
        ("FTBUS_JOB=given", BATCH, "given"),
    ],
)
def test_what_a_wrapped_job_submits_does_not_inherit_an_inferred_name(outer, inner, job):
    assert found(inner, found(outer)).job == job


def test_an_older_guard_can_read_what_a_wrapper_hands_down_and_the_reverse():
    wrapper = found(STEP)
    assert set(json.loads(wrapper.as_variables()[WRAPPED])) == {
        *("job", "attempt", "rank", "size", "devices", "logic_ids", "attempt_is_unique"),
        *("scheduled", "launcher_sign", "origin", "inherited", "doubts"),
    }
    older = {WRAPPED: Identity("older").as_json()}
    process = ProcessFacts("n1", "key")
    guard = identify(wrapper.as_variables() | older, Overrides(), "n1-7", process)
    assert (guard.job, guard.launch) == ("older", None)


def test_a_fault_on_a_chip_with_an_older_rank_is_for_every_launch():
    assert with_launches({}, [LaunchId("a"), None]) == {}


WAITS = 'echo started; until [ -s "$0" ]; do sleep 0.05; done; exit $(cat "$0")'
GUARDED = "import ftbus, time\nwith ftbus.guard():\n print('started', flush=True); time.sleep(600)"


async def start(rig, name, text, *command, node="n1", device=0):
    own = {"FTBUS_URL": rig.cluster.node_url(node), "FTBUS_DEVICES": str(device)}
    command = command or (*RUN, "--", "sh", "-c", WAITS, rig.folder / name)
    rank = rig.cluster.spawn(*command, env=variables_of(text) | own | {"TMPDIR": str(rig.folder)})
    await says(rank, "started")
    return rank


async def test_an_agent_reports_and_kills_only_within_the_launch_of_a_rank_that_died(rig):
    guard = (sys.executable, "-c", GUARDED)
    victim = await start(rig, "", STEP, *guard)
    peer = await start(rig, "", f"{STEP} SLURM_PROCID=1", *guard)
    stopped = await start(rig, "", f"{STEP} SLURM_STEP_ID=1", *guard)
    other = await start(rig, "other", f"{STEP} SLURM_STEP_ID=2")
    for each in (peer, stopped):
        each.popen.send_signal(signal.SIGSTOP)
        await until(lambda: processes.look_up(each.pid).stopped)  # noqa: B023
    victim.popen.kill()
    assert await statuses(peer) == [-signal.SIGKILL]
    await rig.bound(2, "job=42")
    (rig.folder / "other").write_text("0")
    stopped.popen.send_signal(signal.SIGCONT)
    assert await statuses(other) == [0]
    rig.fault(0)
    assert await statuses(stopped) == [75]


async def test_a_fault_ends_a_round_whatever_its_counts_and_spares_a_namesake(cluster):
    async with rig_of(cluster, "n1", "n2") as rig:
        counted = f"{NAMED_RUN} RANK=1 TORCHELASTIC_RESTART_COUNT=2"
        hit, peer, namesake = await asyncio.gather(
            start(rig, "hit", NAMED_RUN),
            start(rig, "peer", counted, node="n2"),
            start(rig, "namesake", f"{NAMED_RUN} MASTER_PORT=29501", device=1),
        )
        rig.fault(0)
        assert await statuses(hit, peer) == [75, 75]
        await rig.bound(1, "job=42")
        (rig.folder / "namesake").write_text("0")
        assert await statuses(namesake) == [0]
        assert len(await history(rig.bus, "name=NPU_FAULT")) == 1


async def test_a_schedulers_order_spares_a_namesake_on_a_node_that_its_job_is_not_on(cluster):
    scheduling = catalog.scheduling
    async with rig_of(cluster, "n1", "n2") as rig, cluster.connect(role="controller") as scheduler:
        ours = await start(rig, "ours", NAMED_RUN)
        namesake = await start(rig, "namesake", f"{NAMED_RUN} MASTER_ADDR=n2", node="n2")
        job, seats = {"job": "42", "attempt": "0"}, [scheduling.Seat(device=0)]
        chips = scheduling.Allocation(seats=seats)
        order = scheduling.Evacuation(reason="a reset", deadline=0)
        await scheduler.send(
            scheduling.CHIPS_ALLOCATED.draft(chips, node="n1", condition="c", **job)
        )
        await scheduler.send(scheduling.JOB_EVACUATE.draft(order, **job))
        assert await statuses(ours) == [76]
        await rig.bound(1, "job=42")
        (rig.folder / "namesake").write_text("0")
        assert await statuses(namesake) == [0]


@pytest.mark.released
@pytest.mark.parametrize("crashes", ["released", "todays"])
async def test_released_ranks_and_todays_end_each_other_within_a_step(rig, tmp_path, crashes):
    released = Released(tmp_path)
    old = (*released.ftbus, "run", "--", "sh", "-c", WAITS, rig.folder / "released")
    old_guard = (*RUN, "--", *released.python, "-c", GUARDED)
    ranks = await asyncio.gather(
        start(rig, "", f"{STEP} SLURM_NTASKS=3", *old),
        start(rig, "todays", f"{STEP} SLURM_NTASKS=3 SLURM_PROCID=1"),
        start(rig, "", f"{STEP} SLURM_NTASKS=3 SLURM_PROCID=2", *old_guard),
    )
    await rig.bound(3, "job=42")  # the guard shares its wrapper's binding
    (rig.folder / crashes).write_text("3")
    assert await statuses(*ranks) == ([3, 77, 77] if crashes == "released" else [77, 3, 77])
