"""On healthy hardware, a job ends as it would without `ftbus run`.

Each way to launch a job meets each happening twice, with the wrapper and without. The two runs must
have the same exit status, output and files, apart from what docs/reference/workloads.md lists.
"""

import asyncio
import contextlib
import os
import re
import signal
from typing import NamedTuple

import pytest

from tests.slurm.rig import running_slurm
from tests.support.needs import program
from tests.support.netns import private_network
from tests.support.waiting import until
from tests.workload.launchers import (
    TRAINER,
    Traces,
    mpiexec,
    msrun,
    path_with,
    python,
    script,
    torchrun,
)
from tests.workload.rig import RUN, alive, says

pytestmark = pytest.mark.timeout(600)

HAPPENINGS = ("clean", "crash", "SIGTERM", "SIGINT", "leftover")
STAYING = "ftbus: the command has left its workers running; waiting for them"
# Each is given the wrapper's words or none, the trainer's words, and a folder for logs.
FORMS = {
    "direct": lambda run, train, _: (*run, *python(*train)),
    "script": lambda run, train, _: (*run, *script(*python(*train))),
    "torchrun-static": lambda run, train, _: (*run, *torchrun(*train)),
    "torchrun-elastic": lambda run, train, _: (*run, *torchrun(*train, elastic=True)),
    "msrun": lambda run, train, logs: (*run, *msrun(*train, logs=logs)),
    "mpiexec-inside": lambda run, train, _: (*run, *mpiexec(*python(*train))),
    "mpiexec-outside": lambda run, train, _: mpiexec(*run, *python(*train)),
    "srun": lambda run, train, logs: (
        *(program("srun"), "--ntasks=2", "--oversubscribe", f"--job-name={logs.stem}"),
        *(*run, *python(*train)),
    ),
}
MARKS = {"torchrun": "torch", "msrun": "mindspore", "mpiexec": "mpi", "srun": "slurm"}


class Outcome(NamedTuple):
    status: int
    output: list[str]
    files: dict[str, list[str]]


def marked(form):
    mark = MARKS.get(form.partition("-")[0])
    return pytest.param(form, marks=[getattr(pytest.mark, mark)] if mark else [])


async def run_job(rig, inside, slurm, form, happening, wrapped):
    name = f"{happening}-{'with' if wrapped else 'bare'}"
    traces, ranks = Traces(rig.folder / name), 1 if form in ("direct", "script") else 2
    run = (*RUN, "--") if wrapped else ()
    command = FORMS[form](run, (TRAINER, traces.folder, happening), rig.folder / f"{name}.logs")
    variables = {
        "FTBUS_URL": rig.cluster.node_url("n1"),
        "FTBUS_JOB": name,
        "FTBUS_DEVICES": "0",
        "OMP_NUM_THREADS": "1",
        "PATH": path_with(),
        "SAVE_S": "2.5" if ranks == 1 else "1.5",  # the last save outlasts an abort's grace
        "TMPDIR": str(rig.folder),
    }
    job = rig.cluster.spawn(*inside, *command, env=variables)

    def ended():
        return job.popen.poll() is not None

    await traces.training(ranks, job)
    if form == "msrun":
        await (says(job, STAYING) if wrapped else until(ended))
    if number := getattr(signal, happening, None):
        send = os.killpg if number == signal.SIGINT else os.kill  # as Ctrl-C does, and kill(1)
        if slurm:
            await slurm.run("scancel", f"--signal={happening}", f"--name={name}")
        else:
            # Without the wrapper, nothing is left of msrun but its workers.
            for pid in traces.pids("rank-*") if ended() else [job.pid]:
                send(pid, number)
        await until(lambda: ended() or traces.files(".saved"))
    traces.touch("go")
    if happening == "crash":  # last, or it would be a race whether its peer is ended or ends
        await until(lambda: not alive(traces.pids("rank-1")))
        if wrapped and form in ("mpiexec-outside", "srun"):
            await rig.bound(1, f"job={name}")
        traces.touch("crash")
    await until(ended)
    traces.touch("over")
    await traces.all_ended()
    # Launchers print times, ports, process ids and paths.
    output = re.sub(r"[0-9]+|\S*/\S*| +", "", job.output).splitlines()
    files = traces.files(".signals", ".saved", ".ended", ".done")
    files.pop("scheduler.signals", None)
    return Outcome(job.popen.returncode, sorted(filter(None, output)), files)


@pytest.mark.parametrize("form", [marked(form) for form in FORMS])
async def test_a_job_ends_as_it_does_without_the_wrapper(rig, form):
    with contextlib.ExitStack() as stack:
        slurm = stack.enter_context(running_slurm()) if form == "srun" else None
        inside = slurm.inside if slurm else stack.enter_context(private_network())
        async with asyncio.TaskGroup() as tasks:
            runs = {
                (each, wrapped): tasks.create_task(run_job(rig, inside, slurm, form, each, wrapped))
                for each in HAPPENINGS
                for wrapped in (False, True)
            }
    for happening in HAPPENINGS:
        expected, found = runs[happening, False].result(), runs[happening, True].result()
        if form == "msrun":  # the wrapper stays with the workers, and has their status
            output = sorted([*expected.output, STAYING.replace(" ", "")])
            expected = Outcome(3 if happening == "crash" else 0, output, expected.files)
        assert found == expected, happening
