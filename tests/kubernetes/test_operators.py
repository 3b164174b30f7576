"""AscendJobs and Volcano Jobs on a real API server. operators.py plays their controllers."""

import json
import sys

import pytest
import yaml

from tests.kubernetes.operators import SubmittedJob, definitions, from_the_manual
from tests.kubernetes.site import RBAC
from tests.support.needs import program
from tests.support.waiting import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.xdist_group("kubernetes")]

ASCEND_JOB, VOLCANO_JOB = "ascendjob.yaml", "volcanojob.yaml"
NAMED = 'hostname "$0" && exec "$@"'  # a pod has its own name as its host name


@pytest.fixture(scope="module")
def custom_resources(rig):
    rig.kubectl("create", "-f-", input=definitions())
    rig.kubectl("wait", "--for=condition=Established", "-f-", input=definitions())
    yield
    rig.kubectl("delete", "-f-", input=definitions())


@pytest.fixture
def submit(custom_resources, empty_rig):
    def submit(file, name, *places, labels=None, change=None):
        manifest = from_the_manual(file, name, labels)
        if change:
            change(manifest["spec"])
        manifest["metadata"]["generateName"] = manifest["metadata"].pop("name") + "-"
        job = SubmittedJob(empty_rig, manifest)
        job.pods = job.start(*places)
        return job

    return submit


@pytest.fixture
def released_rights(rig):
    """As on a site that has upgraded the image, and not the ClusterRole."""
    documents = yaml.safe_load_all((RBAC / "rbac.yaml").read_text())
    [role] = (each for each in documents if each["kind"] == "ClusterRole")
    role["rules"] = [rule for rule in role["rules"] if rule["apiGroups"] == [""]]
    rig.kubectl("apply", "-f-", input=json.dumps(role))
    yield
    rig.kubectl("apply", "-f", RBAC / "rbac.yaml")


def as_by_default(spec):
    """Take out what the manual says that a job needs."""
    spec.pop("policies", None)
    for replicas in spec.get("replicaSpecs", {}).values():
        replicas.pop("restartPolicy", None)


async def test_jobs_with_fault_scheduling_are_left_to_huawei(site, submit):
    await site.add_nodes("n1", "n2")
    values = ["grace", "force", "external-grace", "external-force", "off"]
    jobs = [
        submit(file, "job", ("n1", [chip]), ("n2", [chip]), labels={"fault-scheduling": value})
        for chip, value in enumerate(values)
        for file in [(ASCEND_JOB, VOLCANO_JOB)[chip % 2]]
    ]
    async with site.scheduler():
        for chip in range(len(jobs)):
            await site.seated("n1", chip)
            await site.inject("n1", chip)
        await site.first("name=JOB_RESCHEDULED")
    assert site.evicted() == set(jobs[-1].pods)
    assert len(await site.history("name=JOB_MOVING|OPERATOR_NEEDED")) == 1


async def test_without_the_right_to_read_pod_groups_a_job_that_may_be_huaweis_waits(
    site, submit, released_rights, caplog
):
    await site.add_nodes("plugin", "plain")
    site.add_map("mindx-dl-deviceinfo-plugin", {}, "kube-system", {"mx-consumer-cim": "true"})
    force = {"fault-scheduling": "force"}
    submit(ASCEND_JOB, "theirs", ("plugin", [0]), ("plugin", [1]), labels=force)
    ours = submit(VOLCANO_JOB, "ours", ("plugin", [2]), ("plugin", [3]))
    plain = submit(VOLCANO_JOB, "plain", ("plain", [0]), ("plain", [1]))
    async with site.scheduler():
        for node, chip in (("plugin", 0), ("plugin", 2), ("plain", 0)):
            await site.seated(node, chip)
            await site.inject(node, chip)
        await site.first("name=JOB_RESCHEDULED")
        page = await site.first(f"name=OPERATOR_NEEDED,job=default/{ours.name}")
        assert "apply deploy/kubernetes/rbac.yaml again" in page.payload["reason"]
        assert site.evicted() == set(plain.pods)
        assert caplog.text.count("cannot list podgroups") == 1

        site.rig.kubectl("apply", "-f", RBAC / "rbac.yaml")
        await site.first(f"name=JOB_RESCHEDULED,job=default/{ours.name}")
    assert site.evicted() == {*plain.pods, *ours.pods}


async def test_a_fault_ends_and_evicts_one_instance_of_a_mindie_service(site, submit):
    """The two servers share both their nodes, and each has a wrapped rank on the faulty one."""
    await site.add_nodes("n1", "n2")

    def part(name, app, *chips):
        places = [("n1", chips), ("n2", chips)]
        return submit(ASCEND_JOB, name, *places, labels={"jobID": "service", "app": app})

    hit, spared = part("p0", "mindie-ms-server", 0, 1), part("d0", "mindie-ms-server", 2, 3)
    part("controller", "mindie-ms-controller")
    part("coordinator", "mindie-ms-coordinator")

    def rank_of(job, chip):
        variables = {"MINDX_TASK_ID": "service", "APP_TYPE": "mindie-ms-server"}
        variables |= {"FTBUS_URL": site.cluster.node_url("n1"), "ASCEND_VISIBLE_DEVICES": str(chip)}
        in_the_pod = (
            program("unshare"),
            "--uts",
            "--map-root-user",
            "sh",
            "-c",
            NAMED,
            job.pods[0],
        )
        command = (sys.executable, "-m", "ftbus", "run", "--", "sleep", "600")
        return site.cluster.spawn(*in_the_pod, *command, env=variables)

    ranks = rank_of(hit, 0), rank_of(spared, 2)

    async def both_are_bound():
        return len(await site.history("name=RANK_BOUND")) == 2

    async with site.scheduler(abort_s=2.0):
        await until(both_are_bound)
        await site.first("name=CHIPS_ALLOCATED,node=n1")
        await until(lambda: all(each.attempt for each in site.agents["n1"].bindings.on(0, 2)))
        await site.inject("n1", 0)
        moved = await site.first("name=JOB_RESCHEDULED")
        assert (moved.job, site.evicted()) == ("service", set(hit.pods))
        assert [each.popen.poll() for each in ranks] == [75, None]

        for name in hit.pods:
            site.rig.remove_pod(name)
        hit.start(("n2", [4, 5]), ("n2", [6, 7]))
        assert (await site.seated("n2", 4))[0].attempt != moved.attempt
    assert not site.evicted() and len(await site.history("name=JOB_MOVING")) == 1
    assert ranks[1].popen.poll() is None


@pytest.mark.parametrize("file", [ASCEND_JOB, VOLCANO_JOB])
async def test_the_manuals_job_runs_again_after_a_fault_and_one_with_defaults_pages(
    site, submit, file
):
    await site.add_nodes("n1", "n2")
    good = submit(file, "good", ("n1", [0]), ("n2", [0]))
    bad = submit(file, "bad", ("n1", [1]), ("n2", [1]), change=as_by_default)
    async with site.scheduler(act=False):
        for chip in (0, 1):
            await site.seated("n1", chip)
    await site.pods_have_aged()
    for chip, job in enumerate((good, bad)):
        await site.inject("n1", chip)
        await site.first(f"name=NPU_FAULT,job={name_on_the_bus(job, file)}")
        job.end_container(job.pods[0], 75)
    async with site.scheduler():
        moved = await site.first("name=JOB_RESCHEDULED")
        page = await site.first("name=OPERATOR_NEEDED")
        await until(lambda: {good.pods[1], bad.pods[1]} <= site.evicted())
        assert (moved.job, good.would_run_again()) == (name_on_the_bus(good, file), True)
        assert (page.job, bad.would_run_again()) == (name_on_the_bus(bad, file), False)
        assert f"{bad.pods[0]} exited with 75, which fails" in page.payload["reason"]

        for name in (*good.pods, bad.pods[1]):
            site.rig.remove_pod(name)
        good.start(("n2", [2]), ("n2", [3]))
        assert (await site.seated("n2", 2))[0].attempt != moved.attempt
        await site.request_reset("n1")
        await site.first("name=GROUP_DRAINED")
    assert len(await site.history("name=JOB_RESCHEDULED")) == 1


@pytest.mark.parametrize("file", [ASCEND_JOB, VOLCANO_JOB])
async def test_a_healthy_job_is_not_evacuated_if_that_would_fail_it(site, submit, file):
    await site.add_nodes("n1")
    good = submit(file, "good", ("n1", [0]), ("n1", [1]))
    bad = submit(file, "bad", ("n1", [2]), ("n1", [3]), change=as_by_default)
    async with site.scheduler(evacuation_s=0):
        await site.request_reset("n1")
        page = await site.first("name=OPERATOR_NEEDED")
        await site.first("name=JOB_RESCHEDULED")
    assert page.job == name_on_the_bus(bad, file) and "exit with 76" in page.payload["reason"]
    assert not await site.history(f"name=JOB_EVACUATE,job={page.job}")
    assert site.evicted() == set(good.pods)


def name_on_the_bus(job, file):
    return job.uid if file == ASCEND_JOB else f"default/{job.name}"
