import asyncio
import shlex
import signal
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

import ftbus
from ftbus_agents.drills.demo import OneFault, TraceOpening
from ftbus_agents.drills.narrator import Narrator
from ftbus_agents.drills.stage import ALLREDUCE, Stage, open_stage, until_ready
from ftbus_agents.drills.trace import TraceFault, read_trace
from ftbus_agents.npu.policy import load_policy

_PATIENCE_S = 150


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the cluster up until Ctrl-C.")
    ] = False,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Play the opening of an InfiniteHBD trace.")
    ] = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="DIR", help="MindCluster's policy files.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the bus's events.")] = False,
) -> None:
    """Watch the whole loop: a fault aborts a job, the job moves, the chip is reset and returns.

    Every part is a real process. Only the chips are simulated. Exits 1 if the loop does not close.

    Example: ftbus demo --keep
    """
    load_policy(policy)
    faults = read_trace(trace) if trace else None
    if not asyncio.run(_run(Narrator(as_json), faults, policy and policy.absolute(), keep)):
        raise typer.Exit(128 + signal.SIGINT)


async def _run(
    narrator: Narrator, faults: list[TraceFault] | None, policy: Path | None, keep: bool
) -> bool:
    """False if it was interrupted before the loop had closed."""
    task, closed = asyncio.current_task(), False
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        async with (
            open_stage() as stage,
            ftbus.connect(stage.url, name="demo", timeout=0) as bus,
            asyncio.TaskGroup() as tasks,
        ):
            show = TraceOpening(stage, narrator, faults) if faults else OneFault(stage, narrator)
            show.introduce()
            narrator.tell()
            stage.start_cluster(show.nodes, policy, show.limits)
            supervising = tasks.create_task(stage.supervise())
            following = tasks.create_task(narrator.follow(bus))
            try:
                async with asyncio.timeout(_PATIENCE_S):
                    await until_ready(bus, show.nodes)
                    await show.play(bus)
            except TimeoutError:
                raise ftbus.BusError(f"the loop did not close within {_PATIENCE_S} s") from None
            closed = True
            supervising.cancel()  # from here on, killing a daemon is one of the things to try
            if keep:
                _suggest(narrator, stage, show.nodes[1])
            else:
                following.cancel()
    except asyncio.CancelledError:
        pass
    return closed


def _suggest(narrator: Narrator, stage: Stage, node: str) -> None:
    job = (*ALLREDUCE, "--dir", str(stage.folder / "mine"), "--steps", "2000")
    scripts = sysconfig.get_path("scripts")
    narrator.tell()
    narrator.tell("The cluster stays up until Ctrl-C. Try these in another terminal:")
    narrator.tell()
    for command in (
        f'export FTBUS_URL={shlex.quote(stage.url)} PATH={shlex.quote(scripts)}:"$PATH"',
        "ftbus status",
        f"ftbus job submit --name mine --ranks 2 --host {node} -- {shlex.join(job)}",
        f"ftbus inject {node} 0 80E18005",
        "ftbus monitor 'severity>=warning' --no-follow",
    ):
        narrator.tell(f"  {command}", "cyan")
    narrator.tell()
