"""Reads a health file. Whatever is wrong with it is refused with its line."""

import contextlib
import difflib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError

from ftbus.errors import InvalidInput
from ftbus.events.catalog.node import Impact
from ftbus.textfile import parse_toml, read_text
from ftbus_agents.host.checks import CheckSettings, CheckSource
from ftbus_agents.host.places import Place, line_of
from ftbus_agents.host.remedies import RemedySettings
from ftbus_agents.host.rules import HealthRule, RuleBook
from ftbus_agents.host.site_rules import BadValue, complete_site_rules
from ftbus_agents.host.source import HostSource
from ftbus_agents.host.values import FilePath, SettingsTable

log = logging.getLogger(__name__)

T = TypeVar("T", bound=SettingsTable)

_USUAL_PLACE = ("etc", "ftbus", "health.toml")  # which the shipped unit and manifests name
_EXPECTED = {
    "tuple_type": "it must be a list, in [ ]",
    "model_type": "it must be a table",
    "path_type": "it must be a path, in quotes",
    "string_type": "it must be text, in quotes",
    "int_type": "it must be a whole number, without quotes",
    "string_pattern_mismatch": "it may have only letters, digits, dots, dashes and underscores",
    "too_short": "it may not be empty",
}


class _TopLevel(SettingsTable):
    """All of a health file but its sources' own tables."""

    sources: tuple[str, ...] | None = None
    root: FilePath | None = None
    at_most: Impact | None = None
    check: Annotated[tuple[CheckSettings, ...], Field(max_length=64)] = ()
    rule: Annotated[tuple[HealthRule, ...], Field(max_length=1000)] = ()
    remedies: RemedySettings = RemedySettings()


@dataclass(frozen=True, slots=True)
class SourcePlan:
    """A source that a health file switches on. A reload restarts it only if this differs."""

    name: str  # that of its class, or check/NAME
    kind: type[HostSource[Any]]
    settings: SettingsTable
    root: Path
    required: bool  # the file names it, so it is a failure if the host lacks it


@dataclass(frozen=True, slots=True)
class HealthFile:
    """A checked health file."""

    root: Path
    plans: tuple[SourcePlan, ...]
    rules: RuleBook
    remedies: RemedySettings
    settings: Mapping[str, SettingsTable]  # of every source, switched on or not
    is_missing: bool = False  # this stands in for a file that has not been created yet


def read_health_file(
    path: Path | None, *, simulated: bool = False, for_this_host: bool = True
) -> HealthFile:
    """Read and check a file, or raise InvalidInput. None stands for an empty one.

    Many simulated nodes share one host, whose real faults are not theirs. So for those, a source
    runs only if the file names it or gives a `root`.
    """
    text = read_text(path) if path else ""
    return _parsed(text, path, simulated, for_this_host)


def read_agents_file(path: Path, *, simulated: bool) -> HealthFile:
    """Like `read_health_file`, but with no file in the usual place, faults are only recorded.

    An upgraded agent must start, and must take no node out of service that it did not before.
    """
    if path.parts[-3:] == _USUAL_PLACE and not os.path.lexists(path):
        log.warning(
            "there is no %s, so every fault of the node is only a note. To act on them, create"
            " that file, which may be empty, and send SIGHUP",
            path,
        )
        file = _parsed("", path, simulated, for_this_host=True)
        why = f"the lack of {Path('/', *_USUAL_PLACE)}"
        rules = RuleBook(file.rules.builtin, at_most=Impact.NOTE, limited_by=why)
        return replace(file, rules=rules, is_missing=True)
    return read_health_file(path, simulated=simulated)


def _parsed(text: str, path: Path | None, simulated: bool, for_this_host: bool) -> HealthFile:
    document = parse_toml(text, str(path))
    folder = path.absolute().parent if path else Path()
    # A container that is given /host/etc/ftbus/health.toml has the host's root at /host.
    in_usual_place = path and path.absolute().parts[-3:] == _USUAL_PLACE
    usual_root = folder.parent.parent if in_usual_place else Path("/")
    with at_line(path, text):
        return _checked(document, folder, usual_root, simulated, for_this_host)


@contextlib.contextmanager
def at_line(path: Path | None, text: str) -> Iterator[None]:
    """Turn a BadValue into an InvalidInput that names the line of this file."""
    try:
        yield
    except BadValue as error:
        line = line_of(text, error.place)
        raise InvalidInput(f"{path}, line {line}: {_in_words(error.place)}: {error}") from None


def _checked(
    document: dict[str, Any], folder: Path, usual_root: Path, simulated: bool, for_this_host: bool
) -> HealthFile:
    # An agent with no health file need not load the sources.
    from ftbus_agents.host.registry import SOURCES, rules_of_all_sources

    kinds = {kind.name: kind for kind in SOURCES}
    for key in document.keys() - kinds.keys() - _TopLevel.model_fields.keys():
        raise BadValue([key], _no_such("key", key, [*_TopLevel.model_fields, *kinds]))
    for key in ("check", "rule"):
        if isinstance(document.get(key), dict):
            raise BadValue([key], f"write [[{key}]], with two brackets")
    top = validated(_TopLevel, {k: v for k, v in document.items() if k not in kinds}, [], folder)
    settings = {
        name: validated(kind.settings_type, document.get(name, {}), [name], folder)
        for name, kind in kinds.items()
    }
    for name in top.sources or ():
        if name not in kinds:
            raise BadValue(["sources"], _no_such("source", name, kinds))
    root = top.root or usual_root
    if for_this_host and not root.is_dir():
        raise BadValue(["root"], f"{root} is not a folder")

    named = document.keys() & kinds.keys() if top.sources is None else set(top.sources)
    all_present = top.sources is None and not (simulated and top.root is None)
    plans = {
        name: SourcePlan(name, kind, settings[name], root, required=name in named)
        for name, kind in kinds.items()
        if all_present or name in named
    }
    for index, check in enumerate(top.check):
        if check.code in plans:
            raise BadValue(["check", index, "name"], f"another check is named {check.name}")
        plans[check.code] = SourcePlan(check.code, CheckSource, check, root, required=True)

    builtin = [*rules_of_all_sources(), *(check.rule for check in top.check)]
    rules = RuleBook(builtin, complete_site_rules(top.rule, RuleBook(builtin)), top.at_most)
    return HealthFile(root, tuple(plans.values()), rules, top.remedies, settings)


def validated(model: type[T], table: object, place: Place, folder: Path) -> T:
    try:
        return model.model_validate(table, context={"folder": folder})
    except ValidationError as failure:
        # A misspelt key also leaves one missing, and is the better thing to be told.
        error = min(failure.errors(), key=lambda each: each["type"] != "extra_forbidden")
    inner, why = error["loc"], error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        why = _no_such("key", str(inner[-1]), _keys_at(model, inner[:-1]))
    elif error["type"] == "missing":
        why = "it is missing"
    elif error["type"] != "value_error":
        why = _EXPECTED.get(error["type"], why.replace("Input should", "it must"))
        why += f", not {repr(error['input'])[:60]}" if error["type"] != "too_short" else ""
    raise BadValue([*place, *inner], why)


def _keys_at(model: type[BaseModel], place: Place) -> list[str]:
    """Return the keys of the table that lies at this place in another."""
    for key in place:
        if isinstance(key, str) and key in model.model_fields:
            types = [model.model_fields[key].annotation]
            for each in types:
                types += get_args(each)
            tables = (
                each for each in types if isinstance(each, type) and issubclass(each, BaseModel)
            )
            model = next(tables, model)
    return list(model.model_fields)


def _no_such(what: str, name: str, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(name[:100].lower(), known, n=1)
    hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known) or 'none'}"
    return f"there is no {what} {name[:100]!r} here; {hint}"


def _in_words(place: Place) -> str:
    """Say ["check", 1, "every"] as "check 2, every"."""
    steps = (f" {step + 1}" if isinstance(step, int) else f", {step[:100]}" for step in place)
    return "".join(steps).removeprefix(", ")
