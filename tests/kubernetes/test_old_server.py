"""The back end against Kubernetes 1.21, the last version that refuses an Eviction of policy/v1."""

import pytest
from lightkube.resources.core_v1 import Event

from tests.kubernetes.site import OUR_TAINT, RBAC, running_with_rights
from tests.support.needs import ROOT, absent
from tests.support.waiting import until

pytestmark = [pytest.mark.kubernetes, pytest.mark.xdist_group("old-kubernetes")]

API_SERVER = ROOT / ".tools/environments/kubernetes-1.21/bin/kube-apiserver"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    if not API_SERVER.exists():
        absent("kube-apiserver 1.21 is not installed")
    with running_with_rights(tmp_path_factory.mktemp("kubernetes"), API_SERVER) as rig:
        assert '"minor": "21' in rig.kubectl("get", "--raw", "/version").stdout
        yield rig


async def test_a_node_is_held_its_job_evicted_and_the_node_released(site):
    await site.add_nodes("n1")
    site.add_pod("hit", "train", "n1", [3])
    site.add_pod("neighbour", "other", "n1", [4])
    async with site.scheduler():
        await site.seated("n1", 3)
        await site.inject("n1", 3)
        await site.first("name=JOB_RESCHEDULED")
        assert (site.evicted(), site.taints("n1")) == ({"hit"}, [OUR_TAINT])
        await site.clear("n1", 3)
        await site.released("n1")
        told = {"NodeHeld", "Evicted", "NodeReleased"}
        await until(lambda: {each.reason for each in site.admin.list(Event)} == told)


def test_the_manifests_are_accepted(rig):
    rig.kubectl("apply", "--dry-run=server", "-k", RBAC)
