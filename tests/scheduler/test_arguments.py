"""A wrong argument to the scheduler's client is named at once, and costs the job nothing."""

import pytest

import ftbus
from ftbus_agents.scheduler import Client
from tests.scheduler.test_jobs import ME, scheduler
from tests.support.arguments import check_refusals
from tests.support.cluster import first
from tests.workload.rig import broker_here

ODD_TEXT = ["a\0b"]  # a label or a reason may hold anything


async def test_every_argument_of_the_client_and_its_job(cluster):
    async with (
        broker_here(cluster),
        cluster.agent_here("n1", run_as=ME),
        scheduler(cluster),
        cluster.connect() as bus,
    ):
        await first(bus, "name=QUEUES_CONFIGURED")
        client = Client(bus)
        with pytest.raises(ftbus.InvalidInput, match="bus must be a Bus"):
            Client(cluster.url)

        async def create_job(**given):
            async with client.create_job(**given):
                pass

        allowed = {"name": [], "queue": [], "partition": ODD_TEXT, "priority": [7, -1]}
        await check_refusals(create_job, {"name": "j"}, allowed | {"coordinator": [None]})
        await check_refusals(client.kill, {}, {"name": []})
        await check_refusals(client.containers, {}, {"job": []})
        await check_refusals(client.jobs, {}, {"finished": [None]})
        async with client.create_job("j") as job:
            allowed = dict.fromkeys(["count", "chips", "cores", "memory_mb"], (7,))
            allowed |= dict.fromkeys(["hosts", "racks", "avoid", "strict"], ())
            allowed |= {"labels": [None], "weights": [None], "spread": [None, *ODD_TEXT]}
            await check_refusals(job.allocate, {"count": 1}, allowed | {"priority": [None, 7, -1]})
            granted = await job.allocate(1)
            allowed = {"containers": [], "command": [None], "folder": [], "environment": [None]}
            await check_refusals(
                job.activate, {"containers": granted, "command": ["true"]}, allowed
            )
            await check_refusals(job.release, {}, {"containers": []})
            allowed = {
                "count": [7, -1, 10**400],
                "spread": [*ODD_TEXT, "\udcff"],
                "weights": [None],
            }
            await check_refusals(job.surplus, {"count": 1, "spread": "rack"}, allowed)
            await check_refusals(job.finish, {}, {"state": [], "reason": ODD_TEXT})
            assert job.healthy and job.containers == granted
