"""With no wrapper, guard or scheduler, a fault names the process on its chip, and ends nothing."""

import os
import signal
import subprocess

import pytest

from ftbus.events.catalog.scheduling import CHIPS_ALLOCATED, Allocation, Seat
from tests.formats.released import Released
from tests.support.cluster import FTBUS, history
from tests.support.needs import absent
from tests.support.waiting import until
from tests.workload.rig import FATAL, RUN, rig_of, statuses

CARD_DROP = 0x40F84E00
SLURM = {"SLURM_JOB_ID": "42", "SLURM_STEP_ID": "0", "SLURM_PROCID": "5", "SLURM_NTASKS": "8"}


@pytest.fixture
async def rig(cluster):
    """Its agents poll once, so each test shows what a fault's own look at the chips finds."""
    if os.getuid():
        absent("starting processes as other users needs root")
    async with rig_of(cluster, "n1", "n2", poll_s=600) as made:
        yield made


@pytest.fixture
def hold(cluster):
    """Starts a plain process on a chip of n1. It lets go of the chip, and lives on, at SIGUSR1."""
    started = []

    def start(device, variables, user="nobody"):
        with cluster.hardware("n1").device_file(device).open() as chip:
            script = "trap 'exec 2>&-; echo left; read x' USR1; echo up; read x"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": chip}
            started.append(
                subprocess.Popen(["sh", "-c", script], env=variables, user=user, **pipes)
            )
        assert started[-1].stdout.readline() == b"up\n"
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


async def named(rig, device, code=FATAL, count=1):
    """Raise a fault on n1, and return whom its first events name."""
    rig.fault(device, code)

    async def published():
        events = await history(rig.bus, "name=NPU_FAULT,node=n1")
        wanted = device, f"{code:08X}"
        found = [e for e in events if (e.payload["device"], e.payload["code"]) == wanted]
        return len(found) >= count and found

    return [(e.job, e.ranks, e.owner, e.payload.get("inferred")) for e in await until(published)]


async def allocate(rig, node, job, owner, device=3):
    seats = Allocation(seats=[Seat(device=device)])
    draft = CHIPS_ALLOCATED.draft(
        seats, node=node, job=job, attempt="0", owner=owner, condition=f"chips/{job}"
    )
    async with rig.cluster.connect(role="controller") as controller:
        await controller.send(draft)
    await until(lambda: rig.nodes[node].bindings.on(device))


async def test_a_fault_names_the_job_rank_and_owner_of_the_process_on_its_chip(rig, hold):
    process = hold(3, SLURM)
    assert await named(rig, 3) == [("42", (5,), "nobody", True)]
    assert await named(rig, 4) == [(None, (), None, None)]
    rig.cluster.hardware("n1").clear_fault(3, FATAL)
    [recovered] = await rig.events("name=NPU_RECOVERED")
    assert (recovered.job, recovered.payload["inferred"]) == ("42", True)
    assert process.poll() is None and not await history(rig.bus, "space=ftb.mpi.ftbus")


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"FTBUS_JOB": "a\x1b[2J"},
        {"FTBUS_JOB": "x" * 100_000},
        {"FTBUS_JOB": "j", "FTBUS_RANK": "minus one"},
        {"FTBUS_JOB": "j", "FTBUS_WRAPPED": "[" * 100_000},
        {b"\xff": b"\xfe", "ASCEND_VISIBLE_DEVICES": ",".join(["0-9999"] * 18_000)},
    ],
)
async def test_a_process_with_no_usable_name_is_named_by_its_pid(rig, hold, variables):
    process = hold(3, variables)
    assert await named(rig, 3) == [(f"n1-{process.pid}", (), "nobody", True)]


async def test_two_users_with_one_name_on_one_chip_are_told_apart(rig, hold):
    hold(3, SLURM), hold(3, SLURM | {"SLURM_PROCID": "6"}), hold(3, SLURM, user="root")
    found = await named(rig, 3, count=2)
    assert sorted(found) == [("42", (5,), "root", True), ("42", (5, 6), "nobody", True)]


async def test_a_dropped_chip_names_its_last_holders_but_none_that_had_left(rig, hold):
    _, ended, closed = (hold(at, SLURM | {"SLURM_PROCID": str(at)}) for at in (1, 2, 3))
    await named(rig, 0)  # which lists the holders of all chips
    ended.kill()
    ended.wait()
    assert await named(rig, 2, CARD_DROP) == [(None, (), None, None)]
    closed.send_signal(signal.SIGUSR1)
    assert closed.stdout.readline() == b"left\n"
    assert await named(rig, 3) == [(None, (), None, None)]
    assert await named(rig, 1, CARD_DROP) == [("42", (1,), "nobody", True)]
    assert await named(rig, 1) == [("42", (1,), "nobody", True)]


async def test_a_fault_that_only_a_poll_finds_names_the_holder_at_once(cluster, hold):
    async with rig_of(cluster, "n1", model="310", poll_s=600) as rig:
        hold(3, SLURM, user=None)
        rig.nodes["n1"].chips.monitor.inject(3, FATAL)
        assert (await rig.events("name=NPU_FAULT"))[0].job == "42"


@pytest.mark.released
@pytest.mark.parametrize("node", ["n1", "n2"])
@pytest.mark.parametrize("user", ["root", "nobody"])
async def test_a_guarded_job_is_not_ended_by_a_process_that_bears_its_name(
    rig, hold, released, node, user
):
    wrappers = (*FTBUS, "run"), (*released.ftbus, "run")
    ranks = [
        rig.rank(*run, "--", "sleep", "600", rank=at, size=2, node=node, attempt="")
        for at, run in enumerate(wrappers)
    ]
    await rig.bound(2)
    process = hold(3, {"FTBUS_JOB": "train", "FTBUS_RANK": "1"}, user)
    [(job, hit, _, _)] = await named(rig, 3)
    assert (job, hit) == (f"n1-{process.pid}" if node == "n1" else None, ())
    rig.fault(1, 0x80E01801, node)  # their own, which they hear after the other
    assert await statuses(*ranks) == [75, 75]
    assert all("80E01801" in each.output and "80E18005" not in each.output for each in ranks)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return Released(tmp_path_factory.mktemp("released"))


async def test_a_rank_that_is_not_bound_ignores_an_inferred_name_too(rig, hold):
    script = "echo started; sleep 600"
    rank = rig.rank(*RUN, "--", "sh", "-c", script, attempt="", FTBUS_URL=rig.cluster.url)
    await until(lambda: "started" in rank.output)
    hold(3, {"FTBUS_JOB": "train"})
    assert await named(rig, 3) == [("train", (), "nobody", True)]
    await rig.bus.publish("site.mpi.test", "FTB_MPI_PROCS_DEAD", "error", job="train")
    assert await statuses(rank) == [77]


async def test_a_process_cannot_keep_a_user_from_a_name_or_give_them_its_chip(rig, hold):
    hold(3, {"FTBUS_JOB": "train", "FTBUS_RANK": "0"})
    await named(rig, 3)
    rank = rig.rank(*RUN, "--", "true", FTBUS_DEVICES="")
    assert await statuses(rank) == [0] and rank.output == ""
    assert (await rig.events("name=RANK_BOUND"))[0].payload["devices"] == []


@pytest.mark.parametrize("node", ["n1", "n2"])
async def test_a_process_cannot_name_a_job_that_a_scheduler_has_for_another_user(rig, hold, node):
    await allocate(rig, node, "42", "ann", device=0)
    process = hold(3, SLURM)
    [(job, ranks, _, _)] = await named(rig, 3)
    assert (job, ranks) == (f"n1-{process.pid}" if node == "n1" else None, ())
    rig.cluster.hardware("n1").clear_fault(3, FATAL)
    await rig.events("name=NPU_RECOVERED")
    assert [each.name for each in await history(rig.bus, "job=42")] == ["CHIPS_ALLOCATED"]


async def test_a_process_adds_its_rank_to_what_the_scheduler_says(rig, hold):
    await allocate(rig, "n1", "42", "nobody")
    hold(3, SLURM), hold(3, {})
    assert await named(rig, 3) == [("42", (5,), "nobody", None)]
    hold(4, SLURM)
    assert await named(rig, 4) == [("42", (5,), "nobody", True)]


async def test_the_condition_of_a_job_that_has_ended_outlasts_a_newcomer(rig, hold):
    rank = rig.rank(*RUN, "--", "sleep", "600", rank=3, size=4)
    await rig.bound(1)
    rig.fault(3)
    assert await statuses(rank) == [75]
    await rig.bound(0)
    hold(3, SLURM)
    await named(rig, 0)
    async with rig.bus.watch("name=NPU_FAULT") as faults:
        await until(lambda: {each.job for each in faults.open.values()} == {None, "train", "42"})
