"""Reads what a backtest compares: the settings of the agents and of both controllers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ftbus import InvalidInput, catalog
from ftbus.cli.app import load
from ftbus_agents.commands import COMMANDS
from ftbus_agents.fleet.selector import parse_selector
from ftbus_agents.host.file import HealthFile, read_health_file
from ftbus_agents.npu.policy import Policy, load_policy
from ftbus_agents.repair.settings import ResetSettings
from ftbus_agents.scheduler.core.reconcile import SchedulerSettings

BUILTIN = "builtin"


@dataclass(frozen=True, slots=True)
class Configuration:
    """One set of the daemons' settings, under the name that heads its column."""

    name: str
    policy: Policy
    policy_path: Path | None
    guards_act: bool  # False: the agents have --observe, so no guard ends a rank
    reset: ResetSettings
    backend: str
    scheduler: SchedulerSettings
    health: HealthFile | None  # None: the agents watch only their chips
    health_path: Path | None


def configurations(
    files: Sequence[Path], policy: Path | None, health: Path | None = None
) -> list[Configuration]:
    """Return the two configurations to compare, adding built-in ones if files are too few.

    `policy` and `health` override the files' own, as flags do for a daemon.
    """
    if len(files) > 2:
        raise InvalidInput("a backtest compares two configurations; give --config at most twice")
    short = len({file.name for file in files}) == len(files)
    given = [_read(file, file.name if short else str(file), policy, health) for file in files]
    # The baseline uses a lone file's back end, or the comparison would be mostly one of back ends.
    # With no file it uses Slurm, because the built-in scheduler cannot merely observe.
    backend = given[0].backend if given else "slurm"
    observing = Configuration(
        "no --act" if backend == BUILTIN else "observing",
        load_policy(policy),
        policy,
        True,
        ResetSettings(),
        backend,
        SchedulerSettings(act=backend == BUILTIN),
        _read_health(health),
        health,
    )
    acting = replace(
        observing,
        name="--act",
        reset=ResetSettings(act=True),
        scheduler=SchedulerSettings(act=True),
    )
    return [observing, *(given or [acting])][-2:]


def check_fit(configuration: Configuration, nodes: Mapping[str, catalog.npu.Inventory]) -> None:
    """Refuse settings that cannot work on these nodes, since their figures would hide that."""
    name, reset, scheduler = configuration.name, configuration.reset, configuration.scheduler
    resetting, scheduling = (
        {node for node, inventory in nodes.items() if only.matches(node, inventory.labels)}
        for only in (reset.only, scheduler.only)
    )
    if not resetting or not scheduling:
        raise InvalidInput(
            f"{name}: only = {(scheduler if resetting else reset).only.text!r} selects no node "
            f"of this backtest, whose nodes are {min(nodes)} to {max(nodes)}"
        )
    if (
        reset.act
        and reset.scheduler
        and (alone := resetting - (scheduling if scheduler.act else set()))
    ):
        raise InvalidInput(
            f"{name}: the reset controller acts on {min(alone)}, where no scheduler does, so it "
            "would wait for ever for a drain; let [scheduler] act there too, or set no-scheduler"
        )


def _read_health(path: Path | None) -> HealthFile | None:
    """Only read the file. None of its sources or commands is ever run."""
    return read_health_file(path, for_this_host=False) if path else None


def _read(file: Path, name: str, policy: Path | None, health: Path | None) -> Configuration:
    agent, reset, scheduler = (
        _daemon_settings(each, file) for each in ("agent", "reset-controller", "scheduler")
    )
    policy = policy or (Path(agent["policy"]) if agent["policy"] else None)
    health = health or (Path(agent["health"]) if agent["health"] else None)
    backend = str(scheduler["backend"])
    return Configuration(
        name,
        load_policy(policy),
        policy,
        not agent["observe"],
        ResetSettings.from_flags(reset),
        backend,
        SchedulerSettings(
            act=scheduler["act"] or backend == BUILTIN,
            only=parse_selector(scheduler["only"]),
            evacuation_s=scheduler["evacuation_timeout"],
        ),
        _read_health(health),
        health,
    )


def _daemon_settings(daemon: str, file: Path) -> dict[str, Any]:
    """Parse the file as the daemon would, but ignore this shell's FTBUS_* variables."""
    command = load(daemon, COMMANDS[daemon])
    for parameter in command.params:
        parameter.envvar = None
    return command.make_context(daemon, [f"--config={file}"]).params
