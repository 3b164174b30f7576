"""Real ftbus processes in a private folder. The `cluster` fixture ends them all afterwards."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import ftbus
from ftbus_agents.node.daemon import NodeAgent
from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.npu.driver.config import SimulatedChips
from ftbus_agents.npu.driver.simulator import SimulatedHardware
from tests.support.waiting import PATIENCE_S, until, until_blocking

FTBUS = (sys.executable, "-m", "ftbus")


@contextlib.contextmanager
def _on_failure(print_logs):
    """Teardown prints them too, but pytest drops that if what failed was a fixture's set-up."""
    try:
        yield
    except Exception:
        print_logs()
        raise


class Process:
    """A child in its own session, whose output goes to a file. It can be started again."""

    def __init__(self, command, log, environment, print_logs=None, popen=subprocess.Popen):
        self.command, self.log, self.environment = [*map(str, command)], log, environment
        self._print_logs, self._printed = print_logs or self.print_log, 0
        self._popen = popen
        self.start()

    def start(self):
        self._log_start = self.log.stat().st_size if self.log.exists() else 0
        with self.log.open("ab") as output:
            self.popen = self._popen(
                self.command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        return self

    @property
    def pid(self):
        return self.popen.pid

    @property
    def output(self):
        """Since its latest start."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def wait_for(self, pattern, timeout=PATIENCE_S):
        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"{self.command} ended:\n{self.output}"
            return match

        with _on_failure(self._print_logs):
            return until_blocking(found, timeout)

    def print_log(self):
        """The end of what it has not printed yet."""
        if news := self.log.read_bytes()[self._printed :]:
            self._printed += len(news)
            print("---", *self.command)
            print(news[-8000:].decode(errors="replace"))

    def send_signal(self, number):
        self.popen.send_signal(number)

    def stop(self, number=signal.SIGTERM):
        self.send_signal(number)
        return self.popen.wait(PATIENCE_S)

    def kill(self):
        return self.stop(signal.SIGKILL)

    def kill_group(self):
        if self.popen.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.popen.wait()


class Cluster:
    def __init__(self, folder, popen=subprocess.Popen):
        """Tests give the `popen` of a fork server. Benchmarks must not, as they time the start."""
        self.folder, self._popen = Path(folder), popen
        self.url = f"ipc://{folder}/broker.sock"
        self.processes = []
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith("FTBUS_")
        }
        private = {"XDG_STATE_HOME": f"{folder}/state", "XDG_RUNTIME_DIR": f"{folder}/run"}
        self.environment = {**inherited, **private, "FTBUS_URL": self.url}

    def spawn(self, *command, env=None):
        log = self.folder / f"process-{len(self.processes)}.log"
        environment = {**self.environment, **(env or {})}
        self.processes.append(Process(command, log, environment, self.print_logs, self._popen))
        return self.processes[-1]

    def start(self, *arguments, env=None):
        """`ftbus ARGUMENTS`, in the background."""
        return self.spawn(*FTBUS, *arguments, env=env)

    def run(self, *arguments, env=None, input=None):
        """`ftbus ARGUMENTS`, to its end. Whatever else happens, it must print no traceback."""
        command = [*FTBUS, *map(str, arguments)]
        with self._popen(
            command,
            env={**self.environment, **(env or {})},
            stdin=subprocess.DEVNULL if input is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(input, 2 * PATIENCE_S)
            finally:
                process.kill()
        done = subprocess.CompletedProcess(command, process.returncode, *output)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def broker(self, *flags):
        broker = self.start("serve", "--listen", self.url, "--data", self.folder / "broker", *flags)
        broker.wait_for("listening on")
        return broker

    def agent(self, node, *flags, model="910B"):
        """Returns at once: await `ready`. With `model=None`, give --dcmi."""
        chips = ("--simulate", model) if model else ()
        places = ("--data", self.folder / node, "--socket", self.socket(node))
        return self.start("agent", "--node", node, *chips, *places, *flags)

    @contextlib.asynccontextmanager
    async def agent_here(self, node, model="910B", agent_class=NodeAgent, **settings):
        """A whole agent inside the test's own loop: quicker, and open to inspection."""
        chips = SimulatedChips(model, self.folder / node / "chips", node, boot_s=0.1)
        defaults = {"chips": chips, "url": self.url, "poll_s": 0.1}
        places = {"data": self.folder / node, "socket": self.socket(node)}
        chosen = AgentSettings(node, **(defaults | places | settings))
        async with agent_class.open(chosen) as opened:
            running = asyncio.create_task(opened.run())
            try:
                await until(
                    lambda: running.done() or opened.chips.health.chips or "chips" in settings
                )
                yield opened
            finally:
                running.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await running

    def socket(self, node):
        return self.folder / f"{node}.sock"

    def node_url(self, node):
        return f"ipc://{self.socket(node)}"

    def hardware(self, node):
        """Steers the simulated chips of a node whose agent has started."""
        return SimulatedHardware(self.folder / node / "chips")

    def connect(self, **options):
        return ftbus.connect(self.url, **{"timeout": PATIENCE_S, **options})

    async def ready(self, *nodes):
        async with self.connect() as bus, bus.watch("name=NPU_INVENTORY") as inventories:

            def all_ready():
                states = {each.node: each.payload["state"] for each in inventories.open.values()}
                return all(states.get(node) == "ready" for node in nodes)

            with _on_failure(self.print_logs):
                await until(all_ready)

    def print_logs(self):
        for process in reversed(self.processes):
            process.print_log()

    def close(self):
        for process in reversed(self.processes):
            process.kill_group()
        self.print_logs()


async def history(bus, filter=""):
    async with bus.subscribe(filter, start="first", follow=False) as events:
        return [event async for event in events]


async def first(bus, filter):
    """The first event that matches, whether it is past or still to come."""
    async with asyncio.timeout(PATIENCE_S), bus.subscribe(filter, start="first") as events:
        return await anext(events)
