"""Copies of a controller that were not started alike."""

import signal

from tests.repair.world import RESTART
from tests.support.cluster import first

QUICK = ("reset-controller", "--no-scheduler", "--lease-ttl", "2")


async def test_an_acting_copy_takes_over_from_an_observer_which_returns_after_it(cluster):
    cluster.broker()
    observer = cluster.start(*QUICK)
    async with cluster.agent_here("n1"), cluster.connect() as bus:
        await cluster.ready("n1")
        cluster.hardware("n1").raise_fault(3, RESTART)
        await first(bus, "name=RESET_PLANNED")
        actor = cluster.start(*QUICK, "--act")
        await first(bus, "name=RESET_DONE")
    observer.wait_for("another reset-controller has --act")
    assert actor.stop() == 0
    observer.wait_for("(?s)has --act.*holding the lease")
    assert observer.stop() == 0


def test_a_copy_that_would_act_elsewhere_exits_and_one_alike_stands_by(cluster):
    cluster.broker()
    leader = cluster.start(*QUICK, "--act", "--only", "n1,n2")
    leader.wait_for("holding the lease")
    alike = cluster.start(*QUICK, "--act", "--only", "n2,n1")
    alike.wait_for("waiting for the turn")
    other = cluster.run(*QUICK, "--act", "--only", "rack=r8")
    assert (other.returncode, "different --only" in other.stderr) == (2, True)
    leader.stop(signal.SIGKILL)
    alike.wait_for("holding the lease")
