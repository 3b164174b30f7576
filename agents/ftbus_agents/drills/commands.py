"""The command `ftbus demo`."""

import asyncio
import contextlib
import functools
import shlex
import signal
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import ftbus
from ftbus.cli.options import option
from ftbus_agents.drills import web_demo
from ftbus_agents.drills.cluster import ALLREDUCE, DemoCluster, open_cluster, until_ready
from ftbus_agents.drills.demo import OneFaultDemo, TraceDemo
from ftbus_agents.drills.narrator import Narrator
from ftbus_agents.drills.recovery_demo import RecoveryDemo, check_pytorch
from ftbus_agents.drills.trace import read_trace
from ftbus_agents.npu.policy import load_policy
from ftbus_agents.web.commands import check_extra

_TIMEOUT_S = 150
_MakeDemo = Callable[[DemoCluster, Narrator], OneFaultDemo | TraceDemo | RecoveryDemo]


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the cluster up until Ctrl-C.")
    ] = False,
    trace: Annotated[
        Path | None, option("FILE", "Replay the first faults of an InfiniteHBD trace.")
    ] = None,
    web: Annotated[
        bool, typer.Option("--web", help="Let faults come and go until Ctrl-C, seen in a browser.")
    ] = False,
    recover: Annotated[
        bool, typer.Option("--recover", help="Let a PyTorch job recover in place. Needs PyTorch.")
    ] = False,
    policy: Annotated[Path | None, option("DIR", "The fault policy's folder.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the bus's events.")] = False,
) -> None:
    """Watch the whole loop: a fault aborts a job, the job moves, the chip is reset and returns.

    Every part is a real process. Only the chips are simulated. Exits 1 if the loop does not close.

    Example: ftbus demo --keep
    """
    load_policy(policy)
    if recover:
        if web or trace:
            raise ftbus.InvalidInput("--recover has its own fault, so it takes no --web or --trace")
        check_pytorch()
    if web:
        if trace:
            raise ftbus.InvalidInput("--web makes up its own faults, so it takes no --trace")
        check_extra()
        asyncio.run(_run_web(Narrator(as_json), policy and policy.absolute()))
        return
    faults = read_trace(trace) if trace else None
    make: _MakeDemo = RecoveryDemo if recover else OneFaultDemo
    if faults:
        make = functools.partial(TraceDemo, trace=faults)
    if not asyncio.run(_run(Narrator(as_json), make, policy and policy.absolute(), keep)):
        raise typer.Exit(128 + signal.SIGINT)


async def _run(narrator: Narrator, make: _MakeDemo, policy: Path | None, keep: bool) -> bool:
    """Run the demo, and return False if it was interrupted before the loop had closed."""
    closed = False
    _cancel_on_signals()
    try:
        async with (
            open_cluster() as cluster,
            ftbus.connect(cluster.url, name="demo", timeout=0) as bus,
            asyncio.TaskGroup() as tasks,
        ):
            chosen = make(cluster, narrator)
            chosen.introduce()
            narrator.tell()
            cluster.start(chosen.nodes, policy, chosen.reset_flags)
            supervising = tasks.create_task(cluster.supervise())
            following = tasks.create_task(narrator.follow(bus))
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    await until_ready(bus, chosen.nodes)
                    await chosen.play(bus)
            except TimeoutError:
                raise ftbus.BusError(f"the loop did not close within {_TIMEOUT_S} s") from None
            closed = True
            supervising.cancel()  # from here on, killing a daemon is one of the things to try
            if keep:
                _suggest_commands(narrator, cluster, chosen.nodes[1])
            else:
                following.cancel()
    except asyncio.CancelledError:
        pass
    return closed


async def _run_web(narrator: Narrator, policy: Path | None) -> None:
    _cancel_on_signals()
    nodes = list(web_demo.RACKS)
    with contextlib.suppress(asyncio.CancelledError):
        async with (
            open_cluster() as cluster,
            ftbus.connect(cluster.url, name="demo", timeout=0) as bus,
            asyncio.TaskGroup() as tasks,
        ):
            narrator.tell(f"Starting a bus and {len(nodes)} nodes with simulated chips.")
            days = web_demo.PAST_DAYS
            narrator.tell(f"So that the report has a past, the last {days} days are made up.")
            past_events = web_demo.make_up_past(cluster)
            cluster.start(nodes, policy, web_demo.RESET_FLAGS, web_demo.RACKS)
            supervising = tasks.create_task(cluster.supervise())
            link = await cluster.start_web()
            await until_ready(bus, nodes)
            supervising.cancel()
            _suggest_commands(narrator, cluster, nodes[-1])
            narrator.tell(f"Open {link}", "bold green")
            narrator.tell()
            tasks.create_task(narrator.follow(bus, past_events + 1))
            await web_demo.WebDemo(cluster, bus).play()


def _cancel_on_signals() -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)


def _suggest_commands(narrator: Narrator, cluster: DemoCluster, node: str) -> None:
    job = (*ALLREDUCE, "--dir", str(cluster.folder / "mine"), "--steps", "2000")
    scripts = sysconfig.get_path("scripts")
    narrator.tell()
    narrator.tell("The cluster stays up until Ctrl-C. Try these in another terminal:")
    narrator.tell()
    for command in (
        f'export FTBUS_URL={shlex.quote(cluster.url)} PATH={shlex.quote(scripts)}:"$PATH"',
        "ftbus status",
        f"ftbus job submit --name mine --ranks 2 --host {node} -- {shlex.join(job)}",
        f"ftbus inject {node} 0 80E18005",
        "ftbus monitor 'severity>=warning' --no-follow",
    ):
        narrator.tell(f"  {command}", "cyan")
    narrator.tell()
