"""The ways in which people start a job, each around trainer.py, and what that leaves behind."""

import os
import shlex
import sys
from pathlib import Path

from tests.support.waiting import until
from tests.workload.rig import alive, environment

TRAINER = Path(__file__).with_name("trainer.py")
SLOW_START_S = 240  # several launchers may be importing their frameworks at once
_MPI_FLAGS = {
    "mpich": ("-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1"),
    "openmpi": ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
}
_ports = iter(range(29500, 32000))  # in a network of the test's own


def python(*arguments):
    return sys.executable, *arguments


def script(*command):
    """With a trap, bash catches every signal that would end it, but dies of it all the same."""
    lines = f"trap 'echo cleaning up' EXIT; {shlex.join(map(str, command))} && echo finished"
    return "bash", "-c", lines


def torchrun(*arguments, elastic=False):
    port = next(_ports)
    static = f"--nnodes 1 --node_rank 0 --master_addr 127.0.0.1 --master_port {port}"
    dynamic = (
        f"--nnodes 1:2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{port} --rdzv_id {port}"
        " --rdzv_conf last_call_timeout=1 --local_addr 127.0.0.1"
    )
    flags = (dynamic if elastic else static).split()
    return environment("torch") / "torchrun", "--nproc_per_node", 2, *flags, *arguments


def msrun(*arguments, logs, join=False):
    flags = f"--worker_num 2 --local_worker_num 2 --master_port {next(_ports)} --log_dir {logs}"
    joining = ("--join", "True") if join else ()
    return environment("mindspore") / "msrun", *flags.split(), *joining, *arguments


def path_with(programs=None):
    """msrun starts whichever `python` is on the PATH."""
    return f"{programs or Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def mpiexec(*command, kind="mpich"):
    return environment(kind) / "mpiexec", *_MPI_FLAGS[kind], "-n", 2, *command


class Traces:
    """The folder of one run of trainer.py."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def pids(self, pattern="*"):
        return [int(path.read_text()) for path in sorted(self.folder.glob(f"{pattern}.pid"))]

    async def training(self, ranks, job=None):
        def failed():
            return job and job.popen.poll()

        await until(lambda: len(self.pids("rank-*")) == ranks or failed(), SLOW_START_S)
        assert not failed(), job.output

    async def all_ended(self):
        await until(lambda: not alive(self.pids()))

    def touch(self, name):
        (self.folder / name).touch()

    def files(self, *suffixes):
        paths = sorted(self.folder.iterdir())
        return {path.name: path.read_text().split() for path in paths if path.suffix in suffixes}
