"""A real slurmctld with three slurmd, in a private network. Each node has eight GRES `npu`.

It is the host's Slurm, unless FTBUS_TEST_SLURM names one that .ci/install/slurm.sh has unpacked.
"""

import asyncio
import contextlib
import os
import pwd
import shlex
import subprocess
import tempfile
from pathlib import Path

from ftbus.hostlist import expand
from tests.support.cluster import Cluster
from tests.support.needs import ROOT, absent, program
from tests.support.netns import private_network
from tests.support.waiting import PATIENCE_S, until, until_blocking

NODES = ("n1", "n2", "n3")
TIMED_OUT = "echo 'Socket timed out on send/recv operation' >&2; exit 1"

# There is no authentication, which is safe only because nothing else is in this network.
# cred_expire is also the delay before a requeued job may start, and 5 is its least value.
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
MessageTimeout=60
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
RebootProgram=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
ReturnToService=1
KillWait=1
GresTypes=npu
NodeName=DEFAULT CPUs=8 Gres=npu:910b:{chips}
NodeName=n[1-3] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7001-7003]
PartitionName=main Nodes=ALL Default=YES
PartitionName=hidden Nodes=ALL Hidden=YES
"""


_SUITE = os.environ.get("FTBUS_TEST_SLURM")
_UNPACKED = ROOT / ".tools" / "slurm" / _SUITE if _SUITE else None


def slurm_program(name):
    if _UNPACKED is None:
        return program(name)
    if not (_UNPACKED / "installed").exists():
        absent(f"no Slurm of {_SUITE}; run: bash .ci/install/slurm.sh {_SUITE}")
    return str(_UNPACKED / "bin" / name)


@contextlib.contextmanager
def running_slurm(*settings, devices="0-7"):
    """`settings` are more lines for slurm.conf, and `devices` are the chips in gres.conf."""
    daemon = slurm_program("slurmctld")
    with (
        private_network() as inside,
        tempfile.TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True) as name,
        contextlib.closing(Cluster(name)) as processes,
    ):
        folder = Path(name)
        folder.chmod(0o755)
        if _UNPACKED:
            settings = (*settings, f"PluginDir={_UNPACKED}/plugins")
            (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        files = expand(f"davinci[{devices}]")
        lines = (_CONFIGURATION.format(folder=folder, chips=len(files)), *settings, "")
        (folder / "slurm.conf").write_text("\n".join(lines))
        (folder / "gres.conf").write_text(f"Name=npu Type=910b File={folder}/davinci[{devices}]\n")
        for file in files:
            (folder / file).touch()
        inside = [*inside, "env", f"SLURM_CONF={folder}/slurm.conf"]
        controller = processes.spawn(*inside, daemon, "-D", "-c")
        controller.wait_for("Running as primary controller")
        slurm = Slurm(inside, controller, processes)
        for node in NODES:
            (folder / f"spool-{node}").mkdir()
            slurm.start_slurmd(node)
        until_blocking(slurm.is_idle)
        try:
            yield slurm
        finally:
            slurm.cancel_jobs()


class Slurm:
    """What a user or an administrator does."""

    def __init__(self, inside, controller, processes):
        self.inside, self.controller, self.processes = inside, controller, processes
        self.folder, self.slurmd = processes.folder, {}
        # Found once: a test may put its own in front of them on the PATH.
        names = ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "slurmd", "slurmstepd")
        self.programs = {name: slurm_program(name) for name in names}

    @property
    def version(self):
        """Such as (24, 11)."""
        return tuple(map(int, self.run_blocking("sinfo", "-V").split()[1].split(".")[:2]))

    def start_slurmd(self, node, *flags):
        """With the flag -b, it reports that its node has just booted."""
        daemon = (self.programs["slurmd"], "-D", "-d", self.programs["slurmstepd"])
        self.slurmd[node] = self.processes.spawn(*self.inside, *daemon, "-N", node, *flags)
        return self.slurmd[node]

    def command(self, name, user="root"):
        """The words that run one of Slurm's programs inside its network."""
        if user == "root":
            return [*self.inside, self.programs[name]]
        entry = pwd.getpwnam(user)
        # It may read anything, because an unpacked Slurm can lie in a folder that is closed to it.
        ids = (f"--reuid={entry.pw_uid}", f"--regid={entry.pw_gid}", "--clear-groups")
        reading = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
        return [*self.inside, "setpriv", *ids, *reading, self.programs[name]]

    def run_blocking(self, name, *arguments, check=True, input=None, user="root"):
        done = subprocess.run(
            [*self.command(name, user), *map(str, arguments)],
            input=input,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            env={"PATH": f"{Path(self.programs['sbatch']).parent}:{os.defpath}"},
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    async def run(self, *command, **options):
        return await asyncio.to_thread(self.run_blocking, *command, **options)

    def is_idle(self):
        return self.run_blocking("sinfo", "-h", "-o", "%T %D") == f"idle {len(NODES)}"

    def cancel_jobs(self):
        """A job's processes outlive slurmd, so they must be ended while it still runs."""

        def cancelled():
            if jobs := self.run_blocking("squeue", "--all", "-h", "-o", "%A").split():
                self.run_blocking("scancel", *jobs, check=False)
            return not jobs

        if all(each.popen.poll() is None for each in (self.controller, *self.slurmd.values())):
            with contextlib.suppress(AssertionError):  # Slurm may have lost touch with a step
                until_blocking(cancelled, timeout=10)

    def clear(self):
        def cleared():
            if jobs := self.run_blocking("squeue", "--all", "-h", "-o", "%A").split():
                self.run_blocking("scancel", *jobs, check=False)
            for node in self.run_blocking("sinfo", "-hR", "-o", "%N").split():
                self.run_blocking("scontrol", "update", f"NodeName={node}", "State=RESUME")
            return not jobs and self.is_idle()

        self.run_blocking("scontrol", "cancel_reboot", "n[1-3]", check=False)
        until_blocking(cleared)

    async def submit(self, script, *options, state="RUNNING", user="root"):
        common = ("--parsable", "--chdir=/", "--output=/dev/null")
        script = f"#!/bin/sh\n{script}\n"
        job = await self.run("sbatch", *common, *options, input=script, user=user)
        await self.reaches(job, state)
        return job

    async def field(self, job, name):
        """Of exactly that id, though it may also be an array's or a heterogeneous job's."""
        listed = await self.run("squeue", "-ahr", "-tall", f"-j{job}", "-O", f"JobID,{name}:0")
        rows = (line.split(maxsplit=1) for line in listed.splitlines())
        return next((row[-1] for row in rows if row[0] == str(job) and row[1:]), None)

    async def reaches(self, job, state):
        async def there():
            return await self.field(job, "State") == state

        await until(there)

    async def restarts(self, job):
        return int(await self.field(job, "RestartCnt"))

    async def drain(self, node, reason, state="DRAIN"):
        await self.run(
            "scontrol", "update", f"NodeName={node}", f"State={state}", f"Reason={reason}"
        )

    async def resume(self, node):
        await self.run("scontrol", "update", f"NodeName={node}", "State=RESUME")

    async def states(self, node):
        """The node's base state and its flags."""
        listed = await self.run("sinfo", "-hN", "-pmain", f"-n{node}", "-O", "StateComplete:0")
        return set(listed.lower().split("+"))

    async def flag_becomes(self, node, flag, present=True):
        async def so():
            return (flag in await self.states(node)) == present

        await until(so)

    async def reason(self, node):
        """Why the node is drained or down. Empty if it is in service."""
        return await self.run("sinfo", "-hR", "-pmain", f"-n{node}", "-O", "Reason:0")

    async def reason_becomes(self, node, wanted):
        async def so():
            return wanted(await self.reason(node))

        await until(so)


class Clients:
    """Slurm's programs for the scheduler's PATH: the real ones, but recorded and steerable."""

    def __init__(self, slurm, folder, user="root"):
        self.folder = folder
        folder.mkdir()
        (folder / "calls").touch()
        self.path = f"{folder}{os.pathsep}{os.environ['PATH']}"
        for name in ("sinfo", "squeue", "scontrol", "scancel"):
            self.steer(name)
            (folder / name).write_text(
                f'#!/bin/sh\nprintf "%s\\n" "{name} $*" >> {folder}/calls\n'
                f'verb=$1; set -- {shlex.join(slurm.command(name, user))} "$@"\n'
                f'[ "$verb" = show ] || . {folder}/{name}.hook\nexec "$@"\n'
            )
            (folder / name).chmod(0o755)

    def steer(self, name, shell=""):
        """`shell` runs first, with the real command as "$@". `scontrol show` is never steered."""
        (self.folder / "next").write_text(shell + "\n")
        (self.folder / "next").replace(self.folder / f"{name}.hook")

    def calls(self, start=""):
        lines = (self.folder / "calls").read_text(errors="replace").splitlines()
        return [line for line in lines if line.startswith(start)]

    def changes(self):
        calls = self.calls(("scontrol", "scancel"))
        return [call for call in calls if not call.startswith("scontrol show ")]

    async def polls(self, count=3):
        """Lets the scheduler look at Slurm, and decide, that many more times."""

        def looks():
            return sum("--nodes=" not in call for call in self.calls("sinfo"))

        wanted = looks() + count + 1
        await until(lambda: looks() >= wanted)
