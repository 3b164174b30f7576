"""Cluster mode: its throughput beside nats-py's, and the pause when a server dies.

Three nats-servers run deploy/nats/nats.conf on loopback, under two brokers. nats-py publishes the
same events, a message each and as many in flight, to a three-replica stream on the same servers.
The two take turns, and the median round counts.
The pause runs from the signal to a broker until the client, which is using that broker, has a
receipt for a new event. SIGSTOP is a silent death, as a partition is: nothing closes the socket.
When the stream's leader dies, NATS's share of the pause ends with its advisory of a new leader.
"""

import asyncio
import contextlib
import json
import os
import signal
import statistics
import time
from pathlib import Path

import nats

import ftbus
from benchmarks.bus import IN_FLIGHT, ROUNDS, flood
from benchmarks.processes import FTBUS, ROOT, find_program, free_port, running, scratch
from benchmarks.report import figure, heading
from benchmarks.systems import Ftbus, _packed

SECONDS = 5
DEATHS = 2
SETTLING_S = 2
ELECTED = "$JS.EVENT.ADVISORY.STREAM.LEADER_ELECTED.ftbus"
LOGIN = {"user": "ftbus", "password": "benchmark"}


class BrokerCluster(Ftbus):
    """Three NATS servers, and brokers on them. All end with `stack`."""

    def __init__(self, stack, folder, brokers=2, flags=Ftbus.flags):
        self._stack, self._folder, self.flags = stack, folder, flags
        self._ports = [(free_port(), free_port()) for _ in range(3)]
        self.nats_urls = [f"nats://127.0.0.1:{port}" for port, _ in self._ports]
        self.nats = [self.start_nats(number) for number in range(3)]
        Path(folder, "nats.json").write_text(json.dumps(LOGIN))
        self.url = [f"tcp://127.0.0.1:{free_port()}" for _ in range(brokers)]
        self.brokers = [self.start_broker(number) for number in range(brokers)]

    def start_nats(self, number):
        port, route_port = self._ports[number]
        variables = {
            "NAME": f"nats{number}",
            "LISTEN": f"127.0.0.1:{port}",
            "CLUSTER_LISTEN": f"127.0.0.1:{route_port}",
            "MONITOR": f"127.0.0.1:{free_port()}",
            "ROUTES": [f"nats://route:routes@127.0.0.1:{each}" for _, each in self._ports],
            "DATA": f"{self._folder}/nats{number}",
            "PASSWORD": LOGIN["password"],
            "ROUTE_PASSWORD": "routes",
        }
        settings = (f"NATS_{name}={json.dumps(value)}" for name, value in variables.items())
        server = (find_program("nats-server"), "-c", ROOT / "deploy/nats/nats.conf")
        return self._stack.enter_context(running("env", *settings, *server, port=port))

    def start_broker(self, number):
        url, folder = self.url[number], self._folder
        command = (
            *(*FTBUS, "serve", *self.flags, "--listen", url, "--data", f"{folder}/{number}"),
            *("--jetstream", ",".join(self.nats_urls)),
            *("--jetstream-credentials", f"{folder}/nats.json"),
        )
        return self._stack.enter_context(running(*command, port=int(url.rpartition(":")[2])))


async def _ftbus_rate(cluster):
    async with cluster.publisher() as publish:
        return await flood(publish, SECONDS)


async def _nats_rate(cluster, in_flight):
    async with await nats.connect(cluster.nats_urls, **LOGIN) as client:
        jetstream = client.jetstream(timeout=60)
        await jetstream.add_stream(name="events", subjects=["events"], num_replicas=3)
        return await flood(
            lambda sent: jetstream.publish("events", _packed(sent)), SECONDS, in_flight
        )


async def _pause(cluster, death):
    async with ftbus.connect(cluster.url, timeout=120) as bus:
        for _ in range(20):
            await bus.publish("site.bench.load", "BEFORE")
        number = cluster.url.index(bus.url)
        died = time.monotonic()
        cluster.brokers[number].send_signal(death)
        await bus.publish("site.bench.load", "AFTER")
        pause = time.monotonic() - died
    cluster.brokers[number].kill()
    cluster.brokers[number].wait()
    cluster.brokers[number] = cluster.start_broker(number)
    return pause


async def _settled_leader(cluster):
    """The number of the server that leads the stream, once the others are up to date."""
    async with await nats.connect(cluster.nats_urls, **LOGIN) as client:
        while True:
            await asyncio.sleep(SETTLING_S)
            with contextlib.suppress(nats.errors.Error):
                group = (await client.jetstream().stream_info("ftbus")).cluster
                if group.leader and all(each.current for each in group.replicas):
                    return int(group.leader.removeprefix("nats"))


async def _leaderless_pause(cluster, death):
    """NATS's share, and ours."""

    async def next_election(advisories):
        await advisories.next_msg(120)
        return time.monotonic()

    number = await _settled_leader(cluster)
    leader = cluster.nats[number]
    async with (
        ftbus.connect(cluster.url, timeout=120) as bus,
        await nats.connect(cluster.nats_urls[number - 1], **LOGIN) as witness,
    ):
        election = asyncio.create_task(next_election(await witness.subscribe(ELECTED)))
        await bus.publish("site.bench.load", "BEFORE")
        died = time.monotonic()
        leader.send_signal(death)
        os.waitid(os.P_PID, leader.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        await bus.publish("site.bench.load", "AFTER")
        resumed, elected = time.monotonic(), await election
    leader.kill()
    leader.wait()
    cluster.nats[number] = cluster.start_nats(number)
    return elected - died, resumed - elected


def _spread(seconds):
    return f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s"


def run():
    if not find_program("nats-server"):
        print("nats-server is not installed; see .ci/install/nats.sh")
        return
    with scratch() as folder, contextlib.ExitStack() as stack:
        cluster = BrokerCluster(stack, folder)

        heading(f"Cluster: from a broker's death until publishing resumes, worst of {DEATHS}")
        for death in (signal.SIGKILL, signal.SIGSTOP):
            worst = max(asyncio.run(_pause(cluster, death)) for _ in range(DEATHS))
            figure(death.name, f"{worst:.2f} s", target="at most 3 s", met=worst <= 3)

        heading(f"Cluster: the pause when the stream's leader is killed or stopped, {DEATHS} each")
        deaths = (signal.SIGKILL, signal.SIGSTOP) * DEATHS
        pauses = [asyncio.run(_leaderless_pause(cluster, death)) for death in deaths]
        figure("until NATS has elected another", _spread([election for election, _ in pauses]))
        figure("from then until publishing resumes", _spread([ours for _, ours in pauses]))

        heading(f"Cluster: acknowledged events a second, {IN_FLIGHT} in flight, {SECONDS} s")
        rounds = [
            (asyncio.run(_ftbus_rate(cluster)), asyncio.run(_nats_rate(cluster, IN_FLIGHT)))
            for _ in range(ROUNDS)
        ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        figure("ftbus, two brokers", f"{ours:,.0f}")
        figure("nats-py, a message each", f"{theirs:,.0f}")
        figure(
            "nats-py, awaiting each before the next", f"{asyncio.run(_nats_rate(cluster, 1)):,.0f}"
        )
        ratio = ours / theirs
        figure("ftbus / nats-py", f"{ratio:.2f}", target="at least 2", met=ratio >= 2)
