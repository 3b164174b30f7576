"""A fleet's agents on a cluster: what each costs the brokers, and what a broker's death costs.

Three brokers run on three NATS servers. Each agent is the real client over TCP, with a CURVE key
of its own in the agent's role. It pings, watches its node, has an agent's two subscriptions, and
publishes an inventory of 8 chips. It has no driver and no spool, so thousands share a process.
Each names the brokers in one of the six orders, as docs/cluster.md advises.

Every broker holds every node's key and inventory, but only its own connections. The two costs are
told apart by what the survivors grow when they take over the killed broker's agents.
Bytes are TCP payload by the kernel's count, on the brokers' side. The killed broker is then started
again, and ranks are bound on nodes that have no agent here. The last lines are no measurements, but
sums from these costs for 65,536 nodes with a rank on each chip.

BENCH_AGENTS sets the number of agents, whose own clients use more of the machine than the brokers
do. The line "all processes together" says how many more the machine would hold.
"""

import asyncio
import contextlib
import gc
import itertools
import os
import re
import resource
import subprocess
import time
from collections import Counter
from typing import NamedTuple

import ftbus
from benchmarks.cluster import BrokerCluster
from benchmarks.processes import (
    FTBUS,
    child,
    cpu_seconds,
    family,
    find_program,
    resident_mib,
    scratch,
)
from benchmarks.report import figure, heading
from ftbus.client.bus import Bus
from ftbus.client.connection import Connection
from ftbus.events.catalog import npu, ranks
from ftbus_agents.node.busview import BusView

AGENTS = int(os.environ.get("BENCH_AGENTS", 8192))
AGENTS_PER_PROCESS = 2048  # libzmq needs four files for each
STARTING_AT_ONCE = 256  # in all processes together, so that no handshake waits until it times out
IDLE_S = 15  # three rounds of pings
BROKERS = 3
BINDINGS = 4 * AGENTS
ON_PAPER, CHIPS, HEADER_BYTES = 65_536, 8, 66
PATIENCE_S = 240
TOO_MANY = "this machine cannot serve that many agents; set BENCH_AGENTS lower"


def _inventory(number):
    chips = [
        npu.Chip(
            device=device,
            logic_id=device,
            card=device,
            family="910B",
            model="910B3",
            product="Atlas 800T A2",
            die_id=f"{number:032X}{device:08X}",
            ip=f"10.{device}.{number // 256}.{number % 256}",
            reset_group=tuple(range(8)),
            pci_address=f"0000:c{device}:00.0",
        )
        for device in range(8)
    ]
    inventory = npu.Inventory(chips=chips, cores=192, memory_mb=2**21, boot_id=f"{number:036}")
    return npu.NPU_INVENTORY.draft(inventory, condition="inventory")


class _Agent:
    """One node's connection, and a count of the sessions that it has had."""

    def __init__(self, number, urls, folder):
        self.number, self.sessions, node = number, 0, f"n{number}"
        orders = list(itertools.permutations(urls))
        urls = orders[number % len(orders)]
        self.connection = Connection(urls, f"{folder}/{node}.key", "agent", "agent", node)
        self.view = BusView(self.connection, node)
        self.connection.listeners[self] = None

    def session_started(self):
        self.sessions += 1

    def session_ended(self):
        pass

    async def start(self, stack):
        bus = Bus(self.connection)
        await stack.enter_async_context(self.connection.running())
        await stack.enter_async_context(self.view.watch)
        for wanted in (f"node={self.view.node},name=NPU_INJECT", "name=ROLL_CALLED|RANKS_HUNG"):
            await stack.enter_async_context(bus.subscribe(wanted))
        await bus.send(_inventory(self.number), timeout=None)


def _agents(pipe, urls, folder, numbers):
    """Starts the agents when told to, and answers each further message with a census of them."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def main():
        agents = [_Agent(number, urls, folder) for number in numbers]
        waiting = iter(agents)

        async def start_some():
            for agent in waiting:
                await agent.start(stack)

        pipe.send("loaded")
        pipe.recv()
        async with contextlib.AsyncExitStack() as stack:
            share = max(1, STARTING_AT_ONCE * len(agents) // AGENTS)
            await asyncio.gather(*(start_some() for _ in range(share)))
            gc.freeze()  # a collection over thousands of agents would make them miss their pings
            while True:
                served = (each.connection.link.url for each in agents if each.view.watch.current)
                pipe.send(Counter(served) + Counter(sessions=sum(e.sessions for e in agents)))
                await asyncio.to_thread(pipe.recv)

    asyncio.run(main())


def _census(pipes):
    """Count the agents whose watch is current, by their broker's URL, and all their sessions."""
    for pipe in pipes:
        pipe.send("count")
    assert all(pipe.poll(PATIENCE_S) for pipe in pipes), TOO_MANY
    return sum((pipe.recv() for pipe in pipes), Counter())


def _traffic(urls):
    """Return the bytes and the packets that the brokers' open connections have carried."""
    ports = " or ".join(f"sport = :{url.rpartition(':')[2]}" for url in urls)
    text = subprocess.run(["ss", "-Htin", ports], check=True, capture_output=True, text=True).stdout
    return [
        sum(map(int, re.findall(rf"\b(?:{names}):(\d+)", text)))
        for names in ("bytes_sent|bytes_received", "segs_out|segs_in")
    ]


def _idle_cores(url, seconds, *groups):
    """An event a second moves the log, so that each ping also brings subscriptions up to date."""
    with ftbus.connect_blocking(url, timeout=60) as bus:
        before = [cpu_seconds(*pids) for pids in groups]
        for _ in range(seconds):
            bus.publish_nowait("site.bench.load", "TICK")
            time.sleep(1)
    return [(cpu_seconds(*pids) - was) / seconds for pids, was in zip(groups, before, strict=True)]


async def _storm(cluster, pipes, bystander_url):
    """Kill a broker. Return the time until all are served again, and a bystander's worst wait."""
    worst_s = 0.0

    async def keep_publishing():
        nonlocal worst_s
        while True:
            began = time.monotonic()
            await bus.publish("site.bench.load", "DURING", timeout=None)
            worst_s = max(worst_s, time.monotonic() - began)
            await asyncio.sleep(0.1)

    async with ftbus.connect(bystander_url, timeout=60) as bus:
        publishing = asyncio.create_task(keep_publishing())
        cluster.brokers[0].kill()
        died, served = time.monotonic(), 0
        while served < AGENTS:
            assert time.monotonic() - died < PATIENCE_S, TOO_MANY
            await asyncio.sleep(0.25)
            census = await asyncio.to_thread(_census, pipes)
            served = sum(census[url] for url in cluster.url[1:])
        publishing.cancel()
        return time.monotonic() - died, worst_s


async def _nodes_reported_lost(url):
    async with (
        ftbus.connect(url, timeout=60) as bus,
        bus.subscribe("name=CLIENT_LOST", start="first", follow=False) as events,
    ):
        return len([event async for event in events])


async def _bind_ranks(url):
    """Return how many events a second the cluster took."""

    def binding(rank):
        payload = ranks.Binding(devices=[rank % CHIPS], pid=100_000 + rank)
        about = {"node": f"busy{rank // CHIPS}", "job": "train", "attempt": "1", "ranks": [rank]}
        return ranks.RANK_BOUND.draft(payload, condition=f"rank/train/1/{rank}", **about)

    drafts = list(map(binding, range(BINDINGS)))
    async with ftbus.connect(url, timeout=60) as bus:
        began = time.monotonic()
        for first in range(0, BINDINGS, 512):
            await bus.send_batch(drafts[first : first + 512])
        return BINDINGS / (time.monotonic() - began)


class _Costs(NamedTuple):
    """What one broker pays, as measured."""

    empty_mib: float
    node_kib: float
    connection_kib: float
    binding_kib: float
    ping_cores: float
    ping_bytes: float  # each second, with the packets' headers
    takeover_s: float
    loading_s: float


def _on_paper(costs, brokers):
    own = ON_PAPER / brokers
    idle_kib = 1024 * costs.empty_mib + ON_PAPER * costs.node_kib + own * costs.connection_kib
    busy_kib = idle_kib + ON_PAPER * CHIPS * costs.binding_kib
    figure(f"on paper, {ON_PAPER:,} nodes on {brokers} brokers: agents on each", f"{own:,.0f}")
    memory = f"{idle_kib / 2**20:.1f} GiB; {busy_kib / 2**20:.1f} GiB"
    figure("  memory of each: idle; with every rank bound", memory)
    idle = f"{own * costs.ping_cores:.2f} cores, {own * costs.ping_bytes / 1e6:.2f} MB/s"
    figure("  idle CPU and traffic of each", idle)
    death_s = own / (brokers - 1) * costs.takeover_s
    figure("  one dies: CPU that each survivor spends on its agents", f"{death_s:.1f} s")
    return_s = ON_PAPER * costs.loading_s + own * costs.takeover_s
    figure("  CPU for each to load its state and take its agents back", f"{return_s:.0f} s")


def _measure(cluster, pipes, local_url, empty_mib, start_s):
    brokers, nats = ([each.pid for each in group] for group in (cluster.brokers, cluster.nats))
    [empty_cores] = _idle_cores(local_url, 3, brokers)

    began, cpu = time.monotonic(), cpu_seconds(*brokers)
    census = _census(pipes)
    figure("until all had connected and published", f"{time.monotonic() - began:.1f} s")
    cpu = cpu_seconds(*brokers) - cpu
    figure("  the brokers' CPU for each, pings meanwhile included", f"{1000 * cpu / AGENTS:.2f} ms")
    figure("  bytes for each", f"{_traffic(cluster.url)[0] / AGENTS:,.0f}")

    began, before = time.monotonic(), _traffic(cluster.url)
    cores, nats_cores, in_all = _idle_cores(local_url, IDLE_S, brokers, nats, family(os.getpid()))
    after, agent_seconds = _traffic(cluster.url), AGENTS * (time.monotonic() - began)
    size, packets = ((now - was) / agent_seconds for now, was in zip(after, before, strict=True))
    figure("idle: a broker's CPU, of a core", f"{100 * cores / BROKERS:.1f}%")
    figure("  a NATS server's", f"{100 * nats_cores / len(nats):.1f}%")
    figure("  all processes together, the agents' included", f"{100 * in_all:.0f}%")
    each_us = 1e6 * (cores - empty_cores) / AGENTS
    figure(
        "  each second, for each agent", f"{each_us:.1f} µs, {size:.0f} B, {packets:.2f} packets"
    )
    figure("  agents whose pings would fill a broker's core", f"{1e6 / each_us:,.0f}")
    memory_mib = resident_mib(*brokers[1:])
    figure("  a broker's memory", f"{memory_mib / 2:.0f} MiB")
    figure("  a NATS server's", f"{resident_mib(*nats) / len(nats):.0f} MiB")

    census = _census(pipes)
    moved, cpu = census[cluster.url[0]], cpu_seconds(*brokers[1:])
    storm_s, worst_s = asyncio.run(_storm(cluster, pipes, local_url))
    cpu = cpu_seconds(*brokers[1:]) - cpu - storm_s * cores * 2 / BROKERS
    figure(f"a broker is killed: until its {moved:,} agents are served again", f"{storm_s:.1f} s")
    figure("  the survivors' CPU for each", f"{1000 * cpu / moved:.2f} ms")
    figure("  the longest that a publish waited meanwhile", f"{worst_s:.2f} s")
    needless = _census(pipes)["sessions"] - census["sessions"] - moved
    figure("  sessions lost besides", needless, target="none", met=not needless)
    lost = asyncio.run(_nodes_reported_lost(local_url))
    figure("  nodes reported lost, in the whole run", lost, target="none", met=not lost)

    connection_kib = 1024 * (resident_mib(*brokers[1:]) - memory_mib) / moved
    grown_kib = 1024 * (memory_mib - empty_mib) - connection_kib * (AGENTS - moved)
    figure("a broker's memory: when empty", f"{empty_mib / 2:.0f} MiB")
    figure("  for each of its connections", f"{connection_kib:.1f} KiB")
    figure("  for each node of the fleet", f"{(node_kib := grown_kib / 2 / AGENTS):.1f} KiB")

    returned = cluster.start_broker(0)
    loading_s = max(0.0, cpu_seconds(returned.pid) - start_s) / AGENTS
    before_mib = resident_mib(*brokers[1:])
    rate = asyncio.run(_bind_ranks(local_url))
    binding_kib = 1024 * (resident_mib(*brokers[1:]) - before_mib) / 2 / BINDINGS
    figure(f"  for each of {BINDINGS:,} bound ranks", f"{binding_kib:.1f} KiB")
    figure("ranks bound each second, beside the agents' pings", f"{rate:,.0f}")
    figure("a broker's CPU to load its state, for each node", f"{1e6 * loading_s:.0f} µs")

    memory = empty_mib / 2, node_kib, connection_kib, binding_kib
    costs = _Costs(*memory, each_us / 1e6, size + HEADER_BYTES * packets, cpu / moved, loading_s)
    for count in (3, 9):
        _on_paper(costs, count)


def run():
    if not find_program("nats-server"):
        print("nats-server is not installed; see .ci/install/nats.sh")
        return
    heading(f"{AGENTS:,} agents on {BROKERS} brokers")
    with scratch() as folder, contextlib.ExitStack() as stack:
        cluster = BrokerCluster(stack, folder, BROKERS, flags=())
        empty_mib = resident_mib(*(each.pid for each in cluster.brokers[1:]))
        start_s = cpu_seconds(cluster.brokers[-1].pid)  # it has waited for no election
        began = time.monotonic()
        local_url, keys = f"ipc://{folder}/1/broker.sock", f"{folder}/keys"
        create = ("keys", "create", "--role", "agent", "--out", keys, f"n[0-{AGENTS - 1}]")
        subprocess.run([*FTBUS, *create, "--url", local_url], check=True, stdout=subprocess.DEVNULL)
        numbers, step = range(AGENTS), AGENTS_PER_PROCESS
        pipes = [
            stack.enter_context(child(_agents, cluster.url, keys, numbers[first : first + step]))
            for first in numbers[::step]
        ]
        for pipe in pipes:
            pipe.recv()
        figure(
            "until the keys were made and the agents loaded", f"{time.monotonic() - began:.1f} s"
        )
        _measure(cluster, pipes, local_url, empty_mib, start_s)
