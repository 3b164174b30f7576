"""Submits, stops and waits for jobs of the built-in scheduler, for `ftbus job` and `Client`."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

import msgspec
from pydantic import ValidationError

import ftbus
from ftbus import catalog, limits
from ftbus.arguments import bad_argument, show
from ftbus.errors import first_field_error
from ftbus.launcher_names import is_launcher
from ftbus_agents.fleet.reading import history, snapshot
from ftbus_agents.scheduler.builtin import names
from ftbus_agents.scheduler.builtin.accounting import rejection_reason
from ftbus_agents.scheduler.builtin.jobs import SubmittedJob
from ftbus_agents.scheduler.builtin.lifecycle import stop_draft
from ftbus_agents.scheduler.builtin.reports import JobReport, configured_queues, job_report

scheduling = catalog.scheduling

# Each node's order carries the command too, beside that node's ranks.
_LAUNCH_BYTES = 32 * 1024
_ADOPTED_S = 120.0  # after a restore, agents and the scheduler have put a running job back by then
_JOB_NAME = rf"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{{0,{limits.NAME_CHARS}}}"


@contextlib.contextmanager
def validating() -> Iterator[None]:
    """Raise InvalidInput if a payload built in the block rejects one of the caller's values."""
    try:
        yield
    except ValidationError as error:
        invalid = first_field_error(error)
        raise ftbus.InvalidInput(
            f"bad {invalid.place} {show(invalid.given)}: {invalid.reason}"
        ) from None


def checked_job_name(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(_JOB_NAME, name)):
        rule = f"text of at most {limits.NAME_CHARS} characters, with no control characters"
        raise bad_argument("a job's name", rule, name)
    return name


def check_sendable(payload: catalog.Payload) -> None:
    """Name the field whose value pydantic takes, but no event can carry."""
    for name, value in payload:
        if isinstance(value, catalog.Payload):
            check_sendable(value)
            continue
        try:
            msgspec.msgpack.encode(value)
        except (OverflowError, UnicodeError):
            raise bad_argument(name, "valid Unicode, or a number of 64 bits", value) from None


def check_need(need: scheduling.Need) -> None:
    if not any(need.each.model_dump().values()):
        raise ftbus.InvalidInput("a rank needs some chips, cores or memory")
    if need.strict and not (need.hosts or need.racks):
        raise ftbus.InvalidInput("strict locality needs hosts or racks")
    if need.weights and need.spread is None:
        raise ftbus.InvalidInput("weights need a label to spread over")


def check_launch(launch: scheduling.Launch) -> None:
    if len(launch.model_dump_json().encode()) > _LAUNCH_BYTES:
        raise ftbus.InvalidInput("the command and its variables are over 32 KiB; use a script")
    if launch.recover and is_launcher(launch.command):
        raise ftbus.InvalidInput(
            "--recover goes around each rank, and not around a launcher."
            " Submit the program itself, with --ranks"
        )


async def submit(bus: ftbus.Bus, name: str, submission: scheduling.Submission) -> ftbus.Event:
    """Check the submission and publish it. Raise Conflict if an unfinished job has the name."""
    if not checked_job_name(name).strip():
        raise ftbus.InvalidInput("a job needs a name")
    check_sendable(submission)
    if submission.need:
        check_need(submission.need)
    if submission.launch:
        check_launch(submission.launch)
    if submission.spares and not (submission.launch and submission.launch.recover):
        raise ftbus.InvalidInput("--spares needs --recover")
    if submission.spares and not (submission.need and submission.need.each.chips):
        raise ftbus.InvalidInput("--spares needs ranks that have chips")
    fleet = await snapshot(bus, "name=NPU_INVENTORY|QUEUES_CONFIGURED")
    queues = configured_queues(fleet)
    if queues and (reason := rejection_reason(queues, submission.queue)):
        raise ftbus.InvalidInput(reason)
    # With an owner, no other user can take the name or read the command while the job waits.
    users = {each.payload.runs_jobs_as for each in fleet.all(catalog.npu.NPU_INVENTORY)} - {None}
    draft = scheduling.JOB_SUBMITTED.draft(
        submission,
        job=name,
        owner=users.pop() if len(users) == 1 else None,
        condition=names.JOB.name(name),
        expect="absent",
    )
    try:
        return await bus.send(draft)
    except ftbus.Conflict:
        raise ftbus.Conflict(f"a job named {name!r} has not finished; use another name") from None


async def find(bus: ftbus.Bus, name: str) -> ftbus.Event:
    """Return the JOB_SUBMITTED event of the unfinished job of this name."""
    checked_job_name(name)
    fleet = await snapshot(bus, f"name=JOB_SUBMITTED,job={ftbus.quote(name)}")
    if found := fleet.get(scheduling.JOB_SUBMITTED, None, names.JOB.name(name)):
        return found.event
    raise ftbus.InvalidInput(f"no job named {name!r} is waiting or running; see `ftbus job list`")


async def stop(bus: ftbus.Bus, submitted: ftbus.Event, outcome: scheduling.Outcome) -> None:
    """Ask the scheduler to end the job. If it is already being stopped, that outcome stands."""
    with contextlib.suppress(ftbus.Conflict):
        await bus.send(stop_draft(submitted, outcome))


async def follow(bus: ftbus.Bus, submitted: ftbus.Event) -> AsyncIterator[ftbus.Event]:
    """Yield the job's changes of state, up to the event that closes its submission.

    Raise BusError if a restore or a wipe loses the job, and no node gives it back.
    """
    steps = "JOB_WAITING|JOB_STARTED|JOB_RESCHEDULED|JOB_FINISHED"
    wanted = f"name={steps},job={ftbus.quote(submitted.job or '')}"
    origin, log_id = _origin(submitted), bus.log_id
    async with bus.subscribe(wanted, start=submitted.seq) as events:
        while True:
            try:
                async with asyncio.timeout(None if log_id == bus.log_id else _ADOPTED_S):
                    event = await anext(events)
            except ftbus.EventsMissed:
                continue
            except TimeoutError:
                log_id = bus.log_id
                await _check_not_lost(bus, submitted)
                continue
            # A restore can bring back an earlier job of the same name.
            is_ours = event.attempt is None or names.is_attempt_of(origin.seq, event.attempt)
            if event.job == submitted.job and is_ours:
                yield event
                if event.key == submitted.key:
                    return


def _origin(submitted: ftbus.Event) -> scheduling.Origin:
    spec = scheduling.JOB_SUBMITTED.read(submitted)
    return scheduling.origin_of(submitted, spec or scheduling.Submission())


async def _check_not_lost(bus: ftbus.Bus, submitted: ftbus.Event) -> None:
    with contextlib.suppress(ftbus.InvalidInput):
        if _origin(await find(bus, submitted.job or "")).id == _origin(submitted).id:
            return
    raise ftbus.BusError(
        f"the broker's store was restored or wiped, and {submitted.job} is not in it."
        " If it was running, it will be adopted; see `ftbus job list` before you submit it again"
    )


async def wait_until_finished(bus: ftbus.Bus, submitted: ftbus.Event) -> ftbus.Event:
    """Return the event that closes the job's submission, once there is one."""
    return [event async for event in follow(bus, submitted)][-1]


async def finished_jobs(bus: ftbus.Bus) -> list[JobReport]:
    """Report on the finished jobs that the log still has."""
    reports, unfinished = [], {}
    for event in await history(bus, "name=JOB_SUBMITTED|JOB_FINISHED"):
        if event.job and (spec := scheduling.JOB_SUBMITTED.read(event)):
            unfinished[event.key] = job_report(SubmittedJob(event.job, event, spec))
        elif (end := scheduling.JOB_FINISHED.read(event)) and event.key in unfinished:
            report = unfinished.pop(event.key)
            reports.append(
                replace(report, state=end.state, attempt=event.attempt, reason=end.reason)
            )
    return reports
