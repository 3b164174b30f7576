"""A real Mosquitto on loopback, seen through mosquitto_pub and mosquitto_sub."""

import getpass
import json
import socket
import subprocess
from typing import NamedTuple

from tests.support.needs import program
from tests.support.waiting import PATIENCE_S, until

# Saved after every change, so that it has what it acknowledged even after kill -9.
DURABLE = ("persistence true", "autosave_on_changes true", "autosave_interval 1")
_FORMAT = ("-F", r"%q\t%t\t%p", "-D", "connect", "receive-maximum", "65535")
_END = "test/end"


class Message(NamedTuple):
    qos: str
    topic: str
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Mosquitto:
    """A Mosquitto process that a test can start, kill and start again on the same ports.

    The command-line tools use an open listener. The bridge has another, which a test can guard.
    """

    def __init__(self, cluster):
        self.cluster = cluster
        self.store = cluster.folder / "mosquitto.db"
        # Bound but not listening: the ports stay ours while the server is down.
        self._reserved = [socket.socket(), socket.socket()]
        for each in self._reserved:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("127.0.0.1", 0))
        self._tools_port, self.port = (each.getsockname()[1] for each in self._reserved)
        self.url = f"mqtt://127.0.0.1:{self.port}"

    def start(self, *settings, guards=("allow_anonymous true",)):
        lines = [
            "per_listener_settings true",
            f"user {getpass.getuser()}",
            f"persistence_location {self.cluster.folder}/",
            "set_tcp_nodelay true",
            *settings,
            f"listener {self._tools_port} 127.0.0.1",
            "allow_anonymous true",
            f"listener {self.port} 127.0.0.1",
            *guards,
        ]
        config = self.cluster.folder / "mosquitto.conf"
        config.write_text("\n".join(lines) + "\n")
        self.process = self.cluster.spawn(program("mosquitto"), "-c", config)
        self.process.wait_for(r"version \S+ running")

    def close(self):
        for each in self._reserved:
            each.close()

    def _tool(self, name, *flags):
        place = ("-h", "127.0.0.1", "-p", str(self._tools_port))
        return [program(name), *place, "-V", "5", "-q", "1", *flags]

    def publish(self, topic, *bodies, retain=False):
        """Each body is a message: bytes as they are, and anything else as JSON."""
        lines = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in bodies]
        source = "-l" if len(lines) > 1 else "-s" if lines[0] else "-n"
        command = self._tool("mosquitto_pub", "-t", topic, source, *(["-r"] if retain else []))
        subprocess.run(command, input=b"\n".join(lines), check=True, timeout=PATIENCE_S)

    def listen(self, pattern, *flags):
        """Subscribe with a persistent session, which exists by the time that this returns."""
        session = ("-c", "-i", f"listener{len(self.cluster.processes)}", "-t", pattern)
        command = self._tool("mosquitto_sub", *session, *_FORMAT, *flags)
        subprocess.run([*command, "-E"], check=True, timeout=PATIENCE_S, capture_output=True)
        return Listener(self.cluster.spawn(*command))

    def retained(self, pattern):
        self.publish(_END, b"end", retain=True)
        command = self._tool("mosquitto_sub", "-t", pattern, "-t", _END, *_FORMAT)
        found = {}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as reader:
            try:
                while (
                    message := Message(*reader.stdout.readline()[:-1].split("\t"))
                ).topic != _END:
                    found[message.topic] = message.text
            finally:
                reader.kill()
        return found

    def conditions(self):
        """Return the id of the event that is retained for each condition's name."""
        events = map(json.loads, self.retained("ftbus/conditions/#").values())
        return {event["condition"]: event["id"] for event in events}

    async def status_is(self, status, prefix="ftbus"):
        topic = f"{prefix}/status"
        await until(lambda: self.retained(topic) == {topic: status})


class Listener:
    """A running mosquitto_sub, and the messages that it has printed."""

    def __init__(self, process):
        self.process = process

    @property
    def messages(self):
        lines = self.process.output.split("\n")[:-1]
        return [Message(*line.split("\t")) for line in lines if "\t" in line]

    async def take(self, count=1):
        """Wait for at least `count` messages, and return all that have come."""
        await until(lambda: self.process.output.count("\n") >= count)
        return self.messages
