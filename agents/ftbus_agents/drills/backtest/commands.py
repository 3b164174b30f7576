"""The command `ftbus backtest`."""

import gc
import multiprocessing
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from ftbus import BusError, InvalidInput
from ftbus.cli.options import AsJson, duration, option, percentage
from ftbus.cli.output import plain, print_json, print_table, say
from ftbus.codes import format_code, parse_code, parse_switch_code
from ftbus_agents.drills.backtest import page
from ftbus_agents.drills.backtest.configuration import Configuration, check_fit, configurations
from ftbus_agents.drills.backtest.reading import read_history
from ftbus_agents.drills.backtest.replay import Replay
from ftbus_agents.drills.backtest.report import BacktestReport, ComparedRun, settings_of
from ftbus_agents.drills.backtest.scenario import (
    JOB_CHIPS,
    LOAD_PERCENT,
    Assumptions,
    Scenario,
    build_scenario,
)
from ftbus_agents.drills.backtest.statements import statements

_DEFAULT = Assumptions()


def _positive_duration(text: str | float) -> float:
    if (seconds := duration(text)) < 1:
        raise typer.BadParameter("it must be at least 1s")
    return seconds


def _code(text: str) -> str:
    if (code := parse_code(text)) is not None:
        return format_code(code)
    if switch_code := parse_switch_code(text):
        return switch_code
    raise typer.BadParameter(f"{text!r} is not a fault code, such as 80E18005")


def _time(help: str, *, may_be_zero: bool = True) -> Any:
    parser = duration if may_be_zero else _positive_duration
    return option("TIME", help, parser=parser)


def _count(help: str, most: int) -> Any:
    return option("N", help, min=1, max=most)


def backtest(
    trace: Annotated[
        Path,
        typer.Argument(
            metavar="TRACE", help="From `ftbus monitor --json`, or an InfiniteHBD trace."
        ),
    ],
    config: Annotated[
        list[Path] | None,
        option(
            "FILE",
            "The daemons' settings file. One is compared with observing, two with each other.",
        ),
    ] = None,
    policy: Annotated[
        Path | None, option("DIR", "The fault policy's folder, for both configurations.")
    ] = None,
    health: Annotated[
        Path | None, option("FILE", "The agents' health file, for both configurations.")
    ] = None,
    nodes: Annotated[
        int | None, _count("The fleet's size. Default: the nodes in the history.", 2**16)
    ] = None,
    chips: Annotated[
        int, _count("Chips on a node whose inventory is not known.", 64)
    ] = _DEFAULT.chips,
    jobs: Annotated[
        int | None,
        _count(
            f"How many jobs run. Default: as many as fit on {LOAD_PERCENT}% of the chips.", 2**16
        ),
    ] = None,
    job_chips: Annotated[
        int | None,
        _count(f"Chips of each job. Default: {JOB_CHIPS}, or a quarter of a small fleet.", 2**17),
    ] = None,
    checkpoint_interval: Annotated[
        float, _time("The time between a job's checkpoints.", may_be_zero=False)
    ] = _DEFAULT.checkpoint_interval_s,
    checkpoint_time: Annotated[
        float, _time("How long an evacuated job takes to save.")
    ] = _DEFAULT.checkpoint_time_s,
    restart_time: Annotated[
        float, _time("How long a job takes to restart, once it has chips.")
    ] = _DEFAULT.restart_time_s,
    reset_time: Annotated[
        float, _time("How long a reset takes, with the boot.")
    ] = _DEFAULT.reset_time_s,
    reset_mends: Annotated[
        float,
        option(
            "PERCENT",
            "How often a reset mends a fault that calls for one.",
            parser=percentage,
        ),
    ] = _DEFAULT.reset_mends_percent,
    reboot_time: Annotated[
        float, _time("How long a reboot or a power cycle takes.")
    ] = _DEFAULT.reboot_time_s,
    reboot_mends: Annotated[
        float,
        option(
            "PERCENT",
            "How often a reboot mends a fault that a reset does not.",
            parser=percentage,
        ),
    ] = _DEFAULT.reboot_mends_percent,
    burn_in_time: Annotated[float, _time("How long a burn-in takes.")] = _DEFAULT.burn_in_time_s,
    recover: Annotated[
        bool, typer.Option("--recover", help="Jobs recover in place, on spares.")
    ] = False,
    spares: Annotated[
        int | None,
        option("N", f"With --recover: idle nodes in each job. Default: {_DEFAULT.spares}.", min=0),
    ] = None,
    recover_time: Annotated[
        float, _time("With --recover: the time from a fault until all ranks work again.")
    ] = _DEFAULT.recover_time_s,
    step_time: Annotated[
        float, _time("With --recover: the length of the one step that is redone.")
    ] = _DEFAULT.step_time_s,
    response_time: Annotated[
        float, _time("How soon a person does what ftbus has not.", may_be_zero=False)
    ] = _DEFAULT.response_time_s,
    harmless: Annotated[
        list[str] | None,
        option(
            "CODE",
            "This code is a false alarm, and stops no job by itself; repeatable.",
            parser=_code,
        ),
    ] = None,
    seed: Annotated[int, option("N", "The seed for the model's random choices.")] = 0,
    html: Annotated[Path | None, option("FILE", "Also write a page with charts.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a fault history under two configurations, and compare what each would have cost.

    The real policy, reset and scheduling code runs on a virtual clock. No bus or chip is touched.
    With no --config, it compares observing with --act.

    Example: ftbus backtest faults.jsonl --config ftbus.toml --html backtest.html
    """
    if spares is not None and not recover:
        raise InvalidInput("--spares needs --recover")
    assumptions = Assumptions(
        nodes=nodes,
        chips=chips,
        jobs=jobs,
        job_chips=job_chips,
        checkpoint_interval_s=checkpoint_interval,
        checkpoint_time_s=checkpoint_time,
        restart_time_s=restart_time,
        reset_time_s=reset_time,
        reset_mends_percent=reset_mends,
        reboot_time_s=reboot_time,
        reboot_mends_percent=reboot_mends,
        burn_in_time_s=burn_in_time,
        recover=recover,
        spares=_DEFAULT.spares if spares is None else spares,
        recover_time_s=recover_time,
        step_time_s=step_time,
        response_time_s=response_time,
        harmless=frozenset(harmless or ()),
        seed=seed,
    )
    compared = configurations(config or [], policy, health)
    scenario = build_scenario(read_history(trace, chips), assumptions)
    for each in compared:
        check_fit(each, scenario.inventories)
    if html:
        health_files = (each.health_path for each in compared)
        _check_destination(html, [trace, *(config or []), *filter(None, health_files)])
    report = BacktestReport(trace.name, scenario, _replay(scenario, compared))
    try:
        # Before the figures, since a reader such as `head` may end this process.
        if html:
            html.write_text(page.render(report), encoding="utf-8")
    except OSError as error:
        raise InvalidInput(f"cannot write {html}: {error.strerror}") from None
    finally:
        print_json(report.as_json()) if as_json else _print(report)


def _check_destination(path: Path, inputs: list[Path]) -> None:
    if not path.parent.is_dir():
        raise InvalidInput(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and any(map(path.samefile, inputs)):
        raise InvalidInput(f"--html would overwrite {path}, which this backtest reads")


def _replay(scenario: Scenario, compared: list[Configuration]) -> tuple[ComparedRun, ComparedRun]:
    """Replay both configurations at once, the first in a child process.

    The child inherits its input, since a health file's rules cannot be pickled. The progress bar
    follows the second.
    """
    first, second = compared
    # A replay makes few cycles, and the collector would walk the whole fleet again and again.
    gc.set_threshold(100_000)
    bar = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    forking = multiprocessing.get_context("fork")
    receiver, sender = forking.Pipe(duplex=False)
    child = forking.Process(target=_send_result, args=(sender, scenario, first))
    with sender:
        child.start()
    try:
        with receiver, bar:
            task = bar.add_task("Replaying", total=len(scenario.faults))
            result = Replay(scenario, second).run(lambda: bar.advance(task))
            return ComparedRun(first, receiver.recv()), ComparedRun(second, result)
    except EOFError:
        raise BusError(f"the process that replayed {first.name} has died") from None
    finally:
        child.kill()
        child.join()
        gc.freeze()  # or the exit would spend its time on taking the fleet apart


def _send_result(sender: Connection, scenario: Scenario, configuration: Configuration) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    sender.send(Replay(scenario, configuration).run())


def _print(report: BacktestReport) -> None:
    say(plain(report.headline, "bold"))
    say()
    rows = report.rows()
    columns = [*report.names, "change"]
    width = max(len(cell) for row in rows for cell in row.cells)
    widths = [max(width, len(each)) for each in columns]
    print_table(
        ["", *(plain(each).plain.rjust(width) for each in columns)],
        (("  " * row.is_part + row.label, *map(str.rjust, row.cells, widths)) for row in rows),
    )
    for run in report.runs:
        say()
        say(plain(f"Configuration {run.configuration.name}", "bold"))
        for daemon, flags in settings_of(run.configuration).items():
            say(f"  ftbus {daemon} {flags}".rstrip())
    say()
    assumed = ((each.flag, each.text) for each in statements(report.scenario))
    print_table(["Set by", "Assumed"], assumed)
