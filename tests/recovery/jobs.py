"""Runs trainer.py, and reads what it did.

Importing PyTorch takes seconds, so most cases fork their ranks from one process, and play the
wrapper's part themselves. test_through_bus.py has the real wrappers.
"""

import json
import os
import selectors
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec

from ftbus.workload import processes
from ftbus.workload.restart import channel
from tests.support.forks import ForkServer
from tests.support.waiting import PATIENCE_S, until_blocking

HERE = Path(__file__).parent
TRAINER = HERE / "trainer.py"
ON_LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
_PRELOADED = (
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.optim"),
    *("ftbus.workload.recovery.runner", "ftbus.workload.guarding"),
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class TrainingLog:
    """A job's folder, with its settings and what its ranks have written."""

    def __init__(self, parent, **settings):
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        (self.folder / "job.json").write_text(json.dumps(settings))
        (self.folder / "log").touch()
        (self.folder / "output").touch()

    def entries(self, what, **wanted):
        lines = map(json.loads, (self.folder / "log").read_text().split("\n")[:-1])
        return [each for each in lines if each.items() >= {"what": what, **wanted}.items()]

    @property
    def results(self):
        return {each["rank"]: each["digest"] for each in self.entries("result")}

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def sprung(self):
        return len(list(self.folder.glob("trap-*")))

    def most_steps_redone(self):
        """By any one rank, at any one time."""
        last, most = {}, 0
        for each in self.entries("step"):
            most = max(most, last.get(each["rank"], -1) + 1 - each["step"])
            last[each["rank"]] = each["step"]
        return most


class Forker:
    """Starts ranks from a fork server that has imported PyTorch."""

    def __init__(self, python, folder):
        self.python, self.folder = python, folder
        variables = {name: it for name, it in os.environ.items() if not name.startswith("FTBUS_")}
        variables |= {**ON_LOOPBACK, "FTBUS_URL": f"ipc://{folder}/no-bus", "FTBUS_JOB": "train"}
        self._variables = variables
        self._server = ForkServer(python, *_PRELOADED, environment=variables)
        self._forks = []
        self._references = {}

    def fork(self, argv, output, **variables):
        with output.open("ab") as file:
            process = self._server.popen(
                [self.python, *argv],
                env=self._variables | {name: str(it) for name, it in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._forks.append(process)
        return process.pid

    def run_plainly(self, argv, output, size, **variables):
        """With no wrapper and no bus."""
        world = {"WORLD_SIZE": size, "MASTER_PORT": free_port(), **variables}
        pids = [self.fork(argv, output, RANK=rank, **world) for rank in range(size)]
        until_blocking(lambda: not any(map(processes.look_up, pids)), 10 * PATIENCE_S)

    def undisturbed(self, size, **settings):
        ignored = ("traps", "watched", "timeout", "hang_timeout", "prelude", "backend")
        settings = {name: value for name, value in settings.items() if name not in ignored}
        if (key := json.dumps([size, settings], sort_keys=True)) not in self._references:
            log = TrainingLog(self.folder, **settings)
            self.run_plainly([TRAINER, log.folder], log.folder / "output", size)
            assert len(log.results) == size, log.output
            self._references[key] = log
        return self._references[key]

    def end_forks(self):
        for each in self._forks:
            each.kill()
            each.wait()
        self._forks.clear()

    def close(self):
        self.end_forks()
        self._server.close()


class PlayedWrapper:
    """Stands for one rank's wrapper: its socket, its process, and the memory that it keeps."""

    def __init__(self, job, rank):
        self.job, self.rank = job, rank
        self.folder = job.folder / str(rank)
        self.folder.mkdir()
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(str(self.folder / channel.RECOVERY_SOCKET))
        self.listener.listen()
        self.listener.settimeout(PATIENCE_S)
        self.memory = {}
        self.channel = None

    def start(self):
        job, self.state = self.job, None
        variables = {"FTBUS_WRAPPER": self.folder, "FTBUS_GENERATION": job.generation}
        variables |= {"RANK": self.rank, "WORLD_SIZE": len(job.wrappers), **job.variables}
        self.pid = job.forker.fork([TRAINER, job.folder], job.folder / "output", **variables)

    def attach(self):
        decoder = msgspec.json.Decoder(channel.FromProgram)
        self.channel = channel.RecoveryChannel(self.listener.accept()[0], decoder)
        self.job.selector.register(self.channel.socket, selectors.EVENT_READ, self)
        for name, descriptor in self.memory.items():
            self.channel.send(channel.KeptMemory(name), descriptor)

    def hear(self):
        try:
            message, descriptor = self.channel.receive()
        except EOFError:
            self.job.selector.unregister(self.channel.socket)
            self.channel.close()
            self.channel = None
            return
        if isinstance(message, channel.KeptMemory):
            self.memory[message.name] = descriptor
        else:
            self.state = message
            self.job.heard.append((self.rank, message))

    def forget_memory(self):
        while self.memory:
            os.close(self.memory.popitem()[1])

    def is_(self, *kinds):
        return isinstance(self.state, kinds)

    @property
    def dead(self):
        return self.channel is None and not self.is_(channel.Finished)

    @property
    def stopped(self):
        return (found := processes.look_up(self.pid)) and found.stopped


class PlayedJob(TrainingLog):
    """A job whose recoveries the test conducts. A rank that is stopped stays so, as a lost node."""

    def __init__(self, forker, size, variables=(), **settings):
        super().__init__(forker.folder, **settings)
        self.forker, self.settings, self.variables = forker, settings, dict(variables)
        self.generation, self.heard = 0, []
        self.selector = selectors.DefaultSelector()
        self.wrappers = [PlayedWrapper(self, rank) for rank in range(size)]

    def __enter__(self):
        self._replace(self.wrappers)
        self.join()
        return self

    def __exit__(self, failure, *_):
        self.forker.end_forks()
        for each in self.wrappers:
            each.forget_memory()
            each.listener.close()
            if each.channel:
                each.channel.close()
        self.selector.close()
        if failure:
            print(self.output, *self.heard, sep="\n")

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, [each.state for each in self.wrappers]
            for key, _ in self.selector.select(0.01):
                key.data.hear()

    def _replace(self, wrappers):
        for each in wrappers:
            if each.channel:
                self.selector.unregister(each.channel.socket)
                each.channel.close()
            each.start()
        for each in wrappers:
            each.attach()
        self.until(lambda: all(each.is_(channel.Ready) for each in wrappers))

    def join(self):
        with socket.create_server(("127.0.0.1", 0)) as store:
            for each in self.wrappers:
                each.state, size = None, len(self.wrappers)
                join = channel.Join(self.generation, each.rank, size, *store.getsockname())
                each.channel.send(join, None if each.rank else store.fileno())

    def wait_for_failure(self):
        """Return False if the job finishes instead."""

        def failed():
            stuck = (channel.Parked, channel.RestartNeeded)
            return any(it.dead or it.stopped or it.is_(*stuck) for it in self.wrappers)

        self.until(lambda: failed() or not any(each.channel for each in self.wrappers))
        return failed()

    def park(self):
        self.generation += 1
        self.tell(channel.Interrupt(self.generation, "cause"))
        waiting = (channel.Parked, channel.RestartNeeded)
        self.until(lambda: all(it.dead or it.stopped or it.is_(*waiting) for it in self.wrappers))

    def tell(self, message):
        for each in self.wrappers:
            if each.channel:
                each.channel.send(message)

    def recover(self, memory_is_lost=False):
        lost = [each for each in self.wrappers if each.dead or each.stopped]
        for each in lost if memory_is_lost else ():
            each.forget_memory()
        self._replace(lost)
        self.join()

    def run(self, memory_is_lost=False):
        """Recover from every failure, and return how many there were."""
        while self.wait_for_failure():
            self.park()
            assert self.generation <= len(self.settings["traps"]), "a failure that no trap explains"
            assert not any(each.is_(channel.RestartNeeded) for each in self.wrappers)
            self.recover(memory_is_lost)
        self.wait_for_exits()
        return self.generation

    def wait_for_exits(self):

        self.until(lambda: not any(processes.look_up(each.pid) for each in self.wrappers))

    def assert_ends_as_undisturbed(self):
        assert self.sprung == len(self.settings["traps"])
        assert self.results == self.forker.undisturbed(len(self.wrappers), **self.settings).results
        assert "exactly" not in self.output
