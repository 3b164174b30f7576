"""`ftbus job`: submits, lists and kills jobs of the built-in scheduler, and prints their logs."""

import asyncio
import shlex
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from pydantic_core import to_jsonable_python

import ftbus
from ftbus import catalog
from ftbus.cli.eventline import event_line
from ftbus.cli.options import AsJson, CredentialsFile, Url, option, pairs, size
from ftbus.cli.output import print_json, print_table, say
from ftbus.cli.text import escape_controls
from ftbus.hostlist import compress, expand_all
from ftbus_agents.scheduler import submissions
from ftbus_agents.scheduler.builtin.lifecycle import ENDING_S
from ftbus_agents.scheduler.builtin.reports import JobReport
from ftbus_agents.scheduler.client import Client
from ftbus_agents.scheduler.logs import fetch_log

scheduling = catalog.scheduling
T = TypeVar("T")

_TAIL_BYTES = 2**20

job = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME")]


def _repeatable(metavar: str, help: str) -> Any:
    return option(metavar, f"{help}; repeatable.")


def _on_bus(
    url: str | None,
    credentials: Path | None,
    work: Callable[[ftbus.Bus], Awaitable[T]],
    role: str | None = "operator",
) -> T:
    """Connect to the bus, run `work` on it, and return its result."""

    async def main() -> T:
        async with ftbus.connect(url, credentials=credentials, name="cli", role=role) as bus:
            return await work(bus)

    return asyncio.run(main())


def _show(event: ftbus.Event, as_json: bool) -> None:
    if as_json:
        print_json(event.model_dump(mode="json"))
    elif scheduling.JOB_SUBMITTED.matches(event):
        say(f"Submitted {event.job}")
    elif outcome := scheduling.JOB_FINISHED.read(event):
        say(f"{event.job} has finished: {outcome.state}")
    else:
        say(event_line(event))


@job.command(context_settings={"allow_interspersed_args": False})
def submit(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    name: Annotated[
        str, typer.Option(help="The job's name, which no other unfinished job may have.")
    ],
    ranks: Annotated[
        int, typer.Option(min=1, help="How many processes. All start together, or none does.")
    ] = 1,
    chips: Annotated[int, typer.Option(min=1, help="Chips for each rank.")] = 1,
    cores: Annotated[
        int, typer.Option(min=0, help="CPU cores for each rank; counted, not enforced.")
    ] = 0,
    memory: Annotated[
        int,
        option("SIZE", "Memory for each rank, such as 16G; counted, not enforced.", parser=size),
    ] = 0,
    queue: Annotated[str, typer.Option(help="The queue to wait in.")] = scheduling.DEFAULT,
    partition: Annotated[
        str, typer.Option(help="The nodes whose label `partition` has this value.")
    ] = scheduling.DEFAULT,
    priority: Annotated[int, typer.Option(help="Higher goes first.")] = 0,
    retries: Annotated[
        int,
        typer.Option(
            min=0, help="Restarts after the job's own failures. Hardware faults use none."
        ),
    ] = 0,
    recover: Annotated[
        bool, typer.Option("--recover", help="Run each rank under `ftbus run --recover`.")
    ] = False,
    spares: Annotated[
        int, option("N", "Keep standbys for the ranks of this many reset groups.", min=0)
    ] = 0,
    label: Annotated[list[str] | None, _repeatable("K=V", "Only nodes with this label")] = None,
    host: Annotated[list[str] | None, _repeatable("HOSTS", "Prefer these nodes")] = None,
    rack: Annotated[list[str] | None, _repeatable("RACKS", "Prefer these racks")] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Use only the nodes of --host and --rack.")
    ] = False,
    avoid: Annotated[list[str] | None, _repeatable("NAMES", "Never these nodes or racks")] = None,
    spread: Annotated[
        str | None,
        option("LABEL", "Spread the ranks over this label's values, instead of packing them."),
    ] = None,
    weight: Annotated[list[str] | None, _repeatable("VALUE=N", "A weight for --spread")] = None,
    chdir: Annotated[Path, option("DIR", "Where the ranks start. Default: here.")] = Path(),
    env: Annotated[list[str] | None, _repeatable("K=V", "A variable for the ranks")] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Follow the job, and exit 1 unless it succeeds.")
    ] = False,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Submit a job to the built-in scheduler.

    Example: ftbus job submit --name llama --ranks 16 --wait -- python train.py
    """
    with submissions.validating():
        need = {
            "count": ranks,
            "each": {"chips": chips, "cores": cores, "memory_mb": -(-memory // 2**20)},
            "labels": pairs(label, "--label"),
            "hosts": expand_all(host or ()),
            "racks": expand_all(rack or ()),
            "strict": strict,
            "avoid": expand_all(avoid or ()),
            "spread": spread,
            "weights": pairs(weight, "--weight"),
        }
        submission = scheduling.Submission(
            queue=queue,
            partition=partition,
            priority=priority,
            retries=retries,
            need=scheduling.Need.model_validate(need),
            launch=scheduling.Launch(
                command=tuple(command),
                folder=str(chdir.absolute()),
                environment=pairs(env, "--env"),
                recover=recover or None,
            ),
            spares=spares or None,
        )

    async def work(bus: ftbus.Bus) -> ftbus.Event:
        event = submitted = await submissions.submit(bus, name, submission)
        _show(submitted, as_json)
        if wait:
            async for event in submissions.follow(bus, submitted):
                _show(event, as_json)
        return event

    outcome = scheduling.JOB_FINISHED.read(_on_bus(url, credentials, work))
    if outcome and outcome.state == "killed":
        raise ftbus.BusError(f"{name} was killed")
    if outcome and outcome.state == "failed":
        rank = "" if outcome.rank is None else f" --rank {outcome.rank}"
        logs = f"ftbus job logs {shlex.quote(name)}{rank}"
        raise ftbus.BusError(f"{name} failed: {outcome.reason}; see `{logs}`")


@job.command("list")
def list_jobs(
    finished: Annotated[bool, typer.Option("--all", help="Finished jobs too.")] = False,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """List the jobs that wait or run, and why each waits.

    Example: ftbus job list --all
    """
    jobs = _on_bus(url, credentials, lambda bus: Client(bus).jobs(finished=finished), None)
    if as_json:
        print_json(to_jsonable_python(jobs))
    elif not jobs:
        say("no jobs")
    else:
        print_table(
            ("NAME", "STATE", "USER", "QUEUE", "RANKS", "ATTEMPT", "NODES", "REASON"),
            (
                (j.name, j.state, j.user, j.queue, j.ranks, j.attempt, compress(j.nodes), _why(j))
                for j in jobs
            ),
        )


def _why(job: JobReport) -> str:
    if job.standbys or job.standbys_missing:
        wanted = (job.standbys or 0) + (job.standbys_missing or 0)
        return "; ".join(filter(None, [job.reason, f"standbys: {job.standbys} of {wanted}"]))
    return f"{job.reason}; last attempt: {job.last_end}" if job.last_end else job.reason


@job.command()
def logs(
    name: Name,
    rank: Annotated[int, typer.Option(min=0, help="Whose output to print.")] = 0,
    attempt: Annotated[str | None, typer.Option(help="Default: the latest.")] = None,
    tail: Annotated[
        int, option("SIZE", "Print at most this much, from the end.", parser=size)
    ] = _TAIL_BYTES,
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Print what a rank has written, from whichever node ran it.

    Example: ftbus job logs llama --rank 3 --tail 10K
    """
    if tail == 0:
        raise ftbus.InvalidInput("--tail must be more than 0")
    log = _on_bus(url, credentials, lambda bus: fetch_log(bus, name, attempt, rank, tail))
    if as_json:
        print_json(log._asdict())
        return
    if log.offset:
        typer.echo(f"ftbus: {log.offset:,} earlier bytes are left out; see --tail", err=True)
    for line in log.text.splitlines():
        print("\t".join(map(escape_controls, line.split("\t"))))


@job.command()
def kill(
    name: Name, url: Url = None, credentials: CredentialsFile = None, as_json: AsJson = False
) -> None:
    """End a job's ranks, or take it out of its queue.

    Example: ftbus job kill llama
    """

    async def work(bus: ftbus.Bus) -> ftbus.Event:
        submitted = await submissions.find(bus, name)
        await submissions.stop(bus, submitted, scheduling.Outcome(state="killed"))
        try:
            async with asyncio.timeout(ENDING_S + 10):
                return await submissions.wait_until_finished(bus, submitted)
        except TimeoutError:
            raise ftbus.BusError(
                f"{name} will be killed, but no scheduler is running now"
            ) from None

    _show(_on_bus(url, credentials, work), as_json)


@job.command()
def queues(url: Url = None, credentials: CredentialsFile = None, as_json: AsJson = False) -> None:
    """Show each queue's chips, and each user's part. --json has cores and memory too.

    Example: ftbus job queues
    """
    rows = _on_bus(url, credentials, lambda bus: Client(bus).queues(), None)
    if as_json:
        print_json(to_jsonable_python(rows))
        return
    print_table(
        ("PARTITION", "QUEUE", "USER", "GUARANTEE", "CEILING", "USED", "PENDING", "RESERVED"),
        (
            (
                row.partition,
                row.queue + " (stopped)" * row.stopped,
                row.user,
                *(None if row.user else each.chips for each in (row.guarantee, row.ceiling)),
                *(each.chips for each in (row.used, row.pending, row.reserved)),
            )
            for row in rows
        ),
    )
