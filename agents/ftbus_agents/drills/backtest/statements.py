"""Puts a backtest's assumptions into sentences, for the terminal, the JSON and the page."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ftbus.cli.text import span
from ftbus_agents.drills.backtest.kinds import CHIPS
from ftbus_agents.drills.backtest.scenario import Scenario


class Statement(NamedTuple):
    """One assumption. Its fields are keys of the JSON output."""

    flag: str | None  # None: no flag changes it
    value: object  # times are in seconds
    text: str


def statements(scenario: Scenario) -> list[Statement]:
    fixed = (Statement(None, None, text) for text in _model(scenario))
    return [*_fleet(scenario), *_jobs(scenario), *_recovery(scenario), *_faults(scenario), *fixed]


def _time(flag: str, seconds: float, text: str) -> Statement:
    return Statement(flag, seconds, text.format(span(seconds)))


def _fleet(scenario: Scenario) -> Iterator[Statement]:
    history, count = scenario.history, len(scenario.inventories)
    if count > len(history.nodes):
        others = count - len(history.nodes)
        text = f"{count:,} nodes: {others:,} are not in the history, and never fail."
    else:
        text = f"Only the history's nodes: {count:,}. It may leave out those that never failed."
    yield Statement("--nodes", count, text)
    if count > len(history.inventories):
        chips = scenario.assumptions.chips
        text = f"Chips, which reset together, on each node with no inventory: {chips}."
        yield Statement("--chips", chips, text)


def _jobs(scenario: Scenario) -> Iterator[Statement]:
    assumed, jobs, size = scenario.assumptions, scenario.jobs, scenario.job_chips
    load = jobs * (size + scenario.spare_chips) / scenario.chips
    yield Statement(
        "--jobs", jobs, f"Jobs that never finish: {jobs:,}, on {load:.0%} of the chips."
    )
    yield Statement("--job-chips", size, f"Chips that each job needs at once: {size:,}.")
    every_s, save_s = assumed.checkpoint_interval_s, assumed.checkpoint_time_s
    yield _time("--checkpoint-interval", every_s, "A job saves every {}, at no cost.")
    yield _time("--checkpoint-time", save_s, "An evacuated job stops for {} to save.")
    restart_s = assumed.restart_time_s
    yield _time("--restart-time", restart_s, "A job works again {} after it gets chips.")


def _recovery(scenario: Scenario) -> Iterator[Statement]:
    assumed = scenario.assumptions
    if not assumed.recover:
        return
    yield Statement(
        "--recover",
        True,
        "A job recovers in place from a fault that ftbus aborts it for, and from an evacuation. "
        "With no spare left, it saves and is moved. Each scheduler is played as a cluster manager.",
    )
    yield Statement(
        "--spares",
        assumed.spares,
        f"Idle nodes in each job, whose chip-hours count as lost: {assumed.spares:,}. Free nodes "
        "refill them, but under Slurm only when the job is next started.",
    )
    text = "A recovery takes {}, with the devices' start-up. No NPU has been timed."
    yield _time("--recover-time", assumed.recover_time_s, text)
    yield _time("--step-time", assumed.step_time_s, "After a fault, one step of {} is done again.")


def _faults(scenario: Scenario) -> Iterator[Statement]:
    assumed, faults = scenario.assumptions, scenario.faults
    percent, mendable = assumed.reset_mends_percent, sum(each.mendable for each in faults)
    known = sum(each.mended_by_reset is not None for each in scenario.history.faults)
    yield Statement(
        "--reset-mends",
        percent,
        f"A reset mends {percent:g}% of the faults whose code calls for one"
        + (f", apart from the {known:,} whose reset is on record" if known else "")
        + f": {mendable:,} in all. The others end when the history says.",
    )
    yield _time("--reset-time", assumed.reset_time_s, "A reset takes {}.")
    percent = assumed.reboot_mends_percent
    yield Statement(
        "--reboot-mends",
        percent,
        f"A reboot or a power cycle mends what a reset would, and {percent:g}% of the other faults "
        "that call for either.",
    )
    yield _time("--reboot-time", assumed.reboot_time_s, "A reboot or a power cycle takes {}.")
    text = "A burn-in takes {}. It fails on a fault that stops jobs, or that only it would see."
    yield _time("--burn-in-time", assumed.burn_in_time_s, text)
    yield _time(
        "--response-time",
        assumed.response_time_s,
        "After {}, a person does what ftbus has not: drains the "
        "node, restarts the job, resumes after a breaker trip, releases a sound chip.",
    )
    harmless, stopping = sorted(assumed.harmless), sum(each.stops_jobs for each in faults)
    is_trace = scenario.history.format == "InfiniteHBD"
    fatal_kinds = ", and those of a kind that is taken to be fatal" * is_trace
    exceptions = f", apart from {', '.join(harmless)}" if harmless else ""
    yield Statement(
        "--harmless",
        harmless,
        f"Under any policy, {stopping:,} faults stop a job: those for which the built-in one "
        f"aborts it{fatal_kinds}{exceptions}. "
        f"The other {len(faults) - stopping:,} do not even slow it.",
    )
    yield Statement(
        "--seed", assumed.seed, f"Seed {assumed.seed} decides all that is left to chance."
    )


def _model(scenario: Scenario) -> Iterator[str]:
    """Yield the assumptions that no flag changes."""
    if scenario.history.format == "InfiniteHBD":
        yield (
            "The trace has only words. A model-labelled table says which source would have seen "
            "each fault, as which code, and whether it stops jobs. A GPU's fault is on one "
            "invented chip: ECC faults are 80E18402, and others 80E18005. "
            "A cable's is 81078603 as well."
        )
        if unlabelled := scenario.history.unlabelled:
            yield f"Faults whose words the table lacks are taken for a chip's: {unlabelled:,}."
    else:
        yield (
            "Only the export's faults are replayed, and not its jobs, silent agents or failed "
            "probes. A fault that a reset ended would otherwise have waited for a person."
        )
    seen = ", ".join(f"{source} {count:,}" for source, count in scenario.seen_by.items())
    yield f"Faults that each source would have seen: {seen}."
    if any(each.sources != (CHIPS,) for each in scenario.faults):
        yield (
            "An agent without --health sees only its chips' faults. With it, a fault has its worst "
            "rule's grade at once, and the file's first check stands for all. A lost heartbeat is "
            "not replayed."
        )
    if endless := sum(each.end_s == math.inf for each in scenario.faults):
        yield f"Faults with no end in the history last to its end: {endless:,}."
    yield (
        "Faults come when they did, whatever was done before. The bus, the agents and the cluster "
        "manager never fail, and take no time."
    )
