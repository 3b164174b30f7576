"""Real brokers, agents, controllers, commands and BMCs. Only the machines are simulated."""

import asyncio
import getpass
import json
import os
import shlex
import sys

import pytest

from ftbus.workload.processes import look_up
from tests.support.bmc import RESET, IpmiSim, RedfishServer
from tests.support.cluster import first, history
from tests.support.waiting import until

QUICK = ("--cool-down", "0", "--retry", "0.2", "--lease-ttl", "2")
STEPS = "name=RESET_FAILED|REPAIR_ORDERED|POWER_CYCLE_STARTED|REPAIR_DONE|REPAIR_FAILED"


def health_file(cluster, **remedies):
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in remedies.items())
    (path := cluster.folder / "health.toml").write_text("[remedies]\n" + "".join(lines))
    return path


async def node(cluster, *flags):
    agent = cluster.agent("n1", "--poll", "0.2", *flags)
    await cluster.ready("n1")
    cluster.hardware("n1").set_boot_time(0.1)
    cluster.hardware("n1").set_reboot_time(0.1)
    return agent


def start_controller(cluster, *flags):
    controller = cluster.start("reset-controller", "--act", *QUICK, *flags)
    controller.wait_for("holding the lease")
    return controller


async def run(cluster, line):
    return await asyncio.to_thread(cluster.run, *shlex.split(line))


async def steps(bus):
    return [(each.name, each.payload.get("remedy")) for each in await history(bus, STEPS)]


async def test_a_fault_that_outlives_its_reset_is_rebooted_away_and_the_job_runs_again(cluster):
    ran = cluster.folder / "ran"
    note = ["sh", "-c", f"echo $0 $BURN_IN_DEVICES >>{ran}"]
    file = health_file(cluster, reboot=[*note, "reboot"], burn_in=[[*note, "burn-in"]])
    cluster.broker()
    cluster.start("scheduler")
    await node(cluster, "--health", file, "--run-as", getpass.getuser())
    start_controller(cluster, "--remedies", "reset,reboot", "--budget", "1")
    async with cluster.connect() as bus:
        job = f"echo job >>{ran}; exec sleep 600"
        await run(cluster, f"job submit --name llama --chdir / -- sh -c '{job}'")
        await until(ran.exists)
        assert (await run(cluster, "inject n1 0 80C98001 --survives reset")).returncode == 0
        await until(lambda: ran.read_text().count("job") == 2)
        assert ran.read_text() == "job\nreboot\nburn-in 0,1,2,3,4,5,6,7\njob\n"
        assert await steps(bus) == [
            ("RESET_FAILED", None),
            *[("REPAIR_ORDERED", "reboot"), ("REPAIR_DONE", "reboot")],
            *[("REPAIR_ORDERED", "burn-in"), ("REPAIR_DONE", "burn-in")],
        ]
        order, done = await first(bus, "name=REPAIR_ORDERED"), await first(bus, "name=REPAIR_DONE")
        assert order.payload["boot_id"] != done.payload["boot_id"]
        assert not await history(bus, "name=OPERATOR_NEEDED")

        told = (await run(cluster, f"explain --event {order.seq}")).stdout
        steps_told = ("NPU_FAULT", "outlived its resets", "REPAIR_DONE", "burn in the node")
        assert all(each in " ".join(told.split()) for each in steps_told), told

        # A reboot by hand takes the node's processes with it.
        rank = (await history(bus, "name=RANK_BOUND"))[-1].payload["pid"]
        assert "has rebooted" in (await run(cluster, "inject n1 --reboot")).stdout
        assert not look_up(rank)


async def test_an_operators_commands_say_what_came_of_them(cluster):
    cluster.broker()
    script = cluster.folder / "stress.sh"
    script.write_text("seq 5000; printf 'HBM \\033[2Jerror\\n'; exit 3")
    file = health_file(
        cluster, reboot=["sh", "-c", "echo denied; exit 1"], burn_in=[["sh", str(script)]]
    )
    agent = await node(cluster, "--health", file)
    done = await run(cluster, "node test n1")
    assert done.returncode == 1 and "no reset controller is running" in done.stderr

    start_controller(cluster, "--no-scheduler")
    done = await run(cluster, "node reboot n1")
    assert done.returncode == 1 and "--remedies does not name reboot" in done.stderr
    done = await run(cluster, "node reset n1 --chip 3 --wait --json")
    assert [each["state"] for each in json.loads(done.stdout)] == ["done"]
    assert cluster.hardware("n1").chip(3).resets == 1

    done = await run(cluster, "node test n1 --wait")
    assert done.returncode == 1 and "sh exited with 3" in done.stderr
    assert "| 5000\n" in done.stdout and "| 1\n" not in done.stdout and "\x1b" not in done.stdout
    async with cluster.connect() as bus:
        page = await first(bus, "name=OPERATOR_NEEDED")
        assert page.payload["reason"].endswith("error")
        assert "its burn-in failed" in (await run(cluster, "node list")).stdout

        # Its own process on a chip is no job, and the fault that it provokes fails it.
        chip, pid = cluster.hardware("n1").device_file(2), cluster.folder / "pid"
        script.write_text(f"exec 3<{chip}; echo $$ >{pid}; FTBUS_JOB=x exec sleep 600")
        assert (await run(cluster, "node test n1")).returncode == 0
        await until(lambda: pid.exists() and pid.read_text())
        cluster.hardware("n1").raise_fault(2, 0x80C98001)
        assert (await first(bus, "name=NPU_FAULT")).job is None
        await until(lambda: "brought out 80C98001" in agent.output)
        assert not look_up(int(pid.read_text()))
        await until(lambda: cluster.hardware("n1").chip(2).resets == 2)

        pid.unlink()
        assert (await run(cluster, "node test n1")).returncode == 0
        await until(lambda: pid.exists() and pid.read_text())
        assert (await run(cluster, "node test n1 --cancel")).returncode == 0
        await until(lambda: not look_up(int(pid.read_text())))

        # A new card is burnt in unasked, and one that passes ends the hold and the page.
        script.write_text("true")
        assert "is swapped" in (await run(cluster, "inject n1 2 --swap")).stdout
        await first(bus, "name=INCIDENT_CLOSED,node=n1")
        assert (await history(bus, "name=REPAIR_DONE"))[-1].payload["remedy"] == "burn-in"


async def test_no_restart_or_wiped_spool_runs_the_reboot_command_twice(cluster):
    ran = cluster.folder / "ran"
    cluster.broker()
    agent = await node(
        cluster, "--health", health_file(cluster, reboot=["sh", "-c", f"echo >>{ran}"])
    )
    agent.wait_for("simulated, but a reboot would really run sh")
    cluster.hardware("n1").set_next_reboot("is-ignored")
    controller = start_controller(cluster, "--no-scheduler", "--remedies", "reboot")
    await run(cluster, "inject n1 nic/eth0 nic/hung --impact drain --remedy reboot")
    await until(lambda: cluster.hardware("n1").machine().next_reboot == "works")
    status = json.loads((await run(cluster, "status --json")).stdout)
    assert status["nodes"] == {"rebooting": 1} and len(status["repairs"]) == 2
    assert agent.stop() == 0  # at once, or it would hold up the shutdown
    controller.kill()
    for each in (cluster.folder / "n1").glob("spool*"):
        each.unlink()
    agent.start().wait_for("has 8 chips")
    controller.start().wait_for("holding the lease")
    cluster.hardware("n1").reboot()  # the one that was asked for, at last
    async with cluster.connect() as bus:
        await first(bus, "name=REPAIR_DONE")
        assert await steps(bus) == [("REPAIR_ORDERED", "reboot"), ("REPAIR_DONE", "reboot")]
    assert ran.read_text() == "\n"


def bmc_flags(cluster, bmc):
    (path := cluster.folder / "bmcs.toml").write_text(f'[[bmcs]]\nnodes = "n1"\n{bmc.toml()}')
    return "--remedies", "reset,reboot,power-cycle", "--bmcs", path


@pytest.mark.ipmi
async def test_a_node_that_hangs_in_its_reboot_is_power_cycled_through_its_bmc(cluster):
    cluster.broker("--client-timeout", "3s")
    cluster.start("scheduler")
    await node(cluster)
    program = (
        "import pathlib; from ftbus_agents.npu.driver.simulator import SimulatedHardware as H;"
        f" H(pathlib.Path({str(cluster.hardware('n1').folder)!r})).power_cycle()"
    )
    with IpmiSim(
        cluster.folder / "bmc", on_power_on=shlex.join([sys.executable, "-c", program])
    ) as bmc:
        cluster.environment["PATH"] = os.environ["PATH"]
        start_controller(cluster, *bmc_flags(cluster, bmc), "--reboot-timeout", "8")
        await run(cluster, "inject n1 --next-reboot hangs")
        await run(
            cluster, "inject n1 nic/eth0 nic/hung --impact drain --remedy reboot --survives reboot"
        )
        async with cluster.connect() as bus:
            await first(bus, "name=REPAIR_FAILED")
            await first(bus, "name=NODE_RECOVERED")
            assert (await steps(bus))[:4] == [
                *[("REPAIR_ORDERED", "reboot"), ("REPAIR_FAILED", "reboot")],
                *[("REPAIR_ORDERED", "power-cycle"), ("POWER_CYCLE_STARTED", "power-cycle")],
            ]
            everything = json.dumps([each.payload for each in await history(bus)])
        assert bmc.power_calls() == ["power 0", "power 1"]
        assert bmc.table["ipmi"] not in everything


async def test_a_fault_that_outlives_a_reboot_gets_one_call_to_redfish(cluster):
    cluster.broker()
    await node(cluster)
    with RedfishServer(cluster.folder / "bmc") as bmc:
        start_controller(cluster, "--no-scheduler", *bmc_flags(cluster, bmc))
        await run(
            cluster, "inject n1 nic/eth0 nic/hung --impact drain --remedy reboot --survives reboot"
        )
        await until(lambda: bmc.sent("POST", RESET))
        cluster.hardware("n1").power_cycle()
        async with cluster.connect() as bus:
            assert (await first(bus, "name=REPAIR_DONE")).payload["remedy"] == "power-cycle"
            failed = await first(bus, "name=REPAIR_FAILED")
        assert failed.payload["reason"] == "the node has booted, but still has nic/hung on nic/eth0"
        assert len(bmc.sent("POST", RESET)) == 1
