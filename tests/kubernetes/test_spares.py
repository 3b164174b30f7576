"""The manual's pods with standbys, under the real Job controller. The test is their kubelet."""

import asyncio
import json
import sys

import pytest
import yaml
from lightkube.resources.batch_v1 import Job
from lightkube.resources.core_v1 import Pod
from lightkube.types import PatchType

from tests.docs.pages import blocks
from tests.kubernetes.site import OUR_TAINT
from tests.restart.jobs import WORKER
from tests.support.cluster import FTBUS
from tests.support.waiting import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.xdist_group("kubernetes")]


def job_of_the_manual():
    """Cut down to two ranks and one standby. There is no JobSet controller to make the Job."""
    [manifest] = blocks("spares", "yaml")
    text = manifest.text.replace("18", "3").replace('"2"', '"1"')
    [replicated] = yaml.safe_load(text)["spec"]["replicatedJobs"]
    return Job.from_dict({"metadata": {"name": "llama"}, **replicated["template"]})


def place_pod(site, name, node):
    """Do as the device plugin would. Each pod gets chip 0 of a node of its own."""
    chip = {"metadata": {"annotations": {"huawei.com/AscendReal": "Ascend910-0"}}}
    site.admin.patch(Pod, name, chip, patch_type=PatchType.MERGE)
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}}
    site.rig.kubectl("create", "-f", "-", input=json.dumps(binding | {"target": {"name": node}}))
    site.rig.run_pod(name)


def run_container(site, pod, node, folder):
    meta, [container] = pod.metadata, pod.spec.containers
    fields = meta.labels | meta.annotations
    variables = {
        each.name: each.value or fields[each.valueFrom.fieldRef.fieldPath.split("'")[1]]
        for each in container.env
    }
    variables |= {"MASTER_ADDR": "127.0.0.1", "FTBUS_URL": site.cluster.node_url(node)}
    variables |= {"FTBUS_DEVICES": "0", "PMI_RANK": "", "TMPDIR": str(folder)}
    program = ("sh", "-c", f"FTBUS_RANK=$RANK exec {sys.executable} {WORKER} {folder}")
    return site.cluster.spawn(*FTBUS, *container.command[1:-2], *program, env=variables)


async def test_only_the_pod_that_the_job_has_left_is_evicted_and_its_node_is_reset(site):
    nodes = ("n1", "n2", "n3")
    await site.add_nodes(*nodes)
    site.cluster.start("reset-controller", "--act")
    (folder := site.cluster.folder / "job").mkdir()
    job = job_of_the_manual()
    job.spec.template.spec.schedulerName = "the-test"

    def created():
        pods = sorted(site.admin.list(Pod), key=lambda each: each.metadata.name)
        return pods if len(pods) == 3 else None

    with site.rig.controllers("job-controller"):
        uid = site.admin.create(job).metadata.uid
        pods = await until(created)
        placed = list(zip(pods, nodes, strict=True))
        for pod, node in placed:  # in a thread, since the agents share this loop
            await asyncio.to_thread(place_pod, site, pod.metadata.name, node)
        async with site.scheduler(abort_s=0.2):
            await site.seated("n3", 0)
            wrappers = [run_container(site, *each, folder) for each in placed]
            await site.first("name=RANK_BOUND,rank=2")
            await until(lambda: len(list(folder.glob("started-0-*"))) == 2)
            await site.inject("n2", 0)
            await site.first("name=JOB_RECOVERED")
            assert await until(lambda: [wrappers[1].popen.poll()] == [0])

            # No kubelet marks the pod as succeeded, so it lingers like one with a sidecar.
            await until(site.evicted)
            assert site.evicted() == {pods[1].metadata.name} and site.taints("n2") == [OUR_TAINT]
            assert not await site.history("name=GROUP_DRAINED")
            ended = {"status": {"phase": "Failed"}}  # the Job controller keeps the pod until then
            site.admin.patch(Pod.Status, pods[1].metadata.name, ended)
            site.rig.remove_pod(pods[1].metadata.name)
            await site.first("name=RESET_DONE")
            await site.released("n2")

            assert not await site.history("name=JOB_MOVING|JOB_EVACUATE")
            assert {each.attempt for each in await site.history("name=CHIPS_ALLOCATED")} == {uid}
            assert site.evicted() <= {pods[1].metadata.name}
            assert not site.admin.get(Job, "llama").status.failed
            (folder / "finish").touch()
            await until(lambda: [each.popen.poll() for each in wrappers] == [0, 0, 0])
