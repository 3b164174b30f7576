"""Real NATS servers: a lone one that a worker's tests share, and three on hosts of their own."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace

import pytest

from ftbus.broker.cluster.server import ClusterTuning, cluster_server
from ftbus.broker.cluster.settings import JetStreamSettings
from tests.support.cluster import Cluster
from tests.support.needs import ROOT, program
from tests.support.netns import private_network
from tests.support.waiting import PATIENCE_S

CONFIG = ROOT / "deploy" / "nats"
PASSWORD = "brokers-secret"
# A broker in a test's own loop shares that loop's stalls, and a loaded machine's.
PATIENT = ClusterTuning(commit_timeout_s=PATIENCE_S)


def open_broker(data, urls, settings, *, tuning=PATIENT, **options):
    return cluster_server(data, urls, settings, tuning=tuning, **options)


class LoneNats:
    """On loopback, with NATS's defaults but for what `config` adds."""

    def __init__(self, cluster, config=""):
        self._path = cluster.folder / "nats.conf"
        self._config = f'jetstream {{ store_dir: "{cluster.folder}/nats" }}\n{config}\n'
        self._path.write_text(f'listen: "127.0.0.1:-1"\n{self._config}')
        self.process = cluster.spawn(program("nats-server"), "-c", self._path)
        address = self.process.wait_for(r"client connections on (\S+)")[1]
        self.process.wait_for("Server is ready")
        self._path.write_text(f'listen: "{address}"\n{self._config}')  # for a restart
        self.url = f"nats://{address}"

    def freeze(self):
        """Its other threads run on until the one that takes the signal gets a core."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def new_bus(self, **settings):
        """Settings for a stream that no other test uses."""
        fresh = JetStreamSettings((self.url,), f"bus-{secrets.token_hex(4)}", replicas=1)
        return replace(fresh, **settings)


@pytest.fixture(scope="session")
def lone_nats():
    with (
        tempfile.TemporaryDirectory(prefix="ftbus-") as folder,
        contextlib.closing(Cluster(folder)) as cluster,
    ):
        yield LoneNats(cluster)


def nats_variables(name, address, peers, data):
    """For deploy/nats/nats.conf, with NATS's usual ports."""
    routes = [f"nats://route:routes-secret@{peer}:6222" for peer in peers]
    values = {
        "NAME": name,
        "LISTEN": f"{address}:4222",
        "CLUSTER_LISTEN": f"{address}:6222",
        "MONITOR": "127.0.0.1:8222",
        "ROUTES": routes,
        "DATA": str(data),
        "PASSWORD": PASSWORD,
        "ROUTE_PASSWORD": "routes-secret",
    }
    return {f"NATS_{key}": json.dumps(value) for key, value in values.items()}


class Host:
    """A network namespace on a `Network`. Put `enter` before a command to run it there."""

    def __init__(self, enter, address):
        self.enter, self.address = enter, address

    def run(self, *command):
        done = subprocess.run([*self.enter, *command], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def cut_off(self):
        """Silently drop every packet to or from another host."""
        self.run(
            program("nft"),
            "add table inet cut;"
            "add chain inet cut in { type filter hook input priority 0; };"
            "add chain inet cut out { type filter hook output priority 0; };"
            "add rule inet cut in iifname eth0 drop; add rule inet cut out oifname eth0 drop",
        )

    def reconnect(self):
        self.run(program("nft"), "delete table inet cut")


class Network(contextlib.ExitStack):
    """Hosts on a bridge, all inside a private namespace that has no way out."""

    def __init__(self):
        super().__init__()
        self._ip, self._hosts = program("ip"), 0
        self._switch = Host(self.enter_context(private_network()), None)
        self._switch.run(self._ip, "link", "add", "switch", "up", "type", "bridge")

    def host(self):
        self._hosts += 1
        ip, port, inside = self._ip, f"port{self._hosts}", self._switch.enter
        command = [*inside, program("unshare"), "--net", "sh", "-c", "echo && exec cat"]
        holder = self.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        holder.stdout.readline()
        self._switch.run(
            *f"{ip} link add {port} up master switch type veth peer eth0 netns {holder.pid}".split()
        )
        enter = [*inside, program("nsenter"), "--target", str(holder.pid), "--net"]
        host = Host(enter, f"10.77.0.{self._hosts}")
        script = f"{ip} addr add {host.address}/24 dev eth0 && {ip} link set eth0 up"
        host.run("sh", "-c", f"{script} && {ip} link set lo up")
        return host


class ThreeNats:
    """The project's own configuration, on three hosts."""

    def __init__(self, cluster, network, config="nats.conf", variables=None):
        self.hosts = [network.host() for _ in range(3)]
        addresses = [host.address for host in self.hosts]
        self.processes = [
            cluster.spawn(
                *(*host.enter, program("nats-server"), "-c", CONFIG / config),
                env=nats_variables(f"nats{n}", host.address, addresses, cluster.folder / f"nats{n}")
                | (variables or {}),
            )
            for n, host in enumerate(self.hosts)
        ]
        credentials = cluster.folder / "nats.json"
        credentials.write_text(json.dumps({"user": "ftbus", "password": PASSWORD}))
        urls = ",".join(f"nats://{address}:4222" for address in addresses)
        self.flags = ("--jetstream", urls, "--jetstream-credentials", credentials)

    def settled_leader(self):
        """Which server leads the stream, if one does and the other two are up to date."""
        fetch = (
            "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8222);"
            "c.request('GET', '/jsz?streams=true'); print(c.getresponse().read().decode())"
        )
        for number, host in enumerate(self.hosts):
            self.processes[number].wait_for("Server is ready")
            report = json.loads(host.run(sys.executable, "-S", "-c", fetch))
            for account in report.get("account_details", ()):
                for stream in account.get("stream_detail", ()):
                    group = stream.get("cluster", {})
                    leads = (stream["name"], group.get("leader")) == ("ftbus", f"nats{number}")
                    if leads and sum(each["current"] for each in group.get("replicas", ())) == 2:
                        return self.hosts[number], self.processes[number]
        return None
