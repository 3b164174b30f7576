"""The file of `--bmcs`, and the flags that go with it. And what a BMC that is gone leads to."""

import pytest

from ftbus import InvalidInput, catalog
from ftbus_agents.repair.bmcs import read_bmcs
from ftbus_agents.repair.power import PowerCycler
from tests.support.bmc import RedfishServer
from tests.support.cluster import first

ACCOUNT = 'user = "ftbus"\npassword_file = "password"\n'


def read(folder, *tables):
    (folder / "password").write_text("secret\n")
    (folder / "bmcs.toml").write_text("".join(f"[[bmcs]]\n{each}\n{ACCOUNT}" for each in tables))
    return read_bmcs(folder / "bmcs.toml")


def test_each_node_gets_its_own_address(tmp_path):
    bmcs = read(
        tmp_path,
        'nodes = "n[1-2]"\nredfish = "https://{node}-bmc.invalid"',
        'nodes = "n3"\nipmi = "lanplus://odd-one.invalid"',
    )
    assert [each.redfish or each.ipmi for each in bmcs.values()] == [
        "https://n1-bmc.invalid",
        "https://n2-bmc.invalid",
        "lanplus://odd-one.invalid",
    ]


@pytest.mark.parametrize(
    ("tables", "error"),
    [
        (['nodes = "n1"'], "line 1: .*give redfish"),  # in band is the controller's own host
        (
            ['nodes = "n[1-2]"\nredfish = "https://bmc.invalid"'],
            "n1 and n2 would have the same BMC",
        ),
        (
            [
                f'nodes = "n{n}"\nipmi = "lanplus://{at}"'
                for n, at in enumerate(["a.invalid", "A.invalid:623"])
            ],
            "line 6: .*the same BMC",
        ),
        (['nodes = "n1"\nredfish = "https://{node}.invalid"'] * 2, "n1 is named twice"),
        (['nodes = "a/b"\nredfish = "https://{node}.invalid"'], "cannot be part of"),
        (['nodes = "n[1-"\nredfish = "https://{node}.invalid"'], "line 1"),
        (['node = "n1"\nredfish = "https://{node}.invalid"'], "line 2: .*did you mean nodes"),
        ([], "missing"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, tables, error):
    with pytest.raises(InvalidInput, match=error):
        read(tmp_path, *tables)


@pytest.mark.parametrize(
    ("remedies", "error"), [("reset,power-cycle", "--bmcs must say"), ("restart", "is not one of")]
)
def test_bad_remedies_are_refused(cluster, remedies, error):
    done = cluster.run("reset-controller", "--remedies", remedies)
    assert done.returncode == 2 and error in done.stderr


async def test_a_bmc_that_cannot_be_reached_fails_the_order_at_once(cluster):
    with RedfishServer(cluster.folder / "bmc") as gone:
        settings = gone.settings
    cluster.broker()
    progress = catalog.repairs.RepairProgress(order="7", remedy="power-cycle")
    draft = catalog.repairs.POWER_CYCLE_STARTED.draft(progress, node="n1", condition="power/7")
    async with cluster.connect(role="controller") as bus:
        cycler = PowerCycler(bus, {"n1": settings}, start_within_s=600)
        cycler.stored(await bus.send(draft))
        failure = (await first(bus, "name=REPAIR_FAILED")).payload
    assert failure["order"] == "7" and failure["reason"].startswith("its BMC did nothing")
