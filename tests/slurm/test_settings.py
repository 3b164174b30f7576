"""Settings of a site that change what Slurm shows, or what it does with a failed job."""

import os
import pwd

import pytest

from ftbus_agents.npu.driver.config import RealChips
from ftbus_agents.scheduler.backend import BackendError
from tests.slurm.rig import Clients, running_slurm
from tests.slurm.site import IDLE
from tests.support.fake_dcmi import FakeDcmi
from tests.support.needs import absent
from tests.support.waiting import until

pytestmark = pytest.mark.slurm

ABORT_COMES_FIRST = 'case "$*" in *requeue*) exit 1;; esac'


@pytest.fixture
def slurm(request):
    settings, options = request.param
    with running_slurm(*settings, **options) as slurm:
        yield slurm


def with_settings(*settings, **options):
    return pytest.mark.parametrize("slurm", [(settings, options)], indirect=True)


@with_settings("SlurmctldParameters=enable_expedited_requeue")
async def test_an_expedited_job_that_slurm_holds_after_our_abort_is_released(
    open_site, slurm, clients
):
    expedite = ["--requeue=expedite"]
    if slurm.version < (25, 11):
        # Older versions have no such option. This plays what 26.05.5 shows for it, on a real hold.
        expedite = []
        flags = r's/"flags": *\[[^]]*]/"flags": ["EXPEDITED_REQUEUE"]/g'
        clients.steer("squeue", f"\"$@\" | sed -z 's/SPECIAL_EXIT/REQUEUE_HOLD/g; {flags}'; exit")
    site = await open_site("n1")
    site.scheduler("--act")
    job = await site.submit(site.wrapped(), "n1", *expedite, ranks=1)
    clients.steer("scontrol", ABORT_COMES_FIRST)
    device = await site.hit(job, "n1")
    if not expedite:
        await slurm.reaches(job, "FAILED")
        await slurm.run("scontrol", "requeuehold", "State=SpecialExit", job)

    await site.requeued_once(job)
    site.mend("n1", device)
    await slurm.reaches(job, "RUNNING")
    assert clients.calls("scontrol release") == [f"scontrol release {job}"]


@with_settings("RequeueExitHold=75")
async def test_a_job_that_the_site_holds_is_not_called_rescheduled_until_it_is_released(
    open_site, slurm, clients
):
    site = await open_site("n1")
    scheduler = site.scheduler("--act")
    job = await site.submit(site.wrapped(), "n1", ranks=1)
    clients.steer("scontrol", ABORT_COMES_FIRST)
    await site.hit(job, "n1")

    await until(lambda: f"SPECIAL_EXIT, until: scontrol release {job}" in scheduler.output)
    await clients.polls()
    assert await site.names("name=JOB_MOVING|JOB_RESCHEDULED") == ["JOB_MOVING"]
    await slurm.run("scontrol", "release", job)
    await site.requeued_once(job)


@with_settings("PrivateData=jobs,usage")
async def test_jobs_that_are_hidden_are_an_error_and_not_an_idle_cluster(
    follow, cluster, slurm, monkeypatch
):
    if os.getuid() != 0:
        absent("only root can be two users")
    monkeypatch.setenv("PATH", Clients(slurm, cluster.folder / "bin", user="nobody").path)
    backend = await follow()
    await slurm.submit(IDLE, "--nodelist=n1", user="nobody")
    monkeypatch.setattr(os, "geteuid", lambda: pwd.getpwnam("nobody").pw_uid)
    assert len((await backend.look()).jobs) == 1, "a user who sees all jobs may observe"
    await slurm.submit(IDLE, "--nodelist=n2")
    with pytest.raises(BackendError, match=r"PrivateData=jobs.*as root or SlurmUser"):
        await backend.look()


@pytest.mark.cc
@with_settings(devices="0,2-7")
async def test_the_other_chips_keep_their_jobs_once_a_missing_one_is_taken_out_of_gres_conf(
    open_site, cluster, slurm
):
    with FakeDcmi(cluster.folder / "dcmi") as dcmi:
        dcmi.chips[1].listed = False
        site = await open_site("n1", chips=RealChips(dcmi.library))
        site.scheduler()
        jobs = [await site.submit(IDLE, "n1") for _ in range(2)]
        assert [site.device(job, "n1") for job in jobs] == [0, 2]

    # Leaving it in is no choice: slurmd waits 20 s for the file, and then exits.
    slurm.cancel_jobs()
    slurm.slurmd["n1"].kill()
    (slurm.folder / "davinci2").unlink()
    slurm.start_slurmd("n1").wait_for("Waiting for gres.conf file")
