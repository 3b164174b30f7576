import ftbus
from tests.support.cluster import first


async def test_an_injected_fault_is_graded_published_and_recovered(cluster):
    cluster.broker()
    agent = cluster.agent("n1")
    await cluster.ready("n1")
    async with ftbus.connect(cluster.node_url("n1")) as local, cluster.connect() as bus:
        assert cluster.run("inject", "n1", "3", "0x80e18005").returncode == 0
        fault = await first(local, "name=NPU_FAULT")
        assert (fault.node, fault.severity, fault.job) == ("n1", "fatal", None)
        assert (
            fault.payload.items()
            >= {"device": 3, "code": "80E18005", "level": "RestartNPU"}.items()
        )
        assert cluster.run("inject", "n1", "3", "80E18005", "--clear").returncode == 0
        recovery = await first(bus, "name=NPU_RECOVERED")
        assert (recovery.key, recovery.closes, recovery.cause) == (fault.key, True, fault.id)
        assert (await local.publish("site.app.main", "HELLO")).role == "local"
    assert agent.stop() == 0
