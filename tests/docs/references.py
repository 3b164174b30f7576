"""Writes the parts of the docs that come from the code: `make docs`."""

import re
import typing

import typer

from ftbus import catalog
from ftbus.cli.app import app
from ftbus.cli.commands import all_commands
from ftbus_agents.host.bmc.source import BmcSource
from ftbus_agents.host.kernel.source import KernelSource
from ftbus_agents.host.links.source import LinkSource
from ftbus_agents.host.mounts.source import MountSource
from ftbus_agents.host.rules import read_builtin_rules
from ftbus_agents.host.sysfs.source import SysfsSource
from tests.support.needs import ROOT

MARK = "<!-- The rest of this page is written by `make docs`. -->"


def _cell(text):
    return " ".join(str(text).split()).replace("|", "\\|")


def events():
    lines = []
    for space in dict.fromkeys(kind.space for kind in catalog.KINDS.values()):
        lines += [
            f"### `{space}`",
            "",
            "| Name | Severity | From | Payload | Meaning |",
            "|---|---|---|---|---|",
        ]
        for kind in catalog.KINDS.values():
            if kind.space == space:
                roles = "anyone" if "local" in kind.roles else ", ".join(sorted(kind.roles))
                cells = (
                    f"`{kind.name}`",
                    kind.severity,
                    roles,
                    kind.payload.__name__,
                    kind.summary,
                )
                lines.append(f"| {' | '.join(map(_cell, cells))} |")
        lines.append("")
    lines += [
        "### Payloads",
        "",
        "A field with `?` may be absent.",
        "",
        "| Payload | Fields |",
        "|---|---|",
    ]
    for payload in sorted(_payloads(), key=lambda each: each.__name__):
        fields = (_field(name, field) for name, field in payload.model_fields.items())
        lines.append(f"| {payload.__name__} | {', '.join(fields)} |")
    return lines


def _field(name, field):
    inner = ", ".join(each.__name__ for each in _models_in(field.annotation))
    return f"`{name}{'' if field.is_required() else '?'}`" + (f" ({inner})" if inner else "")


def _models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, catalog.Payload):
        return [annotation]
    return [model for each in typing.get_args(annotation) for model in _models_in(each)]


def _payloads():
    found = [kind.payload for kind in catalog.KINDS.values()]
    for payload in found:
        found += [
            model
            for field in payload.model_fields.values()
            for model in _models_in(field.annotation)
        ]
    return set(found)


def commands():
    root = typer.main.get_command(app)
    return [
        line
        for name in all_commands()
        for line in _command(f"ftbus {name}", root.get_command(None, name))
    ]


def _command(path, command):
    if hasattr(command, "commands"):
        return [
            line
            for name, each in command.commands.items()
            for line in _command(f"{path} {name}", each)
        ]
    context = typer.Context(command, info_name=path)
    usage = " ".join([path, *command.collect_usage_pieces(context)[1:]])
    usage = re.sub(r"[{}]", "", usage).replace("......", "...").removesuffix(" []")
    text, *examples = command.help.replace("\b\n", "").split("Example:")
    lines = [
        f"## `{usage}`",
        "",
        " ".join(text.split()),
        "",
        "```sh",
        *(line.strip() for each in examples for line in each.strip().split("\n")),
        "```",
        "",
    ]
    shared = ("--url", "--credentials", "--config")
    options = (each for each in command.params if each.opts[0].startswith("--"))
    records = (each.get_help_record(context) for each in options if each.opts[0] not in shared)
    if flags := [_in_words(flag, meaning) for flag, meaning in filter(None, records)]:
        lines += [
            "| Flag | Meaning |",
            "|---|---|",
            *(f"| `{_cell(flag)}` | {_cell(meaning)} |" for flag, meaning in flags),
            "",
        ]
    return lines


def _brief(seconds):
    units = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
    return next(f"{int(seconds) // size}{unit}" for unit, size in units if seconds % size == 0)


def _with_units(flag, meaning):
    """Help gives a time's default in seconds."""
    if not flag.endswith(" TIME"):
        return meaning
    return re.sub(r"(?<=default: )([1-9]\d*)\.0\b", lambda m: _brief(int(m[1])), meaning)


def _in_words(flag, meaning):
    """Help gives a value's Python type, and its range as a formula."""
    flag = re.sub(r"<(list\[)?int( range)?]?>", "N", flag)
    flag = re.sub(r"<(list\[)?str]?>", "TEXT", flag)
    meaning = re.sub(r"(\d+)<=x<=(\d+)", r"\1 to \2", meaning).replace("x>=", "at least ")
    return flag, _with_units(flag, meaning)


def _threshold(rule):
    """Say in words what it takes to meet a health rule."""
    parts = []
    if rule.count > 1:
        within = f"within {_brief(rule.window)}" if rule.window else "readings"
        parts.append(f"{rule.count} {within}")
    if rule.lasts:
        parts.append(f"lasting {_brief(rule.lasts)}")
    return ", ".join(parts) or "at once"


def host_rules(*sources):
    lines = []
    for source in sources:
        lines += [f"### Rules of `{source.name}`", ""]
        lines += ["| Code | When | Impact | Remedy | Closes by | Advice |", "|---" * 6 + "|"]
        for rule in read_builtin_rules(source.rules_file):
            if rule.impact:
                quiet = {"quiet": f"{_brief(rule.quiet_s)} of quiet"} if rule.quiet_s else {}
                closes = ", ".join(quiet.get(way, way) for way in rule.closes_by)
                grade = rule.impact.value, rule.remedy.value
                cells = f"`{rule.code}`", _threshold(rule), *grade, closes, rule.advice
                lines.append(f"| {' | '.join(map(_cell, cells))} |")
        lines.append("")
    return lines


def pages():
    generated = {
        "reference/events.md": events,
        "reference/cli.md": commands,
        "reference/host-sources.md": lambda: host_rules(KernelSource, SysfsSource, MountSource),
        "reference/bmc.md": lambda: host_rules(BmcSource, LinkSource),
    }
    for name, generate in generated.items():
        path = ROOT / "docs" / name
        yield (
            path,
            "\n".join([path.read_text().partition(MARK)[0] + MARK, "", *generate()]).rstrip()
            + "\n",
        )


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
