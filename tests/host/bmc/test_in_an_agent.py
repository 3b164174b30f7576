"""Both sources in a whole agent, with a real broker, ipmitool and driver worker."""

import os

import pytest

from tests.support.bmc import CHASSIS, PASSWORD, IpmiSim, ref
from tests.support.cluster import history
from tests.support.waiting import until


@pytest.mark.ipmi
async def test_faults_of_the_bmc_and_the_links_reach_the_bus(
    cluster, server, tmp_path, monkeypatch
):
    fan = {"Name": "Fan 2", "Status": {"State": "Enabled", "Health": "OK"}}
    server.resources |= {CHASSIS: {"Thermal": ref("/thermal")}, "/thermal": {"Fans": [fan]}}
    (tmp_path / "hccn_tool").write_text(f"""#!/bin/sh
cd '{tmp_path}'
if [ -e unplugged$2 ]; then echo "link status: DOWN"; else echo "link status: UP"; touch up$2; fi
""")
    (tmp_path / "hccn_tool").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    cluster.broker()
    with IpmiSim(tmp_path / "ipmi") as bmc:
        # The node is called 1, so 127.0.0.{node} is the simulator's address.
        (tmp_path / "health.toml").write_text(f"""sources = ["bmc", "links"]
[links]
every = "0.1s"
[bmc]
every = "0.1s"
redfish = "{server.table["redfish"]}"
{bmc.toml().replace("127.0.0.1", "127.0.0.{node}")}""")
        async with (
            cluster.connect() as bus,
            bus.watch("name=NODE_FAULT") as watch,
            cluster.agent_here("1", health=tmp_path / "health.toml") as agent,
        ):

            def faults():
                return {(e.payload["code"], e.payload.get("device")) for e in watch.open.values()}

            await until(lambda: agent.host.has_looked and (tmp_path / "up3").exists())
            bmc.log(0x04, 0x32, 2, event_type=1)
            (tmp_path / "unplugged3").touch()
            await until(lambda: faults() == {("bmc/failed/fan", None), ("link/down", 3)})
            fan["Status"]["Health"] = "Critical"
            bmc.log(0x08, 0x51, 1)
            await until(lambda: len(faults()) == 3)
            fan["Status"]["Health"] = "OK"
            bmc.log(0x04, 0x32, 2, event_type=1, asserted=False)
            agent.chips.monitor.inject(3, 0x81078603)
            await until(lambda: faults() == {("bmc/failed/power", None)})
            events = await history(bus, "node=1")
            assert "SOURCE_FAILED" not in [event.name for event in events]
            assert PASSWORD not in repr(events)
    await until(lambda: not server.tokens)
