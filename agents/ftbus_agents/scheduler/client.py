"""A client of the built-in scheduler, for programs that ask for containers as they go."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence

import ftbus
from ftbus import catalog
from ftbus.arguments import bad_argument, checked_flag, checked_type
from ftbus_agents.fleet.reading import snapshot
from ftbus_agents.scheduler import submissions
from ftbus_agents.scheduler.builtin import reports
from ftbus_agents.scheduler.builtin.reports import Container, JobReport, NodeReport, QueueReport
from ftbus_agents.scheduler.clientjob import Job

scheduling = catalog.scheduling


class Client:
    """Creates and kills jobs of the built-in scheduler, and reports on jobs, queues and nodes.

    Creating and killing need a bus with an operator's or a controller's rights. The reports need
    only a reader's.
    """

    def __init__(self, bus: ftbus.Bus) -> None:
        self._bus = checked_type(bus, ftbus.Bus, "bus", "a Bus, from `ftbus.connect`")

    @contextlib.asynccontextmanager
    async def create_job(
        self,
        name: str,
        *,
        queue: str = scheduling.DEFAULT,
        partition: str = scheduling.DEFAULT,
        priority: int = 0,
        coordinator: scheduling.Resources | None = None,
    ) -> AsyncIterator[Job]:
        """Create a job, and wait until the scheduler has admitted it.

        Leaving the block finishes the job: as succeeded, or as failed if the block raised.
        `coordinator` is what the calling program itself uses, like YARN's ApplicationMaster. The
        queue counts it, but it is not placed on a node.
        """
        # A payload ignores the fields that it does not know, so a misspelt one would count as 0.
        if (
            isinstance(coordinator, dict)
            and coordinator.keys() - scheduling.Resources.model_fields.keys()
        ):
            raise bad_argument("coordinator", "Resources(chips, cores, memory_mb)", coordinator)
        with submissions.validating():
            submission = scheduling.Submission(
                queue=queue,
                partition=partition,
                priority=priority,
                coordinator=coordinator or scheduling.Resources(),
            )
        submitted = await submissions.submit(self._bus, name, submission)
        job = Job(self._bus, submitted, priority)
        running = asyncio.create_task(job._run())
        try:
            await job._wait_until_admitted()
            yield job
            await job.finish()
        except BaseException as error:
            outcome = scheduling.Outcome(state="failed", reason=repr(error)[:1000])
            with contextlib.suppress(ftbus.BusError):  # without heartbeats, it ends by itself
                await job._stop(outcome)
            raise
        finally:
            running.cancel()
            await asyncio.wait([running])

    async def submit(
        self,
        name: str,
        command: Sequence[str],
        *,
        ranks: int = 1,
        chips: int = 1,
        folder: str = "/",
        environment: Mapping[str, str] | None = None,
        queue: str = scheduling.DEFAULT,
        partition: str = scheduling.DEFAULT,
        priority: int = 0,
        retries: int = 0,
        recover: bool = False,
        spares: int = 0,
    ) -> None:
        """Submit a job with a fixed command, as `ftbus job submit` does. It outlives the caller."""
        with submissions.validating():
            launch = {"command": command, "folder": folder, "environment": environment or {}}
            submission = {
                "queue": queue,
                "partition": partition,
                "priority": priority,
                "retries": retries,
                "spares": None if spares == 0 else spares,
                "need": {"count": ranks, "each": {"chips": chips}},
                "launch": {**launch, "recover": checked_flag(recover, "recover") or None},
            }
            checked = scheduling.Submission.model_validate(submission)
        await submissions.submit(self._bus, name, checked)

    async def kill(self, name: str) -> None:
        """Kill any job, and wait until it has finished."""
        submitted = await submissions.find(self._bus, name)
        await submissions.stop(self._bus, submitted, scheduling.Outcome(state="killed"))
        await submissions.wait_until_finished(self._bus, submitted)

    async def jobs(self, *, finished: bool = False) -> list[JobReport]:
        """List the jobs that wait or run, and with `finished` also those still in the log."""
        past = (
            await submissions.finished_jobs(self._bus) if checked_flag(finished, "finished") else []
        )
        fleet = await snapshot(self._bus, f"space={scheduling.JOB_STARTED.space}")
        nodes = await snapshot(self._bus, "name=NPU_INVENTORY|CLIENT_LOST")
        for key, condition in nodes.conditions.items():
            fleet.put(key, condition)
        return past + reports.job_reports(fleet)

    async def containers(self, job: str) -> list[Container]:
        """List a job's containers that have been granted and not released."""
        fleet = await snapshot(self._bus, f"job={ftbus.quote(submissions.checked_job_name(job))}")
        return reports.container_reports(fleet, job)

    async def queues(self) -> list[QueueReport]:
        """List the limits and the usage of each queue, and each user's part of it."""
        return reports.queue_reports(await snapshot(self._bus))

    async def nodes(self) -> list[NodeReport]:
        """List each node's state, and its healthy and free resources."""
        return reports.node_reports(await snapshot(self._bus))
