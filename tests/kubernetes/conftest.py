import contextlib

import pytest
from lightkube.resources.core_v1 import Pod
from lightkube.types import PatchType

from tests.kubernetes.site import Site, running_with_rights


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    with running_with_rights(tmp_path_factory.mktemp("kubernetes")) as rig:
        yield rig


@pytest.fixture
def empty_rig(rig):
    yield rig
    for pod in rig.admin.list(Pod):  # the Job controller is no longer there to let go of them
        patch = {"metadata": {"finalizers": None}}
        rig.admin.patch(Pod, pod.metadata.name, patch, patch_type=PatchType.MERGE)
    kinds = "jobs,poddisruptionbudgets,pods,configmaps,events,nodes"
    rig.kubectl("delete", kinds, "--all", "--force", "--grace-period=0", "--wait=false")
    rig.kubectl("delete", "configmaps", "-n", "kube-system", "-l", "mx-consumer-cim")


@pytest.fixture
async def site(empty_rig, cluster):
    cluster.broker()
    async with contextlib.AsyncExitStack() as stack:
        yield Site(empty_rig, cluster, await stack.enter_async_context(cluster.connect()), stack)
