"""Defines a rule, which says when symptoms are a fault, how bad it is, and how it closes.

A source's built-in rules are a TOML file of `[[rule]]` tables, just as a site writes them:

    [[rule]]
    code = "disk/io-error"
    pattern = 'I/O error, dev (?P<disk>\\w+)'   # only for the kernel log
    component = "disk/{disk}"
    impact = "drain"
    remedy = "repair"
    count = 3
    window = "10m"
    closes_by = ["quiet", "reboot"]
    quiet = "1h"
    advice = "Check the disk with smartctl, and replace it if it is failing."

Several rules may have one code, and the worst whose count is reached grades the fault. So a first
error can be a note, and the fiftieth a drain. A rule with a pattern and no impact only adds one
more wording of its code. A code is graded in one file only, and any source may report it.
"""

import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from ftbus.events.catalog.node import ClosesBy, Impact, Remedy
from ftbus_agents.host.values import Count, Duration, SettingsTable


class HealthRule(SettingsTable):
    """One `[[rule]]` table."""

    code: str = ""  # it also grades longer codes that have no rule: bmc/alarm grades bmc/alarm/2C
    pattern: str | None = None  # a regular expression, searched for in a kernel message
    event: str | None = None  # a filter for a site's own events
    component: str | None = None  # of what the pattern matches; {name} is its group of that name
    impact: Impact | None = None
    remedy: Remedy = Remedy.NONE
    # It takes this many occurrences within `window`. For a state: this many readings in a row.
    count: Count = 1
    window: Duration | None = None
    lasts: Duration | None = None  # it must also have lasted this long without ending
    # Any of these closes the fault, and a person always can. "probe" is a report that it has ended.
    closes_by: Annotated[
        tuple[ClosesBy, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
    ] = ("probe",)
    quiet: Duration | None = None  # with "quiet": for how long it must not be seen
    advice: str = ""


@cache
def read_builtin_rules(path: Path) -> tuple[HealthRule, ...]:
    return tuple(map(HealthRule.model_validate, tomllib.loads(path.read_text("utf-8"))["rule"]))
