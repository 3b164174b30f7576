"""Runs a compose file's services with no container engine, and with their commands unchanged.

Each gets a network namespace on a private bridge, and a mount namespace with its volumes, its
peers' names and its image's users. The programs are this machine's, not the images'.
"""

import json
import os
import shlex
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

from tests.support.cluster import Process
from tests.support.needs import ROOT, program
from tests.support.waiting import PATIENCE_S, until_blocking


def read_services(*flags):
    command = [program("docker-compose"), *flags, "config", "--format=json"]
    environment = {"PATH": os.environ["PATH"]}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


class Composed:
    def __init__(self, cluster, network, services, programs):
        self._cluster, self._services = cluster, services
        self._hosts = {name: network.host() for name in services}
        self._processes = {}
        folders = [str(Path(each).parent) for each in (sys.executable, *map(program, programs))]
        self._path = os.pathsep.join([*dict.fromkeys(folders), os.environ["PATH"]])
        names = "".join(f"{host.address} {name}\n" for name, host in self._hosts.items())
        (cluster.folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        # All are this user, who takes the first name: a job runs only as its submitter.
        users = (f"{user}:x:0:0::/:/bin/sh\n" for user in ("ftbus", "mosquitto", "root"))
        (cluster.folder / "passwd").write_text("".join(users))

    def _inside(self, name, command):
        folder = self._cluster.folder
        steps = [
            *(["mount", "--bind", folder / file, f"/etc/{file}"] for file in ("hosts", "passwd")),
            *(["mount", "-n", "-t", "tmpfs", "none", at] for at in ("/var/lib", "/run")),
        ]
        for volume in self._services[name].get("volumes", ()):
            source, target = folder / volume["source"], volume["target"]
            assert target.startswith(("/var/lib/", "/run/")), "it would be made on this machine"
            source.mkdir(exist_ok=True)
            mode = "ro" if volume.get("read_only") else "rw"
            steps += [["mkdir", "-p", target], ["mount", "--bind", "-o", mode, source, target]]
        script = " && ".join(shlex.join(map(str, step)) for step in (*steps, ["exec", *command]))
        return [*self._hosts[name].enter, program("unshare"), "--mount", "sh", "-c", script]

    def _environment(self, name):
        return {"PATH": self._path, **self._services[name].get("environment", {})}

    def spawn(self, name, *command):
        log = self._cluster.folder / f"{name}-{len(self._cluster.processes)}.log"
        process = Process(self._inside(name, command), log, self._environment(name))
        self._cluster.processes.append(process)
        return process

    def execute(self, name, *command, check=True):
        """As `docker compose exec`."""
        done = subprocess.run(
            self._inside(name, command),
            env=self._environment(name),
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert done.returncode == 0 or not check, done.stderr
        return done

    def start(self, name):
        service = self._services[name]
        entry = service.get("entrypoint") or (["ftbus"] if "build" in service else [])
        self._processes[name] = self.spawn(name, *entry, *(service.get("command") or ()))

    def kill(self, name):
        self._processes[name].kill()

    def settle(self, name):
        """Wait until it is healthy or, if it has no health check, until it has succeeded."""
        process = self._processes[name]
        if "healthcheck" not in self._services[name]:
            assert process.popen.wait(PATIENCE_S) == 0, process.output
            return

        def healthy():
            assert process.popen.poll() is None, process.output
            _, *check = self._services[name]["healthcheck"]["test"]
            return self.execute(name, *check, check=False).returncode == 0

        until_blocking(healthy)

    def up(self):
        needs = {name: each.get("depends_on", {}) for name, each in self._services.items()}
        order = TopologicalSorter(needs)
        order.prepare()
        while ready := order.get_ready():
            for name in ready:
                self.start(name)
            for name in ready:
                self.settle(name)
            order.done(*ready)
