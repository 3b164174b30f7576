"""Implements `ftbus policy` and `ftbus rank-table`, which read files and need no bus."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ftbus.cli.options import AsJson
from ftbus.cli.output import SEVERITY_STYLES, plain, print_json, print_table, say
from ftbus.cli.text import escape_controls
from ftbus_agents.npu.policy.compare import differences, policy_hash
from ftbus_agents.npu.policy.explain import EFFECTS, CodeExplanation, explain_code
from ftbus_agents.npu.policy.export import export_policy
from ftbus_agents.npu.policy.load import (
    FILE_NAMES,
    OVERLAY_FILE,
    CheckedPolicy,
    check_policy,
    load_policy,
)
from ftbus_agents.npu.ranktable import read_rank_table

_POLICY_HELP = "A folder with overlay.toml or any of Huawei's three files, or one such file."

policy = typer.Typer(
    no_args_is_help=True,
    help="Check, compare or export a fault policy, or ask what it makes of a code.\n\n"
    "Example: ftbus policy explain 80E18005",
)


@policy.command()
def check(
    path: Annotated[Path, typer.Argument(metavar="DIR", help=_POLICY_HELP)],
    as_json: AsJson = False,
) -> None:
    """Report what is odd in a policy, or would be skipped.

    Exits with 0 if all findings are harmless, 1 if something is skipped, and 2 if a file
    cannot be read.

    Example: ftbus policy check /etc/ftbus/policy
    """
    checked = check_policy(path)
    skipped = sum(finding.skipped for finding in checked.findings)
    if as_json:
        print_json(
            {
                "ok": not skipped,
                "files": {name: str(file) for name, file in checked.files.items()},
                "codes": len(checked.policy.codes),
                "switch_codes": len(checked.policy.switch_codes),
                "findings": [asdict(finding) for finding in checked.findings],
                "warnings": checked.losses,
                "hash": policy_hash(checked.policy),
            }
        )
    else:
        _print_check(checked)
        say(f"{skipped} skipped, {len(checked.findings) - skipped} harmless")
    if skipped:
        raise typer.Exit(1)


def _print_check(checked: CheckedPolicy) -> None:
    rules = checked.policy
    contents = (
        f"codes: {len(rules.codes)}",
        f"codes with a frequency rule: {len(rules.frequency)}, "
        f"with a duration rule: {len(rules.duration)}",
        f"codes: {len(rules.switch_codes)}",
    )
    print_table(
        ("FILE", "FROM", "HOLDS"),
        (
            (name, checked.files.get(name, "built in"), content)
            for name, content in zip(FILE_NAMES, contents, strict=True)
        ),
    )
    if overlay := checked.files.get(OVERLAY_FILE):
        say(f"These counts include {overlay}.")
    say(f"The policy's hash is {policy_hash(rules)}.")
    for loss in checked.losses:
        say(plain("warning:", "red"), loss)
    for finding in checked.findings:
        label = plain("skipped:", "red") if finding.skipped else plain("harmless:", "yellow")
        say(label, f"{Path(finding.file).name}, {finding.place}: {finding.message}")


@policy.command()
def diff(
    first: Annotated[Path, typer.Argument(metavar="POLICY", help=_POLICY_HELP)],
    second: Annotated[
        Path | None, typer.Argument(metavar="NEWER", help="Another, to compare with the first.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List what NEWER does differently from POLICY, or else POLICY from the built-in policy.

    Exits with 0 if they do the same, and with 1 if they differ.

    Example: ftbus policy diff /etc/ftbus/policy new-policy
    """
    old, new = map(load_policy, (first, second) if second else (None, first))
    found = list(differences(old, new))
    if as_json:
        hashes = {"old": policy_hash(old), "new": policy_hash(new)}
        print_json({**hashes, "differences": [each._asdict() for each in found]})
    else:
        for code, aspect, before, after in found:
            absent = "not listed" if aspect == "level" else "none"
            say(plain(f"{code} {aspect}:".strip(), "bold"), before or absent, "->", after or absent)
        count = f"{len(found)} difference{'s' * (len(found) != 1)}"
        say(f"{count} from {policy_hash(old)} to {policy_hash(new)}")
    if found:
        raise typer.Exit(1)


@policy.command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write to.")],
    path: Annotated[Path | None, typer.Option("--policy", metavar="DIR", help=_POLICY_HELP)] = None,
) -> None:
    """Write the built-in policy, or yours with its overlay applied, as Huawei's three files.

    Example: ftbus policy export whole-policy --policy /etc/ftbus/policy
    """
    for written in export_policy(load_policy(path), folder):
        say(f"wrote {written}")


@policy.command()
def explain(
    code: Annotated[
        str, typer.Argument(metavar="CODE", help="A chip's code in hex, or a switch code.")
    ],
    path: Annotated[Path | None, typer.Option("--policy", metavar="DIR", help=_POLICY_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Say which level a code has, by which rule, and what would happen.

    Example: ftbus policy explain 80E18005
    """
    explained = explain_code(load_policy(path), code)
    if not as_json:
        _print_explanation(explained)
        return
    level, rule = explained.grade
    print_json(
        {
            "code": explained.code,
            "level": level,
            "severity": level.severity,
            "track": explained.track,
            "rule": rule,
            "effects": EFFECTS[level]._asdict(),
            "duration": explained.duration and asdict(explained.duration),
            "frequency": explained.frequency and asdict(explained.frequency),
        }
    )


def _print_explanation(explained: CodeExplanation) -> None:
    level, rule = explained.grade
    effects = EFFECTS[level]
    heading = plain(f"{level} ({level.severity})", SEVERITY_STYLES[level.severity])
    say(explained.code, "is", heading, f"on the {explained.track} track")
    for label, text in (
        ("rule", rule),
        ("job", effects.job),
        ("scheduler", effects.scheduler),
        ("reset controller", effects.reset_controller),
        ("duration rule", explained.duration),
        ("frequency rule", explained.frequency),
    ):
        if text:
            say(plain(f"  {label:<17}", "bold"), str(text))


def rank_table(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An HCCL rank table.")],
    as_json: AsJson = False,
) -> None:
    """Show which rank a rank table puts on which server and chip.

    What the table does not say is left empty, with a note on standard error.

    Example: ftbus rank-table hccl.json
    """
    table = read_rank_table(file)
    if as_json:
        print_json(
            [
                {"rank": entry.rank, "server": entry.server, "device": entry.device}
                for entry in table.entries
            ]
        )
    elif table.completed:
        print_table(
            ("RANK", "SERVER", "DEVICE", "DEVICE IP"),
            (
                (entry.rank, entry.server, entry.device, " ".join(map(str, entry.device_ips)))
                for entry in table.entries
            ),
        )
    for note in table.notes:
        print(escape_controls(f"{file}: {note}"), file=sys.stderr)
