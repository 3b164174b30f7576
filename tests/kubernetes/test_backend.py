"""The back end against a real API server, with only the rights of deploy/kubernetes/rbac.yaml."""

import asyncio
import contextlib
import json
import logging
import sys

import pytest
from lightkube.resources.batch_v1 import Job
from lightkube.resources.core_v1 import ConfigMap, Event, Node, Pod
from lightkube.resources.policy_v1 import PodDisruptionBudget
from lightkube.types import PatchType

from ftbus import catalog
from ftbus_agents.console.explain.report import Subject
from ftbus_agents.console.explain.search import fetch_report
from ftbus_agents.fleet.selector import parse_selector
from ftbus_agents.scheduler.backend import BackendError
from ftbus_agents.scheduler.kubernetes.actions import ApiActions
from ftbus_agents.scheduler.kubernetes.api import open_client
from ftbus_agents.scheduler.kubernetes.informer import Informer
from ftbus_agents.scheduler.kubernetes.nodes import read_node
from ftbus_agents.scheduler.kubernetes.pods import read_pod
from tests.console.rig import node_fault, node_recovery
from tests.kubernetes.site import OUR_TAINT, RESTART_NPU, pod
from tests.steering.rig import Terminal
from tests.support.waiting import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.xdist_group("kubernetes")]


async def test_a_fault_holds_the_node_moves_the_job_resets_the_chips_and_returns_the_node(site):
    """Kubernetes' own scheduler and Job controller place the pod, and its replacement."""
    rig, cluster = site.rig, site.cluster
    for name in ("n1", "n2"):
        rig.add_node(name)
    # If a poll saw the fault before its callback came, that would be news, and be reported once
    # the job has left, as a second fault with no job.
    await site.add_agents("n1", "n2", poll_s=600)
    cluster.start("reset-controller", "--act")
    flags = ("--backend", "kubernetes", "--kubeconfig", rig.kubeconfig_of_scheduler, "--act")
    scheduler = cluster.start("scheduler", *flags)
    uid = {"fieldRef": {"fieldPath": "metadata.labels['batch.kubernetes.io/controller-uid']"}}
    template = pod("", chips=[3], env={"MINDX_TASK_ID": uid}, annotations={"hccl/rankIndex": "0"})
    template["spec"]["restartPolicy"] = "Never"
    manifest = {"metadata": {"name": "train"}, "spec": {"template": template}}

    def placed():
        pods = (each for each in site.admin.list(Pod) if not each.metadata.deletionTimestamp)
        return next((each for each in pods if each.spec.nodeName), None)

    with rig.controllers("job-controller"):
        job = site.admin.create(Job.from_dict(manifest)).metadata.uid
        victim = await until(placed)
        node, name = victim.spec.nodeName, victim.metadata.name
        rig.run_pod(name)
        await site.seated(node, 3)

        await site.inject(node, 3)
        fault = await site.first("name=NPU_FAULT")
        moved = await site.first("name=JOB_RESCHEDULED")
        assert (fault.job, fault.ranks, fault.owner) == (job, (0,), None)
        assert (moved.job, moved.attempt) == (job, fault.attempt)
        assert site.evicted() == {name}
        assert site.taints(node) == [OUR_TAINT]
        assert RESTART_NPU in await site.held(node)

        replacement = await until(placed)
        assert replacement.spec.nodeName != node
        assert (await site.seated(replacement.spec.nodeName, 3))[0].attempt != fault.attempt
        await site.first("name=RESET_REQUESTED")
        assert not await site.history("name=GROUP_DRAINED"), "its pod is still terminating"

        rig.remove_pod(name)
        await site.first("name=RESET_DONE")
        await site.released(node)
        assert placed().metadata.uid == replacement.metadata.uid

    def told():
        events = (each for each in site.admin.list(Event) if each.metadata.name[:6] == "ftbus-")
        return {(each.involvedObject.name, each.reason) for each in events}

    await until(lambda: told() == {(node, "NodeHeld"), (name, "Evicted"), (node, "NodeReleased")})
    assert len(await site.history("name=JOB_RESCHEDULED")) == 1

    async def over():
        found = await fetch_report(site.bus, Subject(job=job))
        return not found.incident.open and found

    explained = await until(over)
    assert [(each.node, each.job, each.ranks) for each in explained.faults] == [(node, job, (0,))]
    taken = {step.name: step for step in explained.timeline}
    for step, who in (
        ("NODE_HELD", "scheduler"),
        ("JOB_RESCHEDULED", "scheduler"),
        ("CHIPS_ALLOCATED", "scheduler"),
        ("RESET_ORDERED", "reset-controller"),
        ("RESET_DONE", "agent"),
    ):
        assert taken[step].by == who and taken[step].took_s >= 0
    cost, stopped_s = explained.chip_hours, taken["CHIPS_ALLOCATED"].after_s
    assert cost.jobs_stopped == pytest.approx(stopped_s / 3600, rel=1e-3)
    held_s = taken["RESET_DONE"].after_s - taken["RESET_REQUESTED"].after_s
    assert cost.out_of_service * 3600 >= 7 * held_s  # the eighth had its pod for a while
    assert (explained.why_not, explained.undo, explained.gaps) == ([], [], [])
    assert scheduler.stop() == 0
    assert "forbidden" not in scheduler.output and "Traceback" not in scheduler.output


async def test_only_the_pods_of_the_job_that_was_hit_are_evicted(site):
    await site.add_nodes("n1", "n2")
    site.add_pod("hit", "train", "n1", [3])
    site.add_pod("peer", "train", "n2", [3])
    site.add_pod("launcher", "train", "n2")
    site.add_pod("neighbour", "other", "n1", [4])
    site.add_pod("web", None, "n1")
    async with site.scheduler():
        await site.seated("n1", 3)
        await site.inject("n1", 3)
        await site.first("name=JOB_RESCHEDULED")
    assert site.evicted() == {"hit", "peer", "launcher"}
    assert site.taints("n2") == []


async def test_a_pod_group_that_the_cluster_cannot_have_stops_no_eviction(site):
    await site.add_nodes("n1")
    site.add_pod("hit", "train", "n1", [3], annotations={"scheduling.k8s.io/group-name": "train"})
    site.add_map("mindx-dl-deviceinfo-n1", {}, "kube-system", {"mx-consumer-cim": "true"})
    async with site.scheduler():
        await site.inject("n1", 3)
        await site.first("name=JOB_RESCHEDULED")
    assert site.evicted() == {"hit"}


async def test_chips_that_hami_names_by_die_id_are_found_in_the_inventory(site):
    await site.add_nodes("n1")
    chips = (await site.first("name=NPU_INVENTORY")).payload["chips"]
    for name, chip in (("hit", 3), ("sharer", 3), ("neighbour", 4)):
        die = chips[chip]["die_id"]
        hami = {
            "hami.io/Ascend310P-devices-allocated": f";{die},Ascend310P,3072,0:;",
            "huawei.com/Ascend310P": json.dumps([{"UUID": die, "temp": "vir01"}]),
        }
        manifest = pod(name, name, "n1", annotations=hami)
        manifest["spec"]["containers"][0]["resources"] = {"limits": {"huawei.com/Ascend310P": "1"}}
        site.admin.create(Pod.from_dict(manifest))
    async with site.scheduler():
        await site.seated("n1", 4)
        await site.inject("n1", 3)
        for job in ("hit", "sharer"):
            await site.first(f"name=JOB_RESCHEDULED,job={job}")
    assert site.evicted() == {"hit", "sharer"}


async def test_an_agent_that_kubernetes_knows_by_another_name_is_reported(site):
    site.rig.add_node("10.0.0.7")
    site.admin.create(Node.from_dict({"metadata": {"name": "control-plane"}}))
    await site.add_agents("worker7")
    async with site.scheduler():
        unknown = await site.first("name=SCHEDULER_WARNING,node=worker7")
        assert "has no node worker7" in unknown.payload["reason"]
        await site.inject("worker7", 3)
        assert (await site.first("name=OPERATOR_NEEDED")).node == "worker7"
        listed = await asyncio.to_thread(site.cluster.run, "node", "list")
        on_the_node = ("doctor", "--socket", site.cluster.socket("worker7"))
        doctor = await asyncio.to_thread(site.cluster.run, *on_the_node)
    reasons = [each.payload["reason"] for each in await site.history("name=SCHEDULER_WARNING")]
    assert any(each.endswith("nodes: 10.0.0.7") for each in reasons), "only the node with chips"
    assert "unmanaged" in listed.stdout
    assert doctor.returncode == 1 and "has no node worker7" in doctor.stdout
    assert "10.0.0.7" in doctor.stdout
    assert site.taints("10.0.0.7") == []


def allow_disruptions(site, count):
    status = {"observedGeneration": 1, "currentHealthy": 2, "desiredHealthy": 1, "expectedPods": 2}
    patch = {"status": status | {"disruptionsAllowed": count}}
    site.admin.patch(PodDisruptionBudget.Status, "train", patch, patch_type=PatchType.MERGE)


async def test_a_budget_is_honoured_and_the_replacement_is_spared_meanwhile(site):
    await site.add_nodes("n1", "n2")
    covered = {"labels": {"app": "train"}}
    site.add_pod("a-peer", "train", "n2", [0], **covered)
    site.add_pod("hit", "train", "n1", [3], **covered)
    spec = {"minAvailable": 1, "selector": {"matchLabels": covered["labels"]}}
    site.admin.create(PodDisruptionBudget.from_dict({"metadata": {"name": "train"}, "spec": spec}))
    allow_disruptions(site, 0)
    async with site.scheduler(stuck_s=1.0):
        await site.seated("n1", 3)
        await site.pods_have_aged()
        await site.inject("n1", 3)
        await site.first("name=OPERATOR_NEEDED")
        assert site.evicted() == set()
        why = (await fetch_report(site.bus, Subject(job="train"))).why_not[0]
        assert why.startswith("job train needs an operator") and "must move: 80E18005" in why

        allow_disruptions(site, 1)
        assert await until(site.evicted) == {"hit"}
        site.rig.remove_pod("hit")
        site.add_pod("hit", "train", "n2", [5], **covered)
        await site.seated("n2", 5)
    assert not await site.history("name=JOB_RESCHEDULED")

    async with site.scheduler():  # a standby finishes the move
        allow_disruptions(site, 2)
        await site.first("name=JOB_RESCHEDULED")
        await site.first("name=INCIDENT_CLOSED")
    assert site.evicted() == {"a-peer"}


async def test_an_eviction_never_reaches_a_later_pod_of_the_same_name(site):
    site.add_pod("worker-0", "train", "n1", [3])
    earlier = read_pod(site.admin.get(Pod, "worker-0"))
    site.rig.remove_pod("worker-0")
    actions = ApiActions(open_client(site.rig.kubeconfig_of_scheduler))
    await actions.evict([earlier], "it is already gone")
    site.add_pod("worker-0", "train", "n2", [3])
    with pytest.raises(BackendError, match="UID"):
        await actions.evict([earlier], "a fault")
    assert site.evicted() == set()


async def test_a_healthy_job_checkpoints_before_its_pods_are_evicted_for_a_reset(site):
    await site.add_nodes("n1")
    site.add_pod("worker", "train", "n1", [3])
    site.add_pod("launcher", "train", "n1")
    program = (
        "import ftbus, time\n"
        "with ftbus.guard(on_checkpoint=lambda: print('saved', flush=True)) as job:\n"
        "    while True: time.sleep(0.01); job.progress()"
    )
    in_the_pod = {"FTBUS_URL": site.cluster.node_url("n1"), "FTBUS_JOB": "train"}
    in_the_pod |= {"FTBUS_RANK": "0", "ASCEND_VISIBLE_DEVICES": "3"}
    rank = site.cluster.spawn(sys.executable, "-c", program, env=in_the_pod)
    async with site.scheduler(evacuation_s=3600):
        await site.first("name=RANK_BOUND")
        await site.request_reset("n1")
        moved = await site.first("name=JOB_RESCHEDULED")
        assert moved.payload["why"] == "evacuation" and "saved" in rank.output
        assert site.evicted() == {"worker", "launcher"}
        site.rig.remove_pod("worker")
        await site.first("name=GROUP_DRAINED")
        told = await fetch_report(site.bus, Subject(job="train"))
        assert [each.command for each in told.undo] == ["ftbus node hold n1"]
        assert "no next attempt of job train" in told.gaps[0]


async def test_cordons_taints_and_conditions_of_others_outlast_a_fault(site):
    theirs = {"key": "example.com/repair", "value": "fan", "effect": "NoSchedule"}
    condition = {"type": "FanBroken", "status": "True", "message": "ticket 7"}
    await site.add_nodes("before", "during")

    def by_hand(node):
        site.rig.kubectl("cordon", node)
        site.rig.kubectl("taint", "node", node, "example.com/repair=fan:NoSchedule")
        site.admin.patch(Node.Status, node, {"status": {"conditions": [condition]}})

    by_hand("before")
    async with site.scheduler():
        for node in ("before", "during"):
            await site.inject(node, 3)
            await site.held(node)
        by_hand("during")
        for node in ("before", "during"):
            probe = catalog.npu.ProbeFailure(device=5, reason="timed out")
            conditions = site.agents[node].conditions
            draft = catalog.npu.NPU_PROBE_FAILED.draft(probe, condition="probe/5")
            failed = conditions.publish(draft)
            await until(lambda at=node: "cannot be read" in site.conditions(at)["FtbusHeld"])
            conditions.publish(catalog.npu.NPU_PROBE_RESTORED.closing(failed, catalog.Note()))
            await site.clear(node, 3)
            await site.released(node)
    for node in ("before", "during"):
        spec = site.admin.get(Node, node).spec
        assert spec.unschedulable and [each.to_dict() for each in spec.taints] == [theirs]
        assert site.conditions(node) == {"Ready": None, "FanBroken": "ticket 7"}


async def test_a_taint_that_someone_removes_comes_back_while_the_fault_is_open(site):
    await site.add_nodes("n1")
    async with site.scheduler():
        await site.inject("n1", 3)
        await site.held("n1")
        site.rig.kubectl("taint", "node", "n1", "ftbus/held-")
        await until(lambda: site.taints("n1") == [OUR_TAINT])


def versions(site):
    objects = [*site.admin.list(Node), *site.admin.list(Pod), *site.admin.list(Event)]
    objects += site.admin.list(ConfigMap, namespace="*", labels={"mx-consumer-cim": "true"})
    return {each.metadata.name: each.metadata.resourceVersion for each in objects}


async def test_without_act_faults_name_the_job_and_nothing_is_written(site):
    await site.add_nodes("n1")
    site.add_pod("hit", "train", "n1", [2, 3], annotations={"hccl/rankIndex": "4"})
    before = versions(site)
    async with site.scheduler(act=False):
        await site.seated("n1", 3)
        await site.inject("n1", 3)
        await site.first("name=HOLD_PLANNED")
        await site.first("name=MOVE_PLANNED")
        await site.clear("n1", 3)
        await site.first("name=SCHEDULING_CLOSED")
    fault = await site.first("name=NPU_FAULT")
    assert (fault.job, fault.ranks) == ("train", (9,))
    assert versions(site) == before


async def test_only_confines_it_to_the_selected_nodes(site):
    await site.add_nodes("n1", "n2")
    site.add_pod("inside", "one", "n1", [3])
    site.add_pod("outside", "two", "n2", [3])
    async with site.scheduler(only=parse_selector("n1")):
        await site.seated("n2", 3)
        await site.inject("n2", 3)
        await site.first("name=MOVE_PLANNED,job=two")
        await site.inject("n1", 3)
        await site.first("name=JOB_RESCHEDULED,job=one")
    assert (site.evicted(), site.taints("n1"), site.taints("n2")) == ({"inside"}, [OUR_TAINT], [])


@pytest.mark.parametrize("pause", [catalog.bus.OPERATOR_PAUSE, catalog.bus.BREAKER_PAUSE])
async def test_no_healthy_job_is_evicted_during_a_pause(site, pause):
    await site.add_nodes("n1")
    site.add_pod("healthy", "train", "n1", [3])
    draft = catalog.bus.AUTOMATION_PAUSED.draft(catalog.bus.Pause(), condition=pause)
    paused = await site.bus.send(draft)
    async with site.scheduler(evacuation_s=0):
        await site.request_reset("n1")
        await site.held("n1")
        assert not await site.history("name=JOB_EVACUATE") and not site.evicted()
        await site.bus.send(catalog.bus.AUTOMATION_RESUMED.closing(paused, catalog.Note()))
        await site.first("name=JOB_RESCHEDULED")
    assert site.evicted() == {"healthy"}


async def test_an_informer_whose_watch_has_expired_lists_again(empty_rig, caplog):
    rig = empty_rig
    caplog.set_level(logging.INFO, "ftbus_agents")
    rig.add_node("old")
    informer = Informer(open_client(rig.kubeconfig_of_scheduler), Node, read_node, renew_s=0.2)

    async def names():
        with contextlib.suppress(BackendError):
            return set(dict(await informer.items()))

    async def shows_only_the_new_node():
        return await names() == {"new"}

    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(informer.run(lambda: None))
        assert await until(names) == {"old"}
        rig.admin.create(ConfigMap.from_dict({"metadata": {"name": "later"}}))
        rig.forget_history()
        await until(lambda: "the watch of nodes has expired" in caplog.text)
        rig.admin.delete(Node, "old")
        rig.add_node("new")
        await until(shows_only_the_new_node)
        running.cancel()


async def test_a_fault_while_the_api_server_is_down_is_acted_on_when_it_is_back(site):
    await site.add_nodes("n1")
    site.add_pod("hit", "train", "n1", [3])
    async with site.scheduler() as backend:
        await site.seated("n1", 3)
        site.rig.api_server.kill()
        try:
            await site.inject("n1", 3)
            assert (await site.first("name=NPU_FAULT")).job == "train"
            with pytest.raises(BackendError, match=r"cannot (list|watch)"):
                await backend.look()
        finally:
            site.rig.api_server.start()
            await asyncio.to_thread(site.rig.wait_until_ready)
        await site.first("name=JOB_RESCHEDULED")
        site.add_pod("later", "other", "n1", [6])
        await site.seated("n1", 6)
    assert site.evicted() == {"hit"}


@pytest.mark.parametrize(
    "request_",
    ["delete pods", "patch pods", "get secrets", "delete nodes", "update configmaps"],
)
def test_the_shipped_rights_allow_no_more(rig, request_):
    account = "--as=system:serviceaccount:ftbus:ftbus-scheduler"
    asked = ("auth", "can-i", *request_.split(), "-n", "kube-system", account)
    assert rig.kubectl(*asked, check=False).stdout.strip() == "no"


async def test_a_fault_of_a_node_moves_all_its_jobs_and_one_of_a_chip_only_that_chips(site):
    await site.add_nodes("n1", "n2")
    site.add_pod("hit", "train", "n1", [3])
    site.add_pod("peer", "train", "n2", [3])
    site.add_pod("no-chips", "etl", "n1")
    site.add_pod("neighbour", "other", "n1", [4])
    site.add_pod("elsewhere", "third", "n2", [4])
    async with site.scheduler(evacuation_s=0.1):
        await site.seated("n1", 3)
        link = await site.bus.send(node_fault("n1", "abort", component="link/3", device=3))
        assert (await site.first("name=JOB_RESCHEDULED")).payload["why"] == "fault"
        assert site.evicted() == {"hit", "peer"} and site.taints("n1") == [OUR_TAINT]

        disk = await site.bus.send(node_fault("n1", "drain"))
        for job in ("etl", "other"):
            moved = await site.first(f"name=JOB_RESCHEDULED,job={job}")
            assert moved.payload["reason"] == "io-error on disk/nvme0 of n1"
        assert site.evicted() == {"hit", "peer", "no-chips", "neighbour"}
        for fault in (link, disk):
            await site.bus.send(node_recovery(fault))
        await site.released("n1")


async def test_a_drain_evicts_where_a_silence_has_kept_a_fault_from_it(site):
    await site.add_nodes("n1")
    site.add_pod("worker", "train", "n1", [3])
    terminal = Terminal(site.cluster)

    def types(line):
        return asyncio.create_task(terminal.in_thread("says", *line.split()))

    async with site.scheduler(evacuation_s=0.1):
        await site.seated("n1", 3)
        await types("silence add n1 --code io-error --actions --for 1h --reason known")
        await site.bus.send(node_fault("n1", "drain"))
        draining = types("node drain n1 --wait --reason PDU")
        assert await site.held("n1") == "PDU"
        await until(lambda: site.evicted() == {"worker"})
        assert not draining.done(), "its containers are still there"
        site.rig.remove_pod("worker")
        assert "n1: drained" in await draining
        await types("node release n1 --drain")
        await site.released("n1")  # although the fault is still open
