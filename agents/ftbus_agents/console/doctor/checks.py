"""Runs doctor's checks in order. One that fails never stops the others."""

import asyncio
import contextlib
import errno
import os
import socket
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import ftbus
from ftbus import catalog
from ftbus.cli.text import span
from ftbus.client.bus import CONNECT_TIMEOUT_S, PUBLISH_TIMEOUT_S, connection_of
from ftbus.client.connection import Connection
from ftbus_agents.console.broker import ask_broker
from ftbus_agents.console.doctor import results
from ftbus_agents.console.doctor.host import (
    NEW_KEY,
    HostSettings,
    check_disk,
    check_key_file,
    check_policy_files,
    probe_driver,
)
from ftbus_agents.console.doctor.results import CheckResult
from ftbus_agents.fleet.reading import snapshot
from ftbus_agents.fleet.state import NodeState

SPACE = "ftb.doctor.ftbus"
_FIND_BROKER = "start `ftbus serve`, or name it with --url; over TCP, give --credentials too"
_START_AGENT = "start `ftbus agent`; if it runs, give its --socket, and see its log"
_DRIVER_IN_USE = CheckResult("driver", "skipped", "the agent has it, so it is not loaded again")


@dataclass
class _LocalAgent:
    """What the checks have learned so far about this host's agent."""

    node: str
    listens: bool  # a process has the socket, though it may hang
    answers: bool
    state: NodeState | None = None  # as the bus has it


async def run_checks(host: HostSettings) -> AsyncIterator[CheckResult]:
    """Yield each result as soon as it is known, since some checks wait for a time-out."""
    listens = _is_listening(host.socket)
    name = await _ask_node_name(host.socket) if listens else None
    agent = _LocalAgent(name or host.node, listens, answers=name is not None)
    yield check_key_file(host.credentials)
    for each in await _check_bus(host, agent):
        yield each
    for each in await _check_node(host, agent):
        yield each
    for folder in host.folders:
        yield check_disk(folder)
    yield check_policy_files(host.policy)


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.setblocking(False)
        return probe.connect_ex(str(path)) in (0, errno.EAGAIN)
    return False


async def _ask_node_name(path: Path) -> str | None:
    """Return the node name of the agent at this socket, which answers even with no broker."""
    connection, answered = Connection(f"ipc://{path}", name="doctor"), asyncio.Event()
    connection.on_node_change = answered.set
    async with connection.running():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(answered.wait(), CONNECT_TIMEOUT_S)
        return connection.node.node if connection.node else None


async def _check_bus(host: HostSettings, agent: _LocalAgent) -> list[CheckResult]:
    """Check the broker, and note in `agent` what the bus knows of this node."""
    before = time.time()
    try:
        async with ftbus.connect(host.url, credentials=host.credentials, name="doctor") as bus:
            connection = connection_of(bus)
            assert connection.welcome is not None
            clock = results.grade_clock(before, connection.welcome.time, time.time())
            if connection.node:
                agent.node, agent.answers = connection.node.node, True
            broker = await ask_broker(bus)
            fleet = await snapshot(bus, f"node={ftbus.quote(agent.node)}")
            agent.state = fleet.nodes.get(agent.node)
            warned = await snapshot(bus, f"name={catalog.scheduling.SCHEDULER_WARNING.name}")
            loop = await _round_trip(bus) if not broker.disk_full else None
    except ftbus.BusError as error:
        remedy = NEW_KEY if isinstance(error, ftbus.NotPermitted) else _FIND_BROKER
        return [CheckResult("broker", "failed", str(error), remedy)]
    return [
        CheckResult("broker", "ok", f"{broker.url} knows us as {broker.user} ({broker.role})"),
        clock,
        results.grade_store(broker),
        loop or CheckResult("loop", "skipped", "the broker takes no events"),
        results.grade_controllers(broker),
        *results.grade_scheduler_warnings(warned, agent.node),
    ]


async def _round_trip(bus: ftbus.Bus) -> CheckResult:
    """Publish an event, and time its way back through a subscription.

    The event has severity info, no job and no condition, so nothing acts on it and nobody is paged.
    """
    try:
        async with asyncio.timeout(PUBLISH_TIMEOUT_S), bus.subscribe(f"space={SPACE}") as events:
            began = time.monotonic()
            sent = await bus.publish(SPACE, "DOCTOR_PING")
            while (await anext(events)).id != sent.id:
                pass
    except ftbus.NotPermitted as refusal:
        return CheckResult("loop", "skipped", str(refusal))
    except (ftbus.BusError, TimeoutError) as error:
        detail = str(error) or "the event did not come back"
        return CheckResult("loop", "failed", detail, "see the broker's log, and its disk")
    took = span(time.monotonic() - began)
    return CheckResult("loop", "ok", f"event {sent.seq} was stored, and came back in {took}")


async def _check_node(host: HostSettings, agent: _LocalAgent) -> list[CheckResult]:
    """Check the agent and the driver. The driver is loaded only if no agent can be using it."""
    state = agent.state
    on_bus = state is not None and state.inventory is not None and not state.lost
    if agent.answers or on_bus:
        return _check_running_agent(host, agent)
    if agent.listens:
        hung = f"a process has {host.socket}, but does not answer"
        return [
            CheckResult("agent", "failed", hung, "see the agent's log, and restart it"),
            _DRIVER_IN_USE,
        ]
    silent = CheckResult("agent", "failed", f"{agent.node}'s agent is silent", _START_AGENT)
    if state and state.in_maintenance:
        return [silent, results.grade_reported_chips(state)]
    driver = await probe_driver(host.dcmi)
    if state and state.lost:
        return [silent, *driver]
    if driver[0].result == "skipped":
        return [CheckResult("agent", "skipped", "none runs on this host"), *driver]
    return [CheckResult("agent", "failed", f"none answers at {host.socket}", _START_AGENT), *driver]


def _check_running_agent(host: HostSettings, agent: _LocalAgent) -> list[CheckResult]:
    state = agent.state
    if state is None or state.lost:
        remedy = "check the agent's --url and --credentials, and see its log"
        return [
            CheckResult(
                "agent", "failed", f"{agent.node} answers here, but not on this bus", remedy
            ),
            _DRIVER_IN_USE,
        ]
    driver = results.grade_reported_chips(state)
    if not agent.answers:
        detail = f"{agent.node} is on the bus, but does not answer at {host.socket}"
        return [CheckResult("agent", "warning", detail, _START_AGENT), driver]
    found = [CheckResult("agent", "ok", f"{agent.node} answers here, and is on the bus"), driver]
    if state.inventory and not state.inventory.simulated and os.access(host.socket, os.F_OK):
        uid, chips = host.socket.stat().st_uid, state.inventory.chips
        found.append(results.grade_permissions("the agent", uid, chips=chips))
    return found + results.grade_sources(state)
