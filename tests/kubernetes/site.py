"""A Kubernetes site: the rig, a bus, agents, and the scheduler under the rights that we ship."""

import contextlib
import time

from lightkube.resources.core_v1 import ConfigMap, Node, Pod

from ftbus import catalog
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings
from ftbus_agents.scheduler.driver import run_backend
from ftbus_agents.scheduler.kubernetes.api import open_client
from ftbus_agents.scheduler.kubernetes.backend import KubernetesBackend
from tests.scheduler.rig import in_background
from tests.support.cluster import first, history
from tests.support.kubernetes import running_kubernetes
from tests.support.needs import ROOT
from tests.support.waiting import until

RBAC = ROOT / "deploy/kubernetes"
OUR_TAINT = ("ftbus/held", None, "NoSchedule")

# Codes of the built-in policy.
RESTART_NPU = "80E18005"


@contextlib.contextmanager
def running_with_rights(folder, api_server=None):
    with running_kubernetes(folder, api_server) as rig:
        rig.kubectl("apply", "-f", RBAC / "rbac.yaml")
        rig.kubeconfig_of_scheduler = rig.kubeconfig_of("ftbus", "ftbus-scheduler")
        yield rig


def pod(name, job=None, node=None, chips=(), labels=None, annotations=None, env=None, **meta):
    """A pod's manifest, as the device plugin leaves it."""
    variables = ({"FTBUS_JOB": job} if job else {}) | (env or {})
    container = {
        "name": "main",
        "image": "train",
        "env": [
            {"name": key, "value" if isinstance(value, str) else "valueFrom": value}
            for key, value in variables.items()
        ],
        "resources": {"limits": {"huawei.com/Ascend910": str(len(chips))}},
    }
    real = {"huawei.com/AscendReal": ",".join(f"Ascend910-{chip}" for chip in chips)}
    metadata = {"name": name, "namespace": "default", "labels": labels or {}, **meta}
    metadata["annotations"] = (real if chips else {}) | (annotations or {})
    return {"metadata": metadata, "spec": {"nodeName": node, "containers": [container]}}


class Site:
    def __init__(self, rig, cluster, bus, stack):
        self.rig, self.admin, self.cluster, self.bus = rig, rig.admin, cluster, bus
        self._stack = stack
        self.agents = {}

    async def add_nodes(self, *names, **spec):
        for name in names:
            self.rig.add_node(name, **spec)
        await self.add_agents(*names)

    async def add_agents(self, *names, **settings):
        for name in names:
            agent = self.cluster.agent_here(name, **settings)
            self.agents[name] = await self._stack.enter_async_context(agent)
        await self.cluster.ready(*names)

    def add_pod(self, name, *arguments, **options):
        created = self.admin.create(Pod.from_dict(pod(name, *arguments, **options)))
        self.rig.run_pod(name)
        return created.metadata.uid

    def add_map(self, name, data, namespace="default", labels=None):
        metadata = {"name": name, "namespace": namespace, "labels": labels}
        return self.admin.create(ConfigMap.from_dict({"metadata": metadata, "data": data}))

    @contextlib.asynccontextmanager
    async def scheduler(self, mindcluster=None, **options):
        settings = SchedulerSettings(**{"act": True, **options})
        client = open_client(self.rig.kubeconfig_of_scheduler)
        async with self.cluster.connect(role="controller") as bus:
            backend = KubernetesBackend(client, settings, mindcluster)
            try:
                async with in_background(run_backend(bus, backend, settings)):
                    yield backend
            finally:
                await client.close()

    async def seated(self, node, device):
        return await until(lambda: self.agents[node].bindings.on(device))

    async def pods_have_aged(self):
        """A scheduler that takes over knows the ages of pods only to the second."""
        born = max(each.metadata.creationTimestamp for each in self.admin.list(Pod)).timestamp()
        await until(lambda: time.time() > born + 1)

    async def inject(self, node, device, code=RESTART_NPU, action="raise"):
        injection = catalog.npu.Injection(device=device, code=code, action=action)
        await self.bus.send(catalog.npu.NPU_INJECT.draft(injection, node=node))

    async def clear(self, node, device, code=RESTART_NPU):
        await self.inject(node, device, code, "clear")

    async def request_reset(self, node):
        """As the reset controller would, for a fault that hits no job."""
        request = catalog.resets.ResetRequest(devices=tuple(range(8)), faults=())
        draft = catalog.resets.RESET_REQUESTED.draft(request, node=node, condition="request/0")
        async with self.cluster.connect(role="controller") as bus, bus.lease("reset") as lease:
            await bus.send(draft, lease=lease)

    async def first(self, filter):
        return await first(self.bus, filter)

    async def history(self, filter):
        return await history(self.bus, filter)

    def taints(self, node):
        taints = self.admin.get(Node, node).spec.taints or ()
        return [(each.key, each.value, each.effect) for each in taints]

    def conditions(self, node):
        return {each.type: each.message for each in self.admin.get(Node, node).status.conditions}

    async def held(self, node):
        return await until(lambda: self.conditions(node).get("FtbusHeld"))

    async def released(self, node):
        await until(lambda: "FtbusHeld" not in self.conditions(node))
        assert OUR_TAINT not in self.taints(node)

    def evicted(self):
        pods = self.admin.list(Pod)
        return {each.metadata.name for each in pods if each.metadata.deletionTimestamp}
