import asyncio
import json
import signal
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from ftbus_agents.console.doctor import checks, results
from ftbus_agents.console.doctor.checks import run_checks
from ftbus_agents.console.doctor.host import HostSettings
from ftbus_agents.fleet.state import Fleet
from tests.console.rig import broker
from tests.repair.world import World
from tests.support.cluster import history
from tests.support.fake_dcmi import FakeDcmi


@pytest.fixture
def host(cluster):
    return HostSettings(cluster.url, None, "n1", cluster.socket("n1"), None, None, [cluster.folder])


async def checked(host, **changes):
    found = [each async for each in run_checks(replace(host, **changes))]
    assert all(each.remedy for each in found if each.result in ("failed", "warning"))
    return {each.check: each for each in found}


def failures(found):
    return {check for check, each in found.items() if each.result == "failed"}


async def test_a_host_with_no_driver_and_no_agent_is_well_and_nobody_is_paged(cluster, host):
    cluster.broker()
    found = await checked(host)
    assert not failures(found)
    assert [found[each].result for each in ("driver", "loop", "controllers")] == [
        "skipped",
        "ok",
        "warning",
    ]
    async with cluster.connect() as bus:
        (ping,) = await history(bus)
    assert (ping.space, ping.severity, ping.condition) == ("ftb.doctor.ftbus", "info", None)


def test_each_failure_says_how_to_mend_it_and_the_status_is_1(cluster):
    (cluster.folder / "faultCode.json").write_text("{")
    (cluster.folder / "key").write_text("{}")
    (cluster.folder / "ftbus.toml").write_text(f'[agent]\npolicy = "{cluster.folder}"\n')
    done = cluster.run(
        "doctor", "--json", "--socket", cluster.socket("n1"),
        "--dcmi", cluster.folder / "libdcmi.so", "--credentials", cluster.folder / "key",
        env={"FTBUS_CONFIG": str(cluster.folder / "ftbus.toml")},
    )  # fmt: skip
    failed = {c["check"]: c for c in json.loads(done.stdout)["checks"] if c["result"] == "failed"}
    assert (done.returncode, set(failed)) == (1, {"keys", "broker", "agent", "driver", "policy"})
    assert all(each["remedy"] for each in failed.values())
    assert "ftbus policy check" in failed["policy"]["remedy"]


@pytest.mark.cc
async def test_the_driver_is_loaded_only_where_no_agent_has_it(cluster, host, monkeypatch):
    cluster.broker()
    with FakeDcmi(cluster.folder / "dcmi", "910B") as dcmi:
        host = replace(host, dcmi=Path(dcmi.library))

        def loaders():
            return {call.pid for call in dcmi.calls() if call.name == "dcmi_init"}

        found = await checked(host)
        assert (found["driver"].detail, failures(found)) == (
            "libdcmi lists 8 chips (910B)",
            {"agent"},
        )
        dcmi.fail("dcmi_init", -8005)
        assert "dcmi_init" in (await checked(host))["driver"].detail
        dcmi.mend()

        agent = cluster.agent("n1", "--dcmi", dcmi.library, model=None)
        await cluster.ready("n1")
        before = loaders()
        assert (await checked(host))["driver"].detail == "the agent reads 8 chips (910B)"
        assert (await checked(host, socket=cluster.socket("other")))["agent"].result == "warning"
        agent.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(checks, "CONNECT_TIMEOUT_S", 0.05)
        assert "does not answer" in (await checked(host, node="other"))["agent"].detail
        assert loaders() == before
        assert not any("reset" in call.name for call in dcmi.calls())


async def test_no_command_puts_an_agent_off_the_bus_with_its_key(cluster, host):
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    cluster.broker("--listen", url)
    cluster.run("keys", "create", "--role", "agent", "--out", cluster.folder / "keys", "n1")
    (key,) = (cluster.folder / "keys").iterdir()
    async with cluster.agent_here("n1", url=url, credentials=key) as node:
        await cluster.ready("n1")
        found = await checked(host, url=url, credentials=key)
        assert not failures(found)
        assert found["loop"].result == found["agent"].result == "ok"
        status = await asyncio.to_thread(cluster.run, "status", "--url", url, "--credentials", key)
        assert (status.returncode, status.stderr) == (0, "")
        assert node.connection.up and not node.connection.failure
        key.chmod(0o644)
        assert failures(await checked(host, credentials=key)) == {"keys"}


@pytest.mark.parametrize("layout", ["[agent]\n{url}\n{key}", "{url}\n[agent]\n{key}"])
def test_it_goes_to_the_bus_as_the_agents_settings_would(cluster, layout):
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    cluster.broker("--listen", url)
    cluster.run("keys", "create", "--role", "agent", "--out", cluster.folder, "n1")
    settings, key = cluster.folder / "ftbus.toml", cluster.folder / "n1.key"
    settings.write_text(layout.format(url=f'url = "{url}"', key=f'credentials = "{key}"'))
    variables = {"FTBUS_CONFIG": str(settings), "FTBUS_URL": ""}
    done = cluster.run("doctor", "--json", "--socket", cluster.socket("n1"), env=variables)
    found = {each["check"]: each for each in json.loads(done.stdout)["checks"]}
    assert found["keys"]["result"] == "ok"
    assert found["broker"]["detail"] == f"{url} knows us as n1 (agent)"


@pytest.mark.parametrize(
    ("brokers", "result", "detail"),
    [(130, "ok", "within"), (90, "failed", "10 s ahead of"), (165, "failed", "5.0 s behind")],
)
def test_a_slow_answer_is_not_skew(brokers, result, detail):
    found = results.grade_clock(100, brokers, 160)
    assert found.result == result and detail in found.detail


def test_space_and_rights_are_graded():
    grades = [results.grade_free_space(Path("/x"), free).result for free in (2**20, 2**29, 2**31)]
    assert grades == ["failed", "warning", "ok"]
    assert results.grade_store(broker(disk_full=True)).result == "failed"
    assert results.grade_permissions("it", 1000, [Path("/dev/davinci0")]).result == "failed"
    assert [results.grade_permissions("it", uid).result for uid in (1000, 0)] == ["warning", "ok"]


def test_chips_that_the_agent_cannot_reset_are_a_warning():
    world = World()
    world.n1.cannot_reset = dict.fromkeys((2, 3), "it is a card")
    world.n1.restart()
    found = results.grade_permissions("it", 0, chips=world.n1.agent.health.chips)
    assert (found.result, found.detail) == ("warning", "no reset of chip 2-3: it is a card")


def test_a_chip_that_the_agent_cannot_read_is_a_failure():
    world = World()
    world.n1.unreadable.add(2)
    world.n1.poll()
    world.settle()
    found = results.grade_reported_chips(Fleet(world.bus.events).nodes["n1"])
    assert (found.result, found.detail) == ("failed", "chip 2 cannot be read: it hangs")
