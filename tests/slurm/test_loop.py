"""`ftbus scheduler --backend slurm` between a real Slurm, broker, agents and reset controller."""

import asyncio
import os

import pytest

from ftbus import catalog
from ftbus_agents.console.explain.report import Subject
from ftbus_agents.console.explain.search import fetch_report
from ftbus_agents.npu.driver.config import RealChips
from tests.console.rig import node_fault, node_recovery
from tests.slurm.rig import NODES, TIMED_OUT
from tests.slurm.site import IDLE, RESTART_NPU
from tests.support.cluster import first, history
from tests.support.fake_dcmi import FakeDcmi
from tests.support.waiting import until

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm")]


@pytest.fixture
def dcmi(cluster):
    with FakeDcmi(cluster.folder / "dcmi") as dcmi:
        yield dcmi


def verbs(clients):
    """What was asked of Slurm: DRAIN, RESUME, requeue or scancel."""
    words = ("DRAIN", "RESUME", "requeue", "scancel")
    return [next(word for word in words if word in call) for call in clients.changes()]


async def test_a_fault_moves_its_job_evacuates_a_neighbour_and_the_node_returns_after_a_reset(
    open_site, cluster, slurm, clients
):
    site = await open_site(*NODES)
    site.scheduler("--act")
    cluster.start("reset-controller", "--act")
    saved = cluster.folder / "checkpoint"
    saving = f"trap 'touch {saved}; exit 0' USR1; touch {saved}.ready; sleep 600 & wait"
    hit = await site.submit(site.wrapped(), "n1,n2", "--nodes=2", ranks=2)
    healthy = await site.submit(site.wrapped(saving, "--checkpoint-signal", "USR1"), "n1", ranks=1)
    no_chips = await slurm.submit(IDLE, "--nodelist=n1")
    elsewhere = await site.submit(IDLE, "n2")
    await until(saved.with_suffix(".ready").exists)

    await site.hit(hit, "n1")

    await first(site.bus, "name=RESET_DONE")
    await slurm.reason_becomes("n1", lambda reason: not reason)
    assert (await site.requeued_once(hit)).payload["why"] == "fault"
    assert (await site.requeued_once(healthy)).payload["why"] == "evacuation"
    assert saved.exists()
    steps = "NPU_FAULT|NODE_HELD|GROUP_DRAINED|RESET_ORDERED|RESET_DONE"
    assert list(dict.fromkeys(await site.names(f"node=n1,name={steps}"))) == steps.split("|")
    asked = verbs(clients)
    assert (asked[0], asked.count("requeue"), asked.count("RESUME")) == ("DRAIN", 2, 1)

    async def bound_again():
        bound = await history(site.bus, "name=RANK_BOUND")
        return {(hit, "1"), (healthy, "1")} <= {(each.job, each.attempt) for each in bound}

    await until(bound_again)
    await clients.polls()
    for job, restarts in ((hit, 1), (healthy, 1), (no_chips, 0), (elsewhere, 0)):
        assert (await slurm.field(job, "State"), await slurm.restarts(job)) == ("RUNNING", restarts)

    told = await fetch_report(site.bus, Subject(node="n1"))
    assert (await fetch_report(site.bus, Subject(job=healthy))).incident == told.incident
    assert [(each.job, each.attempt) for each in told.faults] == [(hit, "0")]
    taken = {(step.name, step.job): step for step in told.timeline}
    assert taken["FTB_MPI_PROCS_ABORTED", hit].ranks == (0, 1)
    for name, job, who in (
        ("NODE_HELD", None, "scheduler"),
        ("JOB_RESCHEDULED", hit, "scheduler"),
        ("JOB_EVACUATE", healthy, "scheduler"),
        ("JOB_RESCHEDULED", healthy, "scheduler"),
        ("RESET_ORDERED", None, "reset-controller"),
        ("RESET_DONE", None, "agent"),
    ):
        assert taken[name, job].by == who and taken[name, job].took_s >= 0
    assert {job for _, job in taken} == {None, hit, healthy}
    back = {step.job: step.after_s for step in told.timeline if step.text == "the job runs again"}
    stopped_s = 2 * back[hit] + back[healthy] - taken["FTB_MPI_PROCS_CKPTED", healthy].after_s
    assert told.chip_hours.jobs_stopped == pytest.approx(stopped_s / 3600, rel=1e-3)
    assert told.chip_hours.out_of_service > 0
    assert (told.incident.open, told.why_not, told.undo, told.gaps) == (False, [], [], [])


async def test_a_job_that_our_abort_ended_first_is_requeued_once(open_site, slurm, clients):
    site = await open_site("n1")
    site.scheduler("--act")
    job = await site.submit(site.wrapped(), "n1", ranks=1)
    clients.steer("scontrol", TIMED_OUT)
    await site.hit(job, "n1")
    await slurm.reaches(job, "FAILED")
    assert await slurm.field(job, "exit_code") in (str(75 << 8), "75:0")
    clients.steer("scontrol")

    await site.requeued_once(job)
    assert clients.calls("scontrol requeue") == [f"scontrol requeue {job}"]


async def test_a_job_requeued_before_its_abort_has_ended_it_is_requeued_once(
    open_site, cluster, slurm, clients
):
    site = await open_site("n1")
    site.scheduler("--act")
    ready, seen = cluster.folder / "ready", cluster.folder / "seen"
    stubborn = site.wrapped(f"trap '' TERM; touch {ready}; sleep 600", "--grace", "10m")
    job = await site.submit(stubborn, "n1", ranks=1)
    await until(ready.exists)
    clients.steer("scontrol", f'case "$*" in *requeue*) squeue -hj{job} -o%T > {seen};; esac')
    await site.hit(job, "n1")

    await slurm.reaches(job, "PENDING")
    await site.requeued_once(job)
    assert seen.read_text() == "RUNNING\n"
    assert verbs(clients) == ["DRAIN", "requeue"]


async def test_observing_names_the_job_and_owner_of_an_unwrapped_program_and_changes_nothing(
    open_site, slurm, clients
):
    site = await open_site("n1")
    site.scheduler()
    owner = "nobody" if os.getuid() == 0 else "root"
    await site.submit(IDLE, "n1")
    job = await site.submit(IDLE, "n1", user=owner)
    assert await site.hit(job, "n1") == 1

    await first(site.bus, "name=HOLD_PLANNED,node=n1")
    await first(site.bus, f"name=MOVE_PLANNED,job={job}")
    await clients.polls()
    [fault] = await history(site.bus, "name=NPU_FAULT")
    assert (fault.job, fault.attempt, fault.owner) == (job, "0", owner)
    assert await site.names("name=NODE_HELD|JOB_MOVING|JOB_EVACUATE") == []
    assert clients.changes() == []
    hold, move, _ = (await fetch_report(site.bus, Subject(job=job))).why_not
    assert hold.startswith("n1: observe mode") and "It would hold chips 0-7" in hold
    assert move.startswith(f"job {job}: observe mode") and "It would move the job" in move


async def test_only_confines_acting_to_one_rack(open_site, slurm, clients):
    site = await open_site("n1", "n2")
    site.scheduler("--act", "--only", "rack=r2")
    outside, inside = await site.submit(IDLE, "n1"), await site.submit(IDLE, "n2")
    await site.hit(outside, "n1")
    await site.hit(inside, "n2")

    await site.requeued_once(inside)
    await first(site.bus, f"name=MOVE_PLANNED,job={outside}")
    assert (await slurm.reason("n1"), await slurm.restarts(outside)) == ("", 0)
    assert verbs(clients) == ["DRAIN", "requeue"]


async def test_a_pause_spares_a_healthy_job_and_an_unwrapped_one_moves_at_its_deadline(
    open_site, cluster, slurm
):
    site = await open_site("n1")
    site.scheduler("--act", "--evacuation-timeout", "100ms")
    cluster.start("automation", "pause", "--reason", "firmware")
    await first(site.bus, "name=AUTOMATION_PAUSED")
    job = await site.submit(IDLE, "n1")
    request = catalog.resets.ResetRequest(devices=tuple(range(8)), faults=())
    async with cluster.connect(role="controller") as controller:
        kind = catalog.resets.RESET_REQUESTED
        await controller.send(kind.draft(request, node="n1", condition="reset/0"))

    await slurm.reason_becomes("n1", bool)
    await site.clients.polls()
    assert await site.names("name=JOB_EVACUATE|JOB_MOVING|GROUP_DRAINED") == []
    told = await fetch_report(site.bus, Subject(node="n1"))
    assert [each.command for each in told.undo] == ["ftbus node hold n1"]
    cluster.start("automation", "resume")
    assert (await site.requeued_once(job)).payload["why"] == "evacuation"
    await first(site.bus, "name=GROUP_DRAINED")


async def test_a_job_that_cannot_be_requeued_is_reported_and_cancelled_only_on_request(
    open_site, slurm, clients
):
    site = await open_site("n1")
    scheduler = site.scheduler("--act")
    job = await site.submit(IDLE, "n1", "--no-requeue")
    await site.hit(job, "n1")

    page = await first(site.bus, f"name=OPERATOR_NEEDED,job={job}")
    await slurm.reason_becomes("n1", bool)
    await clients.polls()
    assert "Requeue=0" in page.payload["reason"]
    assert await slurm.field(job, "State") == "RUNNING"
    why = (await fetch_report(site.bus, Subject(node="n1"))).why_not[0]
    assert why.startswith(f"job {job} needs an operator") and "Requeue=0" in why

    assert scheduler.stop() == 0
    site.scheduler("--act", "--slurm-cancel")
    await slurm.reaches(job, "CANCELLED")
    await first(site.bus, f"name=INCIDENT_CLOSED,job={job}")
    assert verbs(clients) == ["DRAIN", "scancel"]
    assert await site.names("name=JOB_RESCHEDULED|OPERATOR_NEEDED") == ["OPERATOR_NEEDED"]


@pytest.mark.cc
@pytest.mark.parametrize("when", ["before", "during"])
async def test_a_drain_by_hand_outlasts_a_fault_a_hung_probe_and_the_recovery(
    dcmi, open_site, slurm, clients, when
):
    site = await open_site("n1", chips=RealChips(dcmi.library), probe_timeout_s=1.0)
    if when == "before":
        await slurm.drain("n1", "bad fan")
    site.scheduler("--act")
    dcmi.raise_fault(3, RESTART_NPU)
    if when == "during":
        await slurm.reason_becomes("n1", lambda reason: "80E18005" in reason)
        await slurm.drain("n1", "bad fan")

    async with site.bus.watch("name=NODE_HELD") as holds:

        def held():
            return {key.condition for key in holds.open}

        await until(lambda: {"hold/foreign", "hold/fault/3/80E18005"} <= held())
        ours = len(clients.changes())
        dcmi.hang("dcmi_get_device_health", device=2)
        await until(lambda: "hold/probe/2" in held())
        await clients.polls(1)
        dcmi.mend()
        dcmi.clear_fault(3, RESTART_NPU)
        await until(lambda: held() == {"hold/foreign"})
        await clients.polls()
        assert await slurm.reason("n1") == "bad fan"
        assert clients.changes()[ours:] == []

        dcmi.raise_fault(4, RESTART_NPU)
        await until(lambda: "hold/fault/4/80E18005" in held())
    await slurm.resume("n1")
    await slurm.reason_becomes("n1", lambda reason: "on chip 4" in reason)


async def test_restarts_before_and_after_the_requeue_repeat_nothing(
    open_site, cluster, slurm, clients
):
    site = await open_site("n1")
    scheduler = site.scheduler("--act")
    job = await site.submit(IDLE, "n1")
    clients.steer("scontrol", f'case "$*" in *requeue*) {IDLE};; esac')
    device = await site.hit(job, "n1")
    await until(lambda: "requeue" in verbs(clients))
    assert scheduler.stop() == 0
    assert await slurm.restarts(job) == 0

    # The second requeue reaches Slurm, but the scheduler learns nothing more.
    sent = cluster.folder / "sent"
    clients.steer("squeue", f'out=$("$@"); test -e {sent} && {IDLE}; printf "%s\\n" "$out"; exit')
    clients.steer("scontrol", f'touch {sent}; "$@"; {IDLE}')
    scheduler.start()
    await slurm.reaches(job, "PENDING")
    assert scheduler.stop() == 0
    assert await site.names("name=JOB_RESCHEDULED") == []

    clients.steer("scontrol")
    clients.steer("squeue")
    scheduler.start()
    await site.requeued_once(job)
    site.mend("n1", device)
    await slurm.reason_becomes("n1", lambda reason: not reason)
    assert verbs(clients) == ["DRAIN", "requeue", "requeue", "RESUME"]
    assert await site.names("name=JOB_MOVING") == ["JOB_MOVING"]


async def test_commands_that_take_effect_but_time_out_are_not_repeated(open_site, slurm, clients):
    site = await open_site("n1")
    scheduler = site.scheduler("--act")
    job = await site.submit(IDLE, "n1")
    clients.steer("sinfo", TIMED_OUT)
    await until(lambda: "cannot read the cluster manager: sinfo failed" in scheduler.output)
    device = await site.hit(job, "n1")
    clients.steer("scontrol", f'"$@"; {TIMED_OUT}')
    clients.steer("sinfo")

    await site.requeued_once(job)
    site.mend("n1", device)
    await slurm.reason_becomes("n1", lambda reason: not reason)
    await clients.polls()
    assert verbs(clients) == ["DRAIN", "requeue", "RESUME"]


async def test_a_fault_of_a_node_empties_it_and_an_outage_drains_nothing(
    open_site, cluster, slurm, clients
):
    site = await open_site(*NODES)
    site.scheduler("--act", "--evacuation-timeout", "2s")
    saved = cluster.folder / "checkpoint"
    saving = f"trap 'touch {saved}; exit 0' USR1; touch {saved}.ready; sleep 600 & wait"
    train = await site.submit(site.wrapped(saving, "--checkpoint-signal", "USR1"), "n1", ranks=1)
    no_chips = await slurm.submit(IDLE, "--exclude=n2,n3")
    elsewhere = await site.submit(IDLE, "n2")
    await until(saved.with_suffix(".ready").exists)

    fault = await site.bus.send(node_fault("n1", "drain"))
    await slurm.reason_becomes("n1", lambda reason: "io-error (drain) on disk/nvme0" in reason)
    for job in (train, no_chips):
        assert (await site.requeued_once(job)).payload["why"] == "evacuation"
    assert saved.exists()
    await site.bus.send(node_recovery(fault))
    await slurm.reason_becomes("n1", lambda reason: not reason)

    await asyncio.gather(*(site.bus.send(node_fault(n, "drain", shared="nfs")) for n in NODES))
    await first(site.bus, "name=OUTAGE_DETECTED")
    await clients.polls()
    for node in NODES:
        await slurm.reason_becomes(node, lambda reason: not reason)
    assert verbs(clients).count("requeue") == 2 and await slurm.restarts(elsewhere) == 0
    assert not await history(site.bus, "name=NODE_HELD,node=n3")
