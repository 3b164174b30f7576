"""What the repair controller decides by."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from ftbus_agents.fleet.selector import Selector, parse_selector


@dataclass(frozen=True, slots=True)
class ResetSettings:
    """The flags of `ftbus reset-controller`, whose help says what each means."""

    act: bool = False
    only: Selector = field(default_factory=Selector)
    page: bool = False
    scheduler: bool = True
    keep_held: bool = False
    remedies: frozenset[str] = frozenset({"reset"})
    nodes_with_bmc: frozenset[str] = frozenset()  # those in the file of --bmcs
    restored_at: float = 0.0  # no flag: when the broker's store was restored from a backup

    budget: int = 2
    budget_window_s: float = 86400.0
    cool_down_s: float = 120.0
    max_concurrent: int = 8

    request_wait_s: float = 30.0
    business_wait_s: float = 15.0
    drain_timeout_s: float = 900.0
    retry_s: float = 5.0
    start_within_s: float = 30.0
    reset_timeout_s: float = 360.0
    reboot_timeout_s: float = 1200.0
    page_after_s: float = 600.0

    flag_after: int = 3  # 0: incidents are not counted
    flag_window_s: float = 28 * 86400.0
    flagged: str = "report"  # or avoid, or hold

    blame_chips: int = 3
    blame_window_s: float = 30.0

    breaker_percent: float = 5.0
    breaker_window_s: float = 300.0
    breaker_held_percent: float = 10.0
    breaker_min_nodes: int = 3

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        """Take the command's parameters by name. A time's flag lacks its field's `_s`."""
        given = {**flags, "only": parse_selector(flags["only"])}
        given["scheduler"] = not flags["no_scheduler"]
        names = {each.name: each.name.removesuffix("_s") for each in fields(cls)}
        return cls(**{name: given[flag] for name, flag in names.items() if flag in given})
