"""`ftbus agent`: checks the options, and runs a `NodeAgent` as a daemon."""

import asyncio
import contextlib
import os
import pwd
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from ftbus.cli.daemon import default_data_folder, run_daemon
from ftbus.cli.options import CredentialsFile, Url, option, pairs, time_option
from ftbus.cli.serving import NO_BROKER, MetricsAddress, Service
from ftbus.errors import InvalidInput
from ftbus.wire.addresses import NODE_SOCKET, own_node_socket
from ftbus.wire.frames import checked_name
from ftbus_agents.node.daemon import NodeAgent
from ftbus_agents.node.machine import MachineDown
from ftbus_agents.node.remedies.reset import LONGEST_STOP_S
from ftbus_agents.node.settings import AgentSettings, default_node_name
from ftbus_agents.npu.driver.config import RealChips, SimulatedChips


def agent(
    node: Annotated[
        str | None, option("NAME", "The node's name in the scheduler. Default: the host's.")
    ] = None,
    dcmi: Annotated[
        Path | None, option("PATH", "libdcmi.so, if it is not in a usual place.")
    ] = None,
    simulate: Annotated[
        str | None, option("MODEL", "Simulate 910, 910B, 910A3, 950, 310, 310B or 310P chips.")
    ] = None,
    policy: Annotated[
        Path | None, option("DIR", "The fault policy's folder. SIGHUP rereads it.")
    ] = None,
    health: Annotated[
        Path | None, option("FILE", "Watch the whole node, by this file. SIGHUP rereads it.")
    ] = None,
    rank_table: Annotated[
        list[str] | None, option("JOB=FILE", "A job's rank table; repeatable.")
    ] = None,
    data: Annotated[
        Path | None,
        option("DIR", "The folder for the agent's state. Default: ~/.local/state/ftbus/agent-NAME"),
    ] = None,
    socket_path: Annotated[
        Path | None,
        typer.Option("--socket", metavar="PATH", help=f"The node socket. Default: {NODE_SOCKET}"),
    ] = None,
    label: Annotated[
        list[str] | None, option("K=V", "A label of the node, such as rack=r7; repeatable.")
    ] = None,
    observe: Annotated[
        bool,
        typer.Option(
            "--observe", help="Have this node's ranks report a fault, but not exit for it."
        ),
    ] = False,
    run_as: Annotated[
        str | None, option("USER", "Start the built-in scheduler's ranks, as this Unix user.")
    ] = None,
    poll: Annotated[float, time_option("The time between readings of the chips.")] = 5.0,
    probe_timeout: Annotated[
        float, time_option("A driver call counts as hung after this time.")
    ] = 10.0,
    metrics: MetricsAddress = None,
    url: Url = None,
    credentials: CredentialsFile = None,
) -> None:
    """Run a node's agent: watch its chips, publish their faults, and serve the node socket.

    Example: ftbus agent --url tcp://head:7420 --credentials /etc/ftbus/n001.key --node n001
    """
    if dcmi is not None and simulate is not None:
        raise InvalidInput("give --dcmi or --simulate, not both")
    if poll <= 0 or probe_timeout <= 0:
        raise InvalidInput("--poll and --probe-timeout must be more than 0")
    name = checked_name(default_node_name() if node is None else node, "--node")
    data = (data or default_data_folder(f"agent-{name.replace('/', '_')}")).absolute()
    simulated = SimulatedChips(simulate.upper(), data / "chips", name) if simulate else None
    tables = pairs(rank_table, "--rank-table", "JOB=FILE")
    settings = AgentSettings(
        node=name,
        chips=simulated or RealChips(dcmi),
        data=data,
        socket=(socket_path or _default_socket()).absolute(),
        url=url,
        credentials=credentials,
        policy=policy,
        health=health and health.absolute(),
        rank_tables={job: Path(file) for job, file in tables.items()},
        labels=pairs(label, "--label"),
        observe=observe,
        run_as=run_as and _checked_user(run_as),
        poll_s=poll,
        probe_timeout_s=probe_timeout,
    )
    service = Service("agent", metrics)

    run_daemon(service.run(lambda: _run(settings, service)), stop_within_s=LONGEST_STOP_S)


async def _run(settings: AgentSettings, service: Service) -> None:
    """Run the agent. That of a simulated node is built anew after each simulated reboot."""
    while True:
        try:
            async with NodeAgent.open(settings) as opened:
                asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, opened.reload)
                with _status_of(opened, service):
                    await opened.run()
        except* MachineDown:
            pass
        else:
            return
        assert opened.machine
        await opened.machine.wait_until_up()


@contextlib.contextmanager
def _status_of(node: NodeAgent, service: Service) -> Iterator[None]:
    """Give /readyz and /metrics their readings. Prometheus is imported only for --metrics."""
    service.why_not_ready = lambda: None if node.connection.up else NO_BROKER
    with contextlib.ExitStack() as cleanup:
        if service.registry:
            from ftbus.gauges import CallbackCollector
            from ftbus_agents.node.metrics import read_agent

            service.registry.register(collector := CallbackCollector(lambda: read_agent(node)))
            cleanup.callback(service.registry.unregister, collector)
        yield


def _default_socket() -> Path:
    """Return the usual path, or this user's own if the agent may not write there."""
    folder = NODE_SOCKET.parent
    usable = os.access(folder if folder.exists() else folder.parent, os.W_OK)
    return NODE_SOCKET if usable else own_node_socket()


def _checked_user(name: str) -> str:
    try:
        user = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, ValueError, OverflowError):
        raise InvalidInput(f"--run-as: there is no user {name!r} on this node") from None
    if os.getuid() not in (0, user.pw_uid):
        raise InvalidInput(
            f"--run-as: only root can start commands as another user, such as {name}"
        )
    return user.pw_name
