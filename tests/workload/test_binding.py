"""A wrapped or guarded rank is bound to the chips that it holds, and until then to its hint."""

import sys

import pytest

from ftbus.events.catalog.npu import Chip, VirtualChip
from ftbus.wire.messages import BindRequest
from ftbus.workload.identity import Overrides, identify
from ftbus_agents.node.bindings import Bindings
from ftbus_agents.node.ranks.hints import choose_chips
from ftbus_agents.npu.driver.config import RealChips
from tests.formats.released import Released
from tests.support.cluster import FTBUS, history
from tests.support.confinement import container, device_cgroup
from tests.support.fake_dcmi import FakeDcmi
from tests.support.netns import private_network
from tests.support.waiting import until
from tests.workload.rig import RUN, Rig, environment, rig_of, says, statuses

CARD_DROP = 0x40F84E00
# Opens the chip whose file each line of the file argv[1] names, and closes the one before.
FOLLOWER = """
import pathlib, sys, time
orders, last = pathlib.Path(sys.argv[1]), None
print("started", flush=True)
while True:
    if orders.exists() and (path := orders.read_text()) not in ("", last):
        chip, last = open(path), path
        print("holds", path, flush=True)
    time.sleep(0.01)
"""
GUARD = "import ftbus, sys\nwith ftbus.guard({}):\n    exec(sys.argv[2])"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return Released(tmp_path_factory.mktemp("released"))


@pytest.fixture(params=["today", pytest.param("released", marks=pytest.mark.released)])
def run(request):
    """`ftbus run` of today, and of the release, which leaves all the work to its agent."""
    ftbus = FTBUS if request.param == "today" else request.getfixturevalue("released").ftbus
    return *ftbus, "run"


@pytest.fixture
async def unpolled(cluster):
    """Its agent polls once, so only a fault's callback makes it look at the chips again."""
    async with rig_of(cluster, "n1", poll_s=600) as made:
        yield made


def start(rig, *command, **variables):
    return rig.rank(*command, FTBUS_DEVICES="", **variables)


def follower(rig):
    return sys.executable, "-c", FOLLOWER, rig.folder / "orders"


async def hold(rig, process, device):
    path = "/dev/null" if device is None else rig.cluster.hardware("n1").device_file(device)
    (rig.folder / "orders.new").write_text(str(path))
    (rig.folder / "orders.new").replace(rig.folder / "orders")
    await says(process, f"holds {path}")


async def bound_to(rig, *devices):
    async with rig.bus.watch("name=RANK_BOUND,job=train") as bound:
        await until(lambda: [e.payload["devices"] for e in bound.open.values()] == [[*devices]])


async def hit_by_fault(rig, device, code=0x80E18005):
    """Raise a fault, and return the job and ranks that its first event names."""
    rig.fault(device, code)

    async def published():
        events = await history(rig.bus, "name=NPU_FAULT")
        return [each for each in events if each.payload["device"] == device]

    first = (await until(published))[0]
    return first.job, first.ranks


async def is_ended_only_by(rig, rank, own, other):
    assert await hit_by_fault(rig, other) == (None, ())
    assert await hit_by_fault(rig, own) == ("train", (0,))
    assert await statuses(rank) == [75]
    assert f"device {own} " in rank.output


async def test_a_container_numbers_its_chips_from_0(rig, run):
    inside = container(rig.folder, {chip: chip for chip in range(3, 8)})
    rank = start(rig, *inside, *run, "--", "sleep", "600", ASCEND_RT_VISIBLE_DEVICES="2")
    await bound_to(rig, 5)
    await is_ended_only_by(rig, rank, 5, other=2)


async def test_a_chip_that_is_mounted_under_another_name_is_known_by_its_minor_number(rig):
    inside = container(rig.folder, {0: 7, 1: 4})
    start(rig, *inside, *RUN, "--", "sleep", "600", DEVICE_ID="1")
    await bound_to(rig, 7)


@pytest.mark.parametrize("version", [1, 2])
async def test_a_device_cgroup_numbers_its_chips_from_0(rig, run, version):
    all_files = container(rig.folder, {chip: chip for chip in range(8)})
    with device_cgroup(version, lowest=4) as confined:
        command = (*all_files, *confined, *run, "--", "sleep", "600")
        rank = start(rig, *command, ASCEND_RT_VISIBLE_DEVICES="1")
        await bound_to(rig, 5)
        await is_ended_only_by(rig, rank, 5, other=1)


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"ASCEND_RT_VISIBLE_DEVICES": "4"}, "it has 2 chips, so no logic id 4"),
        ({"ASCEND_VISIBLE_DEVICES": "0"}, "its variables name chip 0, which it cannot open"),
    ],
)
async def test_a_hint_at_a_chip_that_is_out_of_reach_binds_none(rig, variables, warning):
    inside = container(rig.folder, {4: 4, 5: 5})
    rank = start(rig, *inside, *RUN, "--", *follower(rig), **variables)
    await says(rank, f"cannot tell the chip until it is opened: {warning}")
    await bound_to(rig)
    await hold(rig, rank, 4)
    await bound_to(rig, 4)


@pytest.mark.parametrize(
    ("text", "devices"), [("npu-3,npu-4", (3, 4)), ("Ascend910-3-12", (3,)), ("0-9999", ())]
)
def test_chips_are_read_as_the_device_plugin_names_them(text, devices):
    assert identify({"ASCEND_VISIBLE_DEVICES": text}, Overrides(), "job").devices == devices


def test_a_container_with_a_slice_of_a_chip_keeps_its_hint_at_that_chip():
    slices = [VirtualChip(id=148, resource="r", name="n")]
    chips = [
        Chip(device=at, logic_id=at, card=at, family="310P", reset_group=[at], vnpus=vnpus)
        for at, vnpus in ((2, []), (3, slices))
    ]

    def chosen(**hint):
        request = BindRequest("j", explicit=False, visible=[148], **hint)
        return choose_chips(request, Bindings(list, list), chips).devices

    assert (chosen(devices=[3]), chosen(devices=[2]), chosen(logic_ids=[0])) == ((3,), (), (148,))


@pytest.mark.parametrize("variable", ["ASCEND_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"])
async def test_a_chip_opened_since_the_last_poll_replaces_the_hint(unpolled, run, variable):
    rig = unpolled
    shell = ("sh", "-c", '"$@"; exit', "sh")  # so that the holder is not the command itself
    rank = start(rig, *run, "--", *shell, *follower(rig), **{variable: "2"})
    await bound_to(rig, 2)
    await hold(rig, rank, 6)
    await is_ended_only_by(rig, rank, 6, other=2)


@pytest.mark.parametrize(
    ("flags", "launcher", "named"),
    [
        ((), "TORCHELASTIC_RUN_ID=none RANK=5", 5),
        (("--device", "6"), "RANK_ID=5", 5),
        ((), "", 0),
        (("--rank", "3"), "", 3),
    ],
)
async def test_a_fault_names_the_rank_that_a_batch_script_has_started(rig, flags, launcher, named):
    batch = {"SLURM_JOB_ID": "42", "SLURM_PROCID": "0", "FTBUS_URL": rig.cluster.node_url("n1")}
    script = ("sh", "-c", f'{launcher} "$@"; exit', "sh", *follower(rig))
    job = rig.cluster.spawn(*RUN, *flags, "--", *script, env=batch)
    await hold(rig, job, 6)
    await until(lambda: list(rig.nodes["n1"].holders))
    assert await hit_by_fault(rig, 6) == ("42", (named,))
    assert await statuses(job) == [75]


async def test_a_guard_is_bound_to_the_chip_that_it_holds(rig):
    program = (sys.executable, "-c", GUARD.format(""), rig.folder / "orders", FOLLOWER)
    rank = start(rig, *program, ASCEND_VISIBLE_DEVICES="2")
    await bound_to(rig, 2)
    await hold(rig, rank, 6)
    await bound_to(rig, 6)
    await is_ended_only_by(rig, rank, 6, other=2)
    assert [each.job for each in await history(rig.bus, "name=NPU_FAULT")] == [None, "train"]


@pytest.mark.parametrize("how", ["flag", "variable"])
async def test_chips_that_the_user_names_stand(rig, run, how):
    flag, variables = (("--device", "2"), {}) if how == "flag" else ((), {"FTBUS_DEVICES": "2"})
    variables = {"FTBUS_DEVICES": "", "ASCEND_VISIBLE_DEVICES": "2"} | variables
    rank = rig.rank(*run, *flag, "--", *follower(rig), **variables)
    await hold(rig, rank, 6)
    await until(lambda: list(rig.nodes["n1"].holders))
    await is_ended_only_by(rig, rank, 2, other=6)


async def test_a_rank_that_has_closed_its_chip_is_not_hit_and_does_not_return_to_its_hint(rig):
    rank = start(rig, *RUN, "--", *follower(rig), ASCEND_VISIBLE_DEVICES="2")
    await hold(rig, rank, 6)
    await bound_to(rig, 6)
    await hold(rig, rank, None)
    await bound_to(rig)
    assert [await hit_by_fault(rig, each) for each in (2, 6)] == [(None, ())] * 2
    assert not await history(rig.bus, "name=RANK_LEFT")
    assert rank.popen.poll() is None and "ftbus:" not in rank.output
    await hold(rig, rank, 6)  # its open fault is waiting there
    assert await statuses(rank) == [75]


async def test_a_rank_keeps_a_chip_that_drops_while_its_agent_is_away(cluster):
    cluster.broker()
    agent = cluster.agent("n1", "--poll", "0.1")
    await cluster.ready("n1")
    async with cluster.connect() as bus:
        rig = Rig(cluster, bus, {})
        rank = start(rig, *RUN, "--", *follower(rig), ASCEND_VISIBLE_DEVICES="2")
        await hold(rig, rank, 6)
        await bound_to(rig, 6)
        agent.stop()
        rig.fault(6, CARD_DROP)
        agent.start()
        assert await statuses(rank) == [75]
        # First its hint, and last no chip, if a poll comes between its command's end and its own.
        chips = [each.payload["devices"] for each in await history(bus, "name=RANK_BOUND")]
        assert chips in ([[2], [6]], [[2], [6], []])


async def test_a_rank_is_told_when_the_agent_will_not_see_its_chips(cluster):
    cluster.broker()
    places = ("--data", cluster.folder / "n1", "--socket", cluster.socket("n1"))
    inside = container(cluster.folder, {})
    cluster.spawn(*inside, *FTBUS, "agent", "--node", "n1", "--simulate", "910B", *places)
    await cluster.ready("n1")
    done = cluster.run("run", "--", "true", env={"FTBUS_URL": cluster.node_url("n1")})
    assert done.returncode == 0
    assert "its faults will be missed: the agent cannot see this process" in done.stderr


@pytest.mark.cc
async def test_the_real_binding_gives_the_holders_and_a_failing_one_loses_no_fault(cluster):
    query = "dcmi_get_device_resource_info"
    with FakeDcmi(cluster.folder / "dcmi") as dcmi:
        async with rig_of(cluster, "n1", chips=RealChips(dcmi.library)) as rig:
            rank = start(rig, *RUN, "--", "sh", "-c", "echo $$ up; sleep 600", DEVICE_ID="2")
            await bound_to(rig, 3)  # which has that logic id
            await says(rank, "up")
            dcmi.set_holders(6, int(rank.output.split()[0]))
            await bound_to(rig, 6)

            dcmi.fail(query, -8005)
            await until(lambda: rig.nodes["n1"].holders.obstacle)
            rows = await explained(rig, "--", "true")
            assert "will be missed: the agent cannot list the processes" in rows["warning"]
            dcmi.mend()
            dcmi.hang(query)
            dcmi.raise_fault(6, 0x80E18005)
            assert await statuses(rank) == [75]


@pytest.mark.cc
@pytest.mark.parametrize("flags", [("--device", "6"), ()], ids=["named", "held"])
async def test_a_known_rank_does_not_wait_for_a_driver_that_hangs(cluster, monkeypatch, flags):
    monkeypatch.setattr("ftbus_agents.node.sources.chips._LISTING_S", 600)
    with FakeDcmi(cluster.folder / "dcmi") as dcmi:
        settings = {"chips": RealChips(dcmi.library), "poll_s": 600, "probe_timeout_s": 600}
        async with rig_of(cluster, "n1", **settings) as rig:
            rank = start(rig, *RUN, *flags, "--", "sh", "-c", "echo $$ up; sleep 600")
            await says(rank, "up")
            if not flags:
                dcmi.set_holders(6, int(rank.output.split()[0]))
                dcmi.raise_fault(1, 0x80E18005)  # which has the holders of all chips listed
            await bound_to(rig, 6)
            dcmi.hang("dcmi_get_device_resource_info")
            dcmi.raise_fault(0, 0x80E18005)  # an idle chip's fault waits, and holds up no other
            dcmi.raise_fault(6, 0x80E18005)
            assert await statuses(rank) == [75]
            dcmi.mend()


@pytest.mark.torch
async def test_torchrun_with_no_list_of_chips_is_bound_to_those_of_its_ranks(rig):
    (train := rig.folder / "train.py").write_text(
        "import os, sys, time\n"
        "chip = open(sys.argv[1] + '/davinci' + os.environ['LOCAL_RANK'])\n"
        "time.sleep(600)\n"
    )
    torchrun = (environment("torch") / "torchrun", "--nproc_per_node", "8", train)
    with private_network() as inside:
        command = (*inside, *RUN, "--", *torchrun, rig.cluster.hardware("n1").folder)
        job = rig.cluster.spawn(*command, env={"FTBUS_URL": rig.cluster.node_url("n1")})
        async with rig.bus.watch("name=RANK_BOUND") as bound:
            await until(
                lambda: [e.payload["devices"] for e in bound.open.values()] == [[*range(8)]], 150
            )
            [binding] = bound.open.values()
        assert await hit_by_fault(rig, 5) == (binding.job, (5,))
        assert await statuses(job) == [75]
    assert "cannot tell" not in job.output


async def explained(rig, *command, inside=(), **variables):
    variables = {"FTBUS_URL": rig.cluster.node_url("n1")} | variables
    process = rig.cluster.spawn(*inside, *RUN, "--explain", *command, env=variables)
    assert await statuses(process) == [0], process.output
    return dict(line.split(maxsplit=1) for line in process.output.splitlines())


async def test_explain_says_what_would_be_bound_and_why_and_runs_nothing(rig):
    slurm = {"JOB_ID": "42", "STEP_ID": "0", "PROCID": "1", "LOCALID": "1", "NTASKS": "2"}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()}
    inside = container(rig.folder, {chip: chip for chip in range(3, 8)})
    command = ("--", "touch", rig.folder / "ran")
    rows = await explained(
        rig, *command, inside=inside, ASCEND_RT_VISIBLE_DEVICES="1,2", **variables
    )
    assert rows["job"] == "42 (from SLURM_JOB_ID)"
    assert rows["rank"] == "1 (from SLURM_PROCID)"
    assert rows["hint"] == "logic id 2 (from ASCEND_RT_VISIBLE_DEVICES and SLURM_LOCALID)"
    assert rows["chips"].startswith("5 (it can open only chips 3, 4, 5, 6, 7")
    assert not (rig.folder / "ran").exists() and not await history(rig.bus, "name=RANK_BOUND")


async def test_explain_shows_flags_warnings_and_a_missing_agent(rig):
    rows = await explained(rig, "--job", "llama", "--device", "9", "--", "torchrun")
    assert (rows["job"], rows["chips"]) == ("llama (from --job)", "9 (from --device)")
    assert "launcher" in rows["rank"] and rows["warning"] == "n1 has no device 9"
    rows = await explained(rig, "--", "true", FTBUS_URL=rig.cluster.node_url("absent"))
    assert rows["chips"].startswith("cannot tell (no agent answers")
