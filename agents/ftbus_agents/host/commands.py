"""`ftbus health`: checks a health file, lists its rules, and tries them on saved files. No bus."""

import asyncio
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from ftbus.cli.options import AsJson, option
from ftbus.cli.output import SEVERITY_STYLES, plain, print_json, print_table, say
from ftbus.cli.text import span
from ftbus.errors import InvalidInput
from ftbus.events.catalog.node import NodeFault
from ftbus_agents.host.engine import RuleEngine, worst_first
from ftbus_agents.host.file import SourcePlan, read_health_file
from ftbus_agents.host.local import LocalHost
from ftbus_agents.host.patterns import PatternMatcher
from ftbus_agents.host.registry import SOURCES
from ftbus_agents.host.rules import HealthRule, RuleBook
from ftbus_agents.host.scan import ScanResult, replay
from ftbus_agents.host.source import CannotRead
from ftbus_agents.host.thread import SourceOutcome
from ftbus_agents.host.trial import read_sources_once
from ftbus_agents.npu.driver.config import RealChips

_DATED_FROM = 10**9  # a smaller time counts from a boot, and not from 1970

health = typer.Typer(
    no_args_is_help=True,
    help="Check a health file, or try its rules on a saved log.\n\n"
    "Example: ftbus health scan --kernel-log /var/log/kern.log",
)

SiteFile = Annotated[
    Path | None, typer.Option("--health", metavar="FILE", help="Default: the built-in rules alone.")
]


@health.command()
def check(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="As for `ftbus agent --health`.")],
    dcmi: Annotated[
        Path | None, option("PATH", "libdcmi.so or its folder. Default: the usual places.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Validate a health file, and run each of its sources once on this host.

    Nothing is published. Exits with 0 if every source can read, whatever it finds; with 1 if one
    cannot; and with 2 if the file is refused.

    Example: ftbus health check /etc/ftbus/health.toml
    """
    file = read_health_file(path)
    engine = RuleEngine(file.rules, snapshot=True)
    outcomes = asyncio.run(read_sources_once(file, engine, RealChips(dcmi)))
    states = {plan.name: _state_of(plan, outcomes[plan.name]) for plan in file.plans}
    failed = any(state == "failed" for state, _ in states.values())
    faults = worst_first(engine.faults().values())
    if as_json:
        sources = [
            {"source": k, "state": state, "reason": why} for k, (state, why) in states.items()
        ]
        print_json({"ok": not failed, "sources": sources, "faults": _payloads(faults)})
    else:
        say(f"{path} is valid. Rules of its own: {len(file.rules.site)}")
        print_table(("SOURCE", "STATE", ""), ((name, *each) for name, each in states.items()))
        _print_faults(faults, "If they last, these are faults:", "No faults.")
    if failed:
        raise typer.Exit(1)


def _state_of(plan: SourcePlan, outcome: SourceOutcome) -> tuple[str, str]:
    """Return whether a source is ok, absent or failed, and why if it is not ok."""
    parts = outcome.report.unreadable.items() if outcome.report else ()
    why = outcome.failure or "; ".join(f"{part}: {why}".removeprefix(": ") for part, why in parts)
    if outcome.absent and not plan.required:
        return "absent", why
    return "failed" if why else "ok", why


@health.command()
def scan(
    kernel_log: Annotated[
        Path | None, option("PATH", "From dmesg, journalctl -k, syslog or /dev/kmsg.")
    ] = None,
    sel: Annotated[Path | None, option("PATH", "From `ipmitool sel list` or `elist`.")] = None,
    redfish: Annotated[Path | None, option("PATH", "A Redfish resource, as JSON.")] = None,
    sysfs: Annotated[
        Path | None, option("PATH", "A copy of /sys, or JSON that maps its paths to their text.")
    ] = None,
    hccn: Annotated[Path | None, option("PATH", "What hccn_tool printed.")] = None,
    health: SiteFile = None,
    as_json: AsJson = False,
) -> None:
    """Try the rules on a saved file: show what opened and closed, and what is open at its end.

    With --json, print only what is open at the end, as a list of NODE_FAULT payloads.

    Example: ftbus health scan --kernel-log /var/log/kern.log
    """
    forms = {"kernel-log": kernel_log, "sel": sel, "redfish": redfish, "sysfs": sysfs, "hccn": hccn}
    given = [(form, path) for form, path in forms.items() if path is not None]
    if len(given) != 1:
        raise InvalidInput(f"give exactly one of --{', --'.join(forms)}")
    [(form, path)] = given
    file = read_health_file(health, for_this_host=False)
    kind = next(kind for kind in SOURCES if form in kind.scan_forms)
    host = LocalHost(PatternMatcher(file.rules))
    try:
        result = replay(
            kind.name, kind(host, file.settings[kind.name]).scan(form, path), file.rules
        )
    except CannotRead as error:
        raise InvalidInput(f"{path}: {error}") from None
    finally:
        host.matcher.close()
    for rule in host.matcher.too_slow:
        raise InvalidInput(f"{health}: the pattern of {rule.code} is too slow: {rule.pattern}")
    for part, why in result.unreadable.items():
        typer.echo(plain(f"{path}: {part}: {why}").plain, err=True)
    if as_json:
        print_json(_payloads(result.open))
    else:
        _print_history(result)
        _print_faults(result.open, "Open at the end:", "Nothing is open at the end.")


def _print_history(result: ScanResult) -> None:
    rows: list[tuple[float, Sequence[object]]] = []
    for change in result.history:
        fault, reason = change.fault, change.closed_because
        what = plain("closed", "green") if reason else _impact(fault)
        rows.append((change.time, (what, fault.code, fault.component, reason or fault.description)))
    for kill in result.kills:
        rows.append((kill.time or 0, ("tell its job", kill.code, kill.component, kill.description)))
    # A file with no times, in which all that opened is still open, has no story to tell.
    if any(time for time, _ in rows) or len(rows) > len(result.open):
        rows.sort(key=lambda row: row[0])
        print_table(
            ("TIME", "WHAT", "CODE", "COMPONENT", ""), ((_time(at), *row) for at, row in rows)
        )
    if result.left_out:
        say(f"… and {result.left_out:,} more")


def _time(seconds: float) -> str:
    if not _DATED_FROM <= seconds < 2**37:
        return f"{seconds:.1f}"
    return f"{datetime.fromtimestamp(seconds, UTC).astimezone():%Y-%m-%d %H:%M:%S}"


def _impact(fault: NodeFault) -> Any:
    return plain(fault.impact, SEVERITY_STYLES[fault.impact.severity])


def _print_faults(faults: Sequence[NodeFault], heading: str, if_none: str) -> None:
    say(heading if faults else if_none)
    for fault in faults:
        ends = f"(remedy: {fault.remedy}; closes by: {fault.closes_by})"
        say(" ", _impact(fault), f"{fault.code} on {fault.component}", ends)
        for line in filter(None, (fault.description, fault.advice)):
            say("     ", line)


def _payloads(faults: Iterable[NodeFault]) -> list[dict[str, Any]]:
    return [fault.model_dump(mode="json", exclude_none=True) for fault in faults]


@health.command()
def rules(
    code: Annotated[
        str, typer.Argument(metavar="CODE", help="Only codes that begin with this, such as disk.")
    ] = "",
    health: SiteFile = None,
    as_json: AsJson = False,
) -> None:
    """List the rules in force: when each code is a fault, how bad it is, and how it closes.

    Example: ftbus health rules memory --health /etc/ftbus/health.toml
    """
    book = read_health_file(health, for_this_host=False).rules
    codes = [each for each in book.codes() if each.startswith(code)]
    if not (codes or book.knows(code)):
        raise InvalidInput(f"no rule has a code that begins with {code!r}")
    listed = [(each, rule) for each in codes or [code] for rule in reversed(book.grading(each))]
    if as_json:
        print_json([_described(each, rule, book) for each, rule in listed])
        return
    print_table(
        ("CODE", "WHEN", "IMPACT", "REMEDY", "CLOSES BY", "FROM", "ADVICE"),
        (
            (each, _when(rule), rule.grade, rule.remedy, _closing(rule),
             "the file" if book.is_regraded(each) else "built in", rule.advice)
            for each, rule in listed
        ),
    )  # fmt: skip


def _described(code: str, rule: HealthRule, book: RuleBook) -> dict[str, Any]:
    alike = [each for each in (*book.site, *book.builtin) if each.code == code]
    return {
        "code": code,
        **rule.model_dump(mode="json", exclude={"code", "pattern", "event", "component"}),
        "quiet": rule.quiet_s,
        "patterns": [each.pattern for each in alike if each.pattern],
        "events": [each.event for each in alike if each.event],
        "builtin": not book.is_regraded(code),
    }


def _when(rule: HealthRule) -> str:
    count = f"{rule.count} in {span(rule.window) if rule.window else 'a row'}"
    parts = [count] * (rule.count > 1) + ([f"after {span(rule.lasts)}"] if rule.lasts else [])
    return ", ".join(parts) or "at once"


def _closing(rule: HealthRule) -> str:
    return ", ".join(
        f"{span(rule.quiet_s)} quiet" if way == "quiet" and rule.quiet_s else way
        for way in rule.closes_by
    )
