"""A check that really fails, under real agents, ranks and controllers."""

import getpass
import shlex

from ftbus import catalog
from tests.formats.test_mixed_versions import bindings, names, submit, succeed
from tests.support.cluster import first, history

NODES = ("n1", "n2", "n3")
CHECK = """
[[check]]
name = "scratch"
command = ["sh", "-c", "test ! -e {broken} || exit 2"]
every = "1s"
impact = "drain"
"""


async def test_a_broken_check_drains_no_node_and_a_fatal_fault_moves_its_job(cluster):
    broken, health = cluster.folder / "broken", cluster.folder / "health.toml"
    health.write_text(CHECK.format(broken=broken))
    cluster.broker()
    cluster.start("scheduler")
    cluster.start("reset-controller", "--act")
    for node in NODES:
        cluster.agent(node, "--health", health, "--run-as", getpass.getuser())
    await cluster.ready(*NODES)
    async with cluster.connect() as bus:
        broken.touch()
        page = await first(bus, "name=OPERATOR_NEEDED")
        assert page.payload["reason"].startswith("check/scratch fails on many nodes at once")
        broken.unlink()
        await first(bus, "name=INCIDENT_CLOSED")
        assert await names(bus, "name=OPERATOR_NEEDED") == [page.name]
        assert len(await names(bus, "name=NODE_HELD")) < len(NODES)

        status = submit(cluster, "train", "--ranks", 2, "--chips", 8)
        victim, _ = await bindings(bus, 2)
        grade = ("--impact", "abort", "--remedy", "repair")
        succeed(cluster, "inject", victim.node, "disk/nvme0", "disk/io-error", *grade)
        page = await first(bus, f"name=OPERATOR_NEEDED,node={victim.node}")
        await first(bus, "name=JOB_RESCHEDULED")
        status.write_text("0")
        assert (await first(bus, "name=JOB_FINISHED")).payload["state"] == "succeeded"
        reports = await history(bus, f"name=RANKS_REPORTED,node={victim.node}")
        assert catalog.scheduling.RANKS_REPORTED.read(reports[-1]).statuses == {0: 75}

        succeed(cluster, *shlex.split(page.payload["remedy"].partition("run: ftbus ")[2]))
        await first(bus, f"name=INCIDENT_CLOSED,node={victim.node}")
