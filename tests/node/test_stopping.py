"""An agent that is told to stop during a reset."""

import signal

import pytest

from tests.support.cluster import first, history
from tests.support.fake_dcmi import FakeDcmi
from tests.support.waiting import until

pytestmark = pytest.mark.cc

RESET = "dcmi_set_device_reset"
RESTART_NPU, SEPARATE = 0x80C98001, 0x80E18402


@pytest.fixture
def dcmi(cluster):
    with FakeDcmi(cluster.folder / "dcmi", "910") as dcmi:
        yield dcmi


async def stop_in_the_call(cluster, dcmi):
    cluster.broker()
    cluster.start("reset-controller", "--act", "--no-scheduler")
    agent = cluster.agent("n1", "--dcmi", dcmi.library, model=None)
    await cluster.ready("n1")
    dcmi.hang(RESET)
    dcmi.raise_fault(3, RESTART_NPU)
    await until(lambda: dcmi.calls(RESET))
    agent.send_signal(signal.SIGTERM)
    agent.wait_for("stopping once the reset has ended")
    return agent


async def test_it_watches_on_until_the_reset_has_ended_and_is_answered(cluster, dcmi):
    agent = await stop_in_the_call(cluster, dcmi)
    async with cluster.connect() as bus:
        dcmi.raise_fault(6, SEPARATE)
        await until(lambda: "device 6" in agent.output)
        dcmi.mend()
        await until(lambda: agent.popen.poll() is not None)
        assert (agent.popen.returncode, dcmi.loaded_by()) == (0, set())
        assert len(await history(bus, "name=RESET_DONE")) == 1


async def test_a_second_signal_stops_it_at_once_and_the_next_run_answers(cluster, dcmi):
    agent = await stop_in_the_call(cluster, dcmi)
    assert agent.stop() == 0
    dcmi.mend()
    await until(lambda: not dcmi.loaded_by())
    agent.start()
    async with cluster.connect() as bus:
        await first(bus, "name=RESET_DONE")
    assert len(dcmi.calls(RESET)) == 1
