"""`ftbus reset-controller`: its flags, and running the planner on the live bus."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ftbus import Bus, InvalidInput
from ftbus.cli.options import CredentialsFile, Url, duration, option, percentage
from ftbus.cli.serving import MetricsAddress
from ftbus_agents.control.commands import serve_controller
from ftbus_agents.control.election import PAGES_MARK, acting_scope, run_when_leader, scope_mark
from ftbus_agents.control.loop import ControlLoop
from ftbus_agents.fleet.names import RESET_LEASE
from ftbus_agents.fleet.repairs import BOOTS
from ftbus_agents.host.bmc.settings import BmcSettings
from ftbus_agents.repair.bmcs import read_bmcs
from ftbus_agents.repair.incidents import MOST_INCIDENTS
from ftbus_agents.repair.metrics import ResetMetrics
from ftbus_agents.repair.planner import RepairPlanner
from ftbus_agents.repair.power import PowerCycler
from ftbus_agents.repair.repeats import MORE_TO_HOLD
from ftbus_agents.repair.settings import ResetSettings

log = logging.getLogger(__name__)

_DEFAULT = ResetSettings()
_NO_BMCS: Mapping[str, BmcSettings] = {}
_RUNGS = ("reset", *BOOTS)


async def run_controller(
    bus: Bus,
    settings: ResetSettings,
    lease_ttl_s: float,
    bmcs: Mapping[str, BmcSettings] = _NO_BMCS,
) -> None:
    """Run the repair controller whenever this copy leads, until cancelled."""
    log.info("acting" if settings.act else "observing: without --act, resets are only planned")
    manner = "drained" if settings.scheduler else "idle"
    scope = acting_scope(settings.only, manner) if settings.act else None
    mark = scope_mark(settings.only) if settings.act else PAGES_MARK if settings.page else None
    cycler = PowerCycler(bus, bmcs, settings.start_within_s)

    async def lead(loop: ControlLoop) -> None:
        known = replace(
            settings, restored_at=bus.restored_at or 0.0, nodes_with_bmc=frozenset(bmcs)
        )
        await loop.run(RepairPlanner(known), on_stored=cycler.stored)

    await run_when_leader(bus, RESET_LEASE, lead, scope, lease_ttl_s, mark)


def _positive_duration(text: str | float) -> float:
    if (seconds := duration(text)) <= 0:
        raise typer.BadParameter("it must be more than 0")
    return seconds


def _positive_percentage(text: str | float) -> float:
    if (percent := percentage(text)) == 0:
        raise typer.BadParameter(f"{text!r} is not a percentage above 0 and up to 100")
    return percent


def _remedies(text: str) -> frozenset[str]:
    named = frozenset(each.strip() for each in text.split(","))
    if "burn-in" in named:
        raise typer.BadParameter("burn-in is not named here: a node's own health file turns it on")
    if unknown := sorted(named - set(_RUNGS)):
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(_RUNGS)}")
    return named


def _flagged(text: str) -> str:
    if text not in ("report", "avoid", "hold"):
        raise typer.BadParameter(f"{text!r} is not one of report, avoid, hold")
    return text


def _time(help: str, *, may_be_zero: bool = False) -> Any:
    parser = duration if may_be_zero else _positive_duration
    return option("TIME", help, parser=parser)


def _count(help: str, least: int = 1) -> Any:
    return option("N", help, min=least)


def _percent(help: str) -> Any:
    return option("PERCENT", help, parser=_positive_percentage)


def reset_controller(
    act: Annotated[
        bool, typer.Option("--act", help="Repair and isolate. Without it, only publish plans.")
    ] = False,
    only: Annotated[
        str | None, option("SELECTOR", "Act only on these nodes: rack=r7, or n[001-016].")
    ] = None,
    page: Annotated[
        bool,
        typer.Option("--page", help="Page for each fault that needs mending, even without --act."),
    ] = False,
    remedies: Annotated[
        Any,
        option("LIST", "What it may do: reset, reboot, power-cycle.", parser=_remedies),
    ] = "reset",
    bmcs: Annotated[
        Path | None, option("FILE", "For power-cycle: the address and account of each node's BMC.")
    ] = None,
    no_scheduler: Annotated[
        bool,
        typer.Option(
            "--no-scheduler", help="No scheduler runs, so reset a group as soon as it is idle."
        ),
    ] = False,
    keep_held: Annotated[
        bool,
        typer.Option(
            "--keep-held", help="After a reset, keep the chip out of service until you release it."
        ),
    ] = False,
    budget: Annotated[
        int, _count("The most resets of a chip, or reboots of a node, in --budget-window.")
    ] = _DEFAULT.budget,
    budget_window: Annotated[
        float, _time("How long a reset counts against its chip.")
    ] = _DEFAULT.budget_window_s,
    cool_down: Annotated[
        float, _time("The least time between two resets of one group.", may_be_zero=True)
    ] = _DEFAULT.cool_down_s,
    max_concurrent: Annotated[
        int, _count("The most nodes that are drained or repaired at once.")
    ] = _DEFAULT.max_concurrent,
    request_wait: Annotated[
        float, _time("How long a RestartRequest fault gets to clear by itself.", may_be_zero=True)
    ] = _DEFAULT.request_wait_s,
    business_wait: Annotated[
        float,
        _time(
            "How long a RestartBusiness fault gets to clear, once its chip is idle.",
            may_be_zero=True,
        ),
    ] = _DEFAULT.business_wait_s,
    drain_timeout: Annotated[
        float, _time("Page an operator if the chips are not free after this time.")
    ] = _DEFAULT.drain_timeout_s,
    retry: Annotated[
        float, _time("The least pause after the node has refused an order.")
    ] = _DEFAULT.retry_s,
    start_within: Annotated[
        float, _time("The node refuses an order that is older than this.")
    ] = _DEFAULT.start_within_s,
    reset_timeout: Annotated[
        float, _time("A reset has failed if it is not done this long after its order.")
    ] = _DEFAULT.reset_timeout_s,
    reboot_timeout: Annotated[
        float,
        _time("A reboot or power cycle has failed if it is not done this long after its order."),
    ] = _DEFAULT.reboot_timeout_s,
    page_after: Annotated[
        float,
        _time("How long trouble that may pass, such as a silent agent, lasts before it pages."),
    ] = _DEFAULT.page_after_s,
    flag_after: Annotated[
        int,
        option(
            "N",
            "Flag a node with this many incidents in --flag-window; 0 turns this off.",
            min=0,
            max=MOST_INCIDENTS - MORE_TO_HOLD,
        ),
    ] = _DEFAULT.flag_after,
    flag_window: Annotated[
        float, _time("How long an incident counts against its node.")
    ] = _DEFAULT.flag_window_s,
    flagged: Annotated[
        str,
        option(
            "ACTION",
            f"For a flagged node: report; avoid; or hold, after {MORE_TO_HOLD} more incidents.",
            parser=_flagged,
        ),
    ] = _DEFAULT.flagged,
    blame_chips: Annotated[
        int, _count("Blame the job if one code appears on this many of its chips.", least=2)
    ] = _DEFAULT.blame_chips,
    blame_window: Annotated[
        float, _time("Blame the job only for faults that begin within this time.")
    ] = _DEFAULT.blame_window_s,
    breaker_percent: Annotated[
        float,
        _percent("Pause automation when this share of nodes has new faults in --breaker-window."),
    ] = _DEFAULT.breaker_percent,
    breaker_window: Annotated[
        float, _time("The time over which the breaker counts new faults.")
    ] = _DEFAULT.breaker_window_s,
    breaker_held_percent: Annotated[
        float, _percent("Pause automation when this share of nodes has chips out of service.")
    ] = _DEFAULT.breaker_held_percent,
    breaker_min_nodes: Annotated[
        int, _count("The breaker never trips for fewer nodes than this.")
    ] = _DEFAULT.breaker_min_nodes,
    lease_ttl: Annotated[float, _time("How soon a standby takes over from a dead copy.")] = 10.0,
    metrics: MetricsAddress = None,
    url: Url = None,
    credentials: CredentialsFile = None,
) -> None:
    """Run the reset controller: drain a faulty chip's group, reset it, verify it, return it.

    With --remedies, a node that a reset does not mend is rebooted, and then power-cycled.

    Several copies may run. One leads and the others stand by; one with --act goes first.

    Example: ftbus reset-controller --act --only rack=r7
    """
    settings = ResetSettings.from_flags(locals())
    if "power-cycle" in settings.remedies and bmcs is None:
        raise InvalidInput("--remedies names power-cycle, so --bmcs must say where the BMCs are")
    known_bmcs = read_bmcs(bmcs) if bmcs else {}
    serve_controller(
        "reset-controller",
        lambda bus: run_controller(bus, settings, lease_ttl, known_bmcs),
        ResetMetrics,
        metrics=metrics,
        url=url,
        credentials=credentials,
    )
