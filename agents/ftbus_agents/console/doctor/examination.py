"""Runs the checks in order. One that fails never stops the others."""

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
from ftbus.cli.text import span
from ftbus.client.bus import CONNECT_TIMEOUT_S, PUBLISH_TIMEOUT_S, connection_of
from ftbus.client.connection import Connection
from ftbus_agents.console.broker import ask_broker
from ftbus_agents.console.doctor import verdicts
from ftbus_agents.console.doctor.host import (
    NEW_KEY,
    Host,
    check_disk,
    check_key_file,
    check_policy_files,
    probe_driver,
)
from ftbus_agents.console.doctor.verdicts import Verdict
from ftbus_agents.fleet.state import Fleet, NodeState

SPACE = "ftb.doctor.ftbus"
_FIND_BROKER = "start `ftbus serve`, or name it with --url; over TCP, give --credentials too"
_START_AGENT = "start `ftbus agent`; if it runs, give its --socket, and see its log"
_LOADED = Verdict("driver", "skipped", "the agent has it, so it is not loaded again")


@dataclass
class _Agent:
    """What is known of this host's agent."""

    node: str
    listens: bool  # a process has the socket, though it may hang
    answers: bool
    state: NodeState | None = None  # as the bus has it


async def examine(host: Host) -> AsyncIterator[Verdict]:
    listens = _is_listening(host.socket)
    greeted = await _greet(host.socket) if listens else None
    agent = _Agent(greeted or host.node, listens, answers=greeted is not None)
    yield check_key_file(host.credentials)
    async for verdict in _check_bus(host, agent):
        yield verdict
    for verdict in await _check_node(host, agent):
        yield verdict
    for folder in host.folders:
        yield check_disk(folder)
    yield check_policy_files(host.policy)


def _is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.setblocking(False)
        return probe.connect_ex(str(path)) in (0, errno.EAGAIN)
    return False


async def _greet(path: Path) -> str | None:
    """The node of the agent that answers there, which it does with or without a broker."""
    connection, greeted = Connection(f"ipc://{path}", name="doctor"), asyncio.Event()
    connection.on_node_change = greeted.set
    async with connection.running():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(greeted.wait(), CONNECT_TIMEOUT_S)
        return str(connection.node["node"]) if connection.node else None


async def _check_bus(host: Host, agent: _Agent) -> AsyncIterator[Verdict]:
    try:
        async for verdict in _check_broker(host.url, host.credentials, agent):
            yield verdict
    except ftbus.NotPermitted as refusal:
        yield Verdict("broker", "failed", str(refusal), NEW_KEY)
    except ftbus.BusError as error:
        yield Verdict("broker", "failed", str(error), _FIND_BROKER)


async def _check_broker(
    url: str | None, credentials: Path | None, agent: _Agent
) -> AsyncIterator[Verdict]:
    before = time.time()
    async with ftbus.connect(url, credentials=credentials, name="doctor") as bus:
        connection = connection_of(bus)
        clock = verdicts.of_clock(before, connection.welcome["time"], time.time())
        if connection.node:
            agent.node, agent.answers = connection.node["node"], True
        broker = await ask_broker(bus)
        async with bus.watch(f"node={ftbus.quote(agent.node)}") as watch:
            await watch.changes()
            agent.state = Fleet(watch.open.values()).nodes.get(agent.node)
        loop = await _round_trip(bus) if not broker.disk_full else None
    yield Verdict("broker", "ok", f"{broker.url} knows us as {broker.user} ({broker.role})")
    yield clock
    yield verdicts.of_store(broker)
    yield loop or Verdict("loop", "skipped", "the broker takes no events")
    yield verdicts.of_controllers(broker)


async def _round_trip(bus: ftbus.Bus) -> Verdict:
    """Severity info, no job and no condition: nothing acts on it, and nobody is paged."""
    try:
        async with asyncio.timeout(PUBLISH_TIMEOUT_S), bus.subscribe(f"space={SPACE}") as events:
            began = time.monotonic()
            sent = await bus.publish(SPACE, "DOCTOR_PING")
            while (await anext(events)).id != sent.id:
                pass
    except ftbus.NotPermitted as refusal:
        return Verdict("loop", "skipped", str(refusal))
    except (ftbus.BusError, TimeoutError) as error:
        detail = str(error) or "the event did not come back"
        return Verdict("loop", "failed", detail, "see the broker's log, and its disk")
    took = span(time.monotonic() - began)
    return Verdict("loop", "ok", f"event {sent.seq} was stored, and came back in {took}")


async def _check_node(host: Host, agent: _Agent) -> list[Verdict]:
    state = agent.state
    on_bus = state is not None and state.inventory is not None and not state.lost
    if agent.answers or on_bus:
        return _of_running_agent(host, agent)
    if agent.listens:
        hung = f"a process has {host.socket}, but does not answer"
        return [Verdict("agent", "failed", hung, "see the agent's log, and restart it"), _LOADED]
    silent = Verdict("agent", "failed", f"{agent.node}'s agent is silent", _START_AGENT)
    if state and state.in_maintenance:
        return [silent, verdicts.of_reported_chips(state)]
    driver = await probe_driver(host.dcmi)
    if state and state.lost:
        return [silent, *driver]
    if driver[0].result == "skipped":
        return [Verdict("agent", "skipped", "none runs on this host"), *driver]
    return [Verdict("agent", "failed", f"none answers at {host.socket}", _START_AGENT), *driver]


def _of_running_agent(host: Host, agent: _Agent) -> list[Verdict]:
    state = agent.state
    if state is None or state.lost:
        remedy = "check the agent's --url and --credentials, and see its log"
        return [
            Verdict("agent", "failed", f"{agent.node} answers here, but not on this bus", remedy),
            _LOADED,
        ]
    driver = verdicts.of_reported_chips(state)
    if not agent.answers:
        detail = f"{agent.node} is on the bus, but does not answer at {host.socket}"
        return [Verdict("agent", "warning", detail, _START_AGENT), driver]
    found = [Verdict("agent", "ok", f"{agent.node} answers here, and is on the bus"), driver]
    if state.inventory and not state.inventory.simulated and os.access(host.socket, os.F_OK):
        found.append(verdicts.of_rights("the agent", host.socket.stat().st_uid))
    return found
