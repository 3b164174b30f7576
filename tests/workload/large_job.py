"""A job of thousands of ranks in a few processes, and a count of what it costs the broker.

The broker, the agents' side of the node sockets, and the ranks' sessions, machines and protocols
are the real ones, on real sockets. The nodes have no driver, and the ranks have no program.
"""

import asyncio
import contextlib
import gc
import math
import resource
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from ftbus.events.catalog import ranks, recovery
from ftbus.wire import messages
from ftbus.wire.frames import unpack_frame
from ftbus.workload import machine
from ftbus.workload.driver import RankDriver
from ftbus.workload.identity import Identity
from ftbus.workload.launch import Options, RecoverySettings
from ftbus.workload.restart import supervisor
from ftbus_agents.node.daemon import NodeAgent
from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.npu.driver.config import SimulatedChips
from tests.support.waiting import until

JOB = "large"
_CHATTER = {"ping", "sync", "bye"}  # these go with connections, and not with what a job does
_TIME_LIMITS = (
    "ftbus.workload.hangs._QUIET_S",
    "ftbus.workload.hangs._VERDICT_S",
    "ftbus.workload.peers._ONE_REPORT_S",
    "ftbus.workload.restart.coordinator._LEASE_S",
    "ftbus.workload.restart.coordinator._PROMPT_IN_LARGE_JOB_S",
    "ftbus.workload.restart.machine._CLAIM_S",
    "ftbus.workload.session._HURRY_S",
    "ftbus_agents.node.socket._PING_S",
)


def raise_file_limit():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


@contextlib.contextmanager
def patience():
    """Lengthen the time limits. Thousands of ranks share one loop, whose turn may take seconds."""
    with contextlib.ExitStack() as stack:
        for name in _TIME_LIMITS:
            stack.enter_context(mock.patch(name, 100))
        gc.disable()  # collecting so many ranks' objects again and again would take half the time
        stack.callback(gc.enable)
        yield


class BusWork:
    """Counts a broker's `requests` by tag, the events `stored` by name, and `deliveries`."""

    def __init__(self, broker):
        self.reset()
        receive, take_outgoing, deliver = (
            broker.receive,
            broker.take_outgoing,
            broker.delivery.deliver,
        )

        def receive_and_count(peer, frame):
            self.requests.update(it.tag for it in unpack_frame(frame) if it.tag not in _CHATTER)
            receive(peer, frame)

        def take_and_count():
            outgoing = take_outgoing()
            for message in (each for queued in outgoing.values() for each in queued):
                if isinstance(message, messages.EventBatch | messages.ChangeBatch):
                    self.deliveries += len(message.events)
            return outgoing

        def deliver_and_count(appended):
            for stored, _ in appended:
                self.stored[stored.event.name] += 1
                self.ranks_named[stored.event.name] += len(stored.event.ranks)
            deliver(appended)

        broker.receive, broker.take_outgoing = receive_and_count, take_and_count
        broker.delivery.deliver = deliver_and_count

    def reset(self):
        self.deliveries = 0
        self.requests, self.stored, self.ranks_named = Counter(), Counter(), Counter()


@contextlib.asynccontextmanager
async def nodes_without_chips(cluster, names):
    async with contextlib.AsyncExitStack() as stack:
        nodes, tasks = [], []
        for name in names:
            chips = SimulatedChips("910B", cluster.folder / name / "chips", name)
            places = cluster.folder / name, cluster.socket(name), cluster.url
            nodes.append(
                await stack.enter_async_context(NodeAgent.open(AgentSettings(name, chips, *places)))
            )
            await stack.enter_async_context(nodes[-1].connection.running())
            tasks += [
                asyncio.create_task(part.run()) for part in (nodes[-1].ranks, nodes[-1].socket)
            ]
            await nodes[-1].connection.wait_up(None)
        try:
            yield nodes
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


class _NoProcess:
    """Stands in for a wrapper's link to its program, and for what starts that program."""

    has_store = False

    def __init__(self, *_):
        pass

    def read(self):
        pass

    disconnect = drop_memory = read

    async def start(self, *_, **__):
        return True

    end = preload = wait_preloaded = start


class Rank(RankDriver):
    """A rank at step 7, which saves at once when it is asked to. It ends with a `status`."""

    is_wrapper = True

    def __init__(self, cluster, node, attempt, rank, size, recovers=False):
        identity = Identity(JOB, attempt, rank, size, (0,), attempt_is_unique=True, scheduled=True)
        super().__init__(identity, Options(cluster.node_url(node)), can_checkpoint=True)
        self._above.close()  # there is no wrapper above, and the process is short of files
        self.session.say = lambda _: None
        # A rank takes the bus's clock from a message, which may be seconds late in so busy a loop.
        began = time.time()
        self.session.began_at = lambda: began
        self.status, self.is_suspended, self.heard = None, False, Counter()
        self.session.listeners.append(lambda event: self.heard.update([event.name]))
        self.recovery = self._supervise(cluster) if recovers else None

    def _supervise(self, cluster):
        command = SimpleNamespace(
            servers=True, recovery_socket=True, variables={}, identity=self.session.identity,
            progress=cluster.folder / "no-progress",
        )  # fmt: skip
        hooks = supervisor.WrapperHooks(self._feed, lambda: None, lambda _: None)
        self.session.followed += supervisor.FOLLOWED
        self.session.recovers = "restart"
        with mock.patch.multiple(supervisor, ProgramLink=_NoProcess, ProcessStarter=_NoProcess):
            return supervisor.RecoverySupervisor(self.session, command, RecoverySettings(), hooks)

    async def run(self):
        try:
            await self._open()
            ending = await self._wait_for_end()
            await self.session.leave("it has ended")
            self.status = ending.status
        finally:
            await self.session.close()

    def time_out(self):
        self.session.spawn(self._hangs._get_verdict(60))

    def report_error(self):
        note = ranks.Note(reason="connection reset by peer")
        self.session.publish_with_peers(ranks.FTB_MPI_PROCS_COMM_ERROR, note)

    def crash(self):
        exited = machine.ProgramExited(1, "exit status 1")
        self.recovery.on_exit(exited, False) if self.recovery else self._feed(exited)

    @property
    def has_recovered(self):
        return bool(self.heard[recovery.JOB_RECOVERED.name])

    def _act_on_program(self, effect):
        if isinstance(effect, machine.RequestCheckpoint):
            self.session.spawn(self._save(effect.order))

    async def _save(self, order):
        step = await self._peers.agree_on_step(order.id, 8)
        self._feed(machine.Checkpointed(order, True, f"saved step {step}"))

    def _can_consult(self):
        return False

    async def _is_handled(self, _):
        return False

    def step_mark(self):
        return 7

    def suspended_at(self):
        return math.inf if self.is_suspended else -math.inf

    def pulse(self, idle_s):
        return ranks.Pulse(idle_s=idle_s, step=7, stack=("train.py:12 in step",), waiting=True)


@contextlib.asynccontextmanager
async def running(ranks_):
    """Start the ranks, a few at a time, and give them once all are bound."""
    tasks = []
    try:
        for at in range(0, len(ranks_), 128):
            some = ranks_[at : at + 128]
            tasks += [asyncio.create_task(rank.run()) for rank in some]
            await until(lambda: all(rank.session.bound for rank in some))  # noqa: B023
        yield ranks_
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def sharing(nodes):
    """Count the ranks' subscriptions that their agents serve. Each rank has two."""
    upstreams = (each for node in nodes for each in node.relay.shared._upstreams.values())
    return sum(len(each.readers) for each in upstreams)
