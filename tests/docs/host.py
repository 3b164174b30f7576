"""A reader's machine: a network, /etc, /opt, /run and /var of its own, and simulated chips.

So a page's commands run as they are printed, with their ports, paths and default sockets.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import ftbus
from tests.support.needs import ROOT, absent, program
from tests.support.waiting import PATIENCE_S

# A reader gives each of these a terminal, and goes on once it has printed that.
_STAYS = {
    r"^ftbus web": "listening on",
    r"^ftbus serve": "listening on",
    r"^ftbus agent(.* --socket)?": "connected to",  # a second agent has a socket of its own
    r"^ftbus (scheduler|reset-controller)": "holding the lease",
    r"^ftbus mqtt-bridge": r"out to \S+ connected",
    r"^ftbus top": "live",
    r"^ftbus run .* sleep ": "working",
}
# These follow until they are interrupted, and may print nothing. The flag ends them at the present.
_FOLLOWS = {"ftbus monitor": "--no-follow", "mosquitto_sub": "-E"}
# The node's agent is in a terminal here, and not under systemd.
_AGENT_UNIT = re.compile(r"ssh \w+ systemctl (reload|disable --now) ftbus-agent$")
_DEFINITION = re.compile(r"export |\w+\(\) \{")

_MOUNTS = """
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs "$1"
for each in etc opt var; do
    mkdir "$1/$each" "$1/$each.work"
    mount -t overlay -o "lowerdir=/$each,upperdir=$1/$each,workdir=$1/$each.work" overlay /$each
done
echo '127.0.0.1 localhost head' >> /etc/hosts
echo up
exec cat
"""


@contextlib.contextmanager
def private_host(cluster, network):
    """`network` is from `private_network`. The cluster ends whatever the reader has started."""
    if os.getuid():
        absent("the guides are followed as root")
    (layers := cluster.folder / "layers").mkdir()
    command = [*network, program("unshare"), "--mount", "sh", "-ec", _MOUNTS, "sh", layers]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout.readline() != b"up\n":
            absent("this user may not mount an overlay")
        yield Host(cluster, holder.pid)


class Host:
    def __init__(self, cluster, pid):
        self.cluster, self.root = cluster, Path(f"/proc/{pid}/root")
        self.home = cluster.folder / "home"
        self.enter = [program("nsenter"), f"-t{pid}", "-n", "-m", "env", "-C", str(self.home)]
        self._definitions, self._terminals = [], {}
        folders = (self.home / "bin", Path(sys.executable).parent, os.environ["PATH"])
        del cluster.environment["FTBUS_URL"]
        cluster.environment |= {
            "HOME": str(self.home),
            "PATH": os.pathsep.join(map(str, folders)),
            "TERM": "xterm",
            "FTBUS_AGENT_SIMULATE": "910B",
        }
        # Ranks outlive their agent, so the job that pages use ends with the test's folder.
        self.install("sleep", f"echo working; while [ -e {self.home} ]; do /bin/sleep 0.2; done")
        (self.home / "deploy").symlink_to(ROOT / "deploy")

    def write(self, name, text):
        path = Path(f"{self.root}{self.home / name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def install(self, name, script):
        self.write(f"bin/{name}", f"#!/bin/bash\n{script}\n").chmod(0o755)

    def type(self, *lines):
        """Each must succeed. Gives what the last one printed."""
        for line in lines:
            output = self._type(line)
        return output

    def follow(self, command):
        """Repeats it until it prints what the page shows, as a reader who waits would."""
        deadline = time.monotonic() + PATIENCE_S
        while not command.prints(output := self.type(command.line)):
            assert time.monotonic() < deadline, f"$ {command.line}\n{output}"
            time.sleep(1)

    def check_terminals(self):
        """Daemons still run, and a job has been ended by the fault that its page raised."""
        for name, process in self._terminals.items():
            assert "Traceback" not in process.output, process.output
            if name.startswith("ftbus run"):
                assert process.popen.wait(PATIENCE_S) == 75, process.output
            else:
                assert process.popen.poll() is None, process.output

    def _type(self, line):
        if _DEFINITION.match(line):
            self._definitions.append(line)
            return ""
        if unit := _AGENT_UNIT.match(line):
            if unit[1] == "reload":
                self._terminals["ftbus agent"].popen.send_signal(signal.SIGHUP)
            else:
                assert self._terminals.pop("ftbus agent").stop() == 0
            return ""
        for pattern, started in _STAYS.items():
            if match := re.match(pattern, line):
                output = self._open_terminal(match[0], line).wait_for(started).string
                if socket := re.search(r"its socket is (\S+)", output):
                    self._wait_for_chips(socket[1])
                return output
        for name, flag in _FOLLOWS.items():
            line = line.replace(name, f"{name} {flag}")
        process = self._start(line)
        assert process.popen.wait(PATIENCE_S) == 0, f"$ {line}\n{process.output}"
        return process.output

    def _open_terminal(self, name, line):
        """A page that starts a daemon again has told the reader to stop it."""
        if earlier := self._terminals.get(name):
            assert earlier.stop() == 0, earlier.output
        if name == "ftbus top":  # it needs a real one
            line = shlex.join([program("script"), "-qfec", f"stty rows 24 cols 80; exec {line}"])
        self._terminals[name] = self._start(f"exec {line}")
        return self._terminals[name]

    def _wait_for_chips(self, node_socket):
        with (
            ftbus.connect_blocking(f"ipc://{self.root}{node_socket}", timeout=PATIENCE_S) as bus,
            bus.subscribe("name=NPU_INVENTORY", start="first") as inventories,
        ):
            while inventories.get(timeout=PATIENCE_S).payload["state"] != "ready":
                pass

    def _start(self, line):
        script = "\n".join([*self._definitions, line])
        return self.cluster.spawn(*self.enter, "bash", "-eo", "pipefail", "-c", script)
