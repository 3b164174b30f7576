"""Fetches a rank's output from its node's agent, over the bus."""

import asyncio
import base64
import contextlib
from typing import NamedTuple

import ftbus
from ftbus import catalog
from ftbus_agents.fleet.reading import history, snapshot
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.scheduler.builtin.layout import decode_placement

scheduling = catalog.scheduling

_ANSWER_S = 20.0
_GRANTS = (scheduling.JOB_STARTED, scheduling.CONTAINERS_GRANTED)


class RankLog(NamedTuple):
    """The end of one rank's output. `ftbus job logs --json` prints these fields."""

    job: str
    attempt: str
    rank: int
    node: str
    offset: int  # the number of bytes that come before `text`
    text: str


async def fetch_log(bus: ftbus.Bus, job: str, attempt: str | None, rank: int, tail: int) -> RankLog:
    """Fetch at most the last `tail` bytes that a rank has written so far.

    If standbys have taken the rank, their output follows that of the processes before them. Those
    whose nodes are silent are left out.
    """
    attempt, nodes = await _locate(bus, job, attempt)
    size = len(nodes)
    standbys, takers = await _find_standbys(bus, job, attempt, rank)
    nodes |= standbys
    if rank not in nodes:
        raise ftbus.InvalidInput(f"{job} has no rank {rank}; it has 0 to {size - 1}")
    *earlier, last = rank, *takers
    log = await _fetch_output(bus, job, attempt, last, nodes[last], tail)
    fleet = await snapshot(bus, "name=NPU_INVENTORY|CLIENT_LOST") if earlier else Fleet()
    for number in reversed(earlier):
        node, left = fleet.node(nodes[number]), tail - len(log.text.encode())
        if log.offset or left <= 0:
            break
        if node.inventory and not node.lost:
            with contextlib.suppress(ftbus.BusError):  # that node may well be the one that failed
                before = await _fetch_output(bus, job, attempt, number, node.name, left)
                log = log._replace(offset=before.offset, text=before.text + log.text)
    return log._replace(rank=rank)


async def _find_standbys(
    bus: ftbus.Bus, job: str, attempt: str, rank: int
) -> tuple[dict[int, str], list[int]]:
    """Return the node of each process that has been reported, and those that took this rank."""
    kind = scheduling.RANKS_REPORTED
    wanted = f"name={kind.name},job={ftbus.quote(job)}"
    still_open = [each.event for each in (await snapshot(bus, wanted)).all(kind)]
    nodes: dict[int, str] = {}
    taken_at: dict[int, float] = {}
    for event in (*await history(bus, wanted), *still_open):
        if (event.job, event.attempt) == (job, attempt) and (report := kind.read(event)):
            nodes |= dict.fromkeys(report.statuses, event.node or "")
            takeovers = (report.takeovers or {}).items()
            taken_at |= {at: each.time for at, each in takeovers if each.rank == rank}
    return nodes, sorted(taken_at.keys() & nodes.keys(), key=taken_at.__getitem__)


async def _fetch_output(
    bus: ftbus.Bus, job: str, attempt: str, rank: int, node: str, tail: int
) -> RankLog:
    """Fetch the end of the output of the process that was started with this number."""
    data = bytearray()
    start, offset, end = 0, -tail, None
    while end is None or offset < end:
        request = scheduling.LogRequest(rank=rank, offset=offset)
        draft = scheduling.LOG_REQUESTED.draft(request, node=node, job=job, attempt=attempt)
        part = await _wait_for_answer(bus, await bus.send(draft))
        if part.error:
            raise ftbus.BusError(f"{node} has no output of rank {rank}: {part.error}")
        if not (chunk := base64.b64decode(part.base64)):
            break
        if not data:
            start = part.offset
        data += chunk
        offset, end = part.offset + len(chunk), end or part.size
    return RankLog(job, attempt, rank, node, start, data.decode(errors="replace"))


async def _locate(bus: ftbus.Bus, job: str, attempt: str | None) -> tuple[str, dict[int, str]]:
    """Return the attempt, by default the latest, and the node of each of its ranks."""
    wanted = f"name={'|'.join(kind.name for kind in _GRANTS)},job={ftbus.quote(job)}"
    fleet = await snapshot(bus, wanted)  # an open one outlives the log's retention
    events = [each.event for kind in _GRANTS for each in fleet.all(kind)]
    grants = {
        event.attempt: grant
        for event in sorted([*events, *await history(bus, wanted)], key=lambda each: each.seq)
        for kind in _GRANTS
        if event.job == job and event.attempt and (grant := kind.read(event)) and grant.placement
    }
    if not grants:
        raise ftbus.InvalidInput(f"no job named {job!r} has started; see `ftbus job list --all`")
    attempt = attempt or list(grants)[-1]
    if attempt not in grants:
        raise ftbus.InvalidInput(f"{job} has no attempt {attempt!r}; it has {', '.join(grants)}")
    nodes = decode_placement(grants[attempt].placement).nodes
    return attempt, {rank: node for node, ranks in nodes.items() for rank in ranks}


async def _wait_for_answer(bus: ftbus.Bus, asked: ftbus.Event) -> scheduling.LogPart:
    wanted = f"name={scheduling.LOG_SENT.name},cause={ftbus.quote(asked.id)}"
    try:
        async with asyncio.timeout(_ANSWER_S), bus.subscribe(wanted, start=asked.seq) as answers:
            while True:
                answer = await anext(answers)
                if answer.node == asked.node and (part := scheduling.LOG_SENT.read(answer)):
                    return part
    except TimeoutError:
        raise ftbus.BusError(f"the agent of {asked.node} does not answer") from None
