"""These events go with an operator's commands: a silence, a narrow release, and a drain."""

from typing import Annotated

from ftbus.events.catalog.kind import (
    AGENTS,
    CONTROLLERS,
    NPU_SPACE,
    OPERATORS,
    RESET_SPACE,
    Kind,
    Note,
    Payload,
)
from ftbus.events.catalog.resets import Holder
from ftbus.events.event import Severity
from ftbus.events.models import Field


class SilenceRule(Payload):
    """This says which of a node's faults an operator has silenced, how far, and for how long.

    It covers the faults that have both its code and its source. With neither, it covers none.
    """

    reason: str
    lasts_s: Annotated[float, Field(gt=0, lt=2**32)]  # from when the event was stored
    code: str | None = None
    source: str | None = None
    actions: bool = False  # False: only pages are stopped


class Pardon(Payload):
    """A pardon names the one chip, fault or failed repair that an operator has seen to."""

    reason: str = ""
    device: int | None = None
    code: str | None = None  # with `component`, as in the NODE_FAULT
    component: str | None = None
    repair: bool | None = None  # True: the node's own record of reboots, and what was given up


class HolderList(Payload):
    """This lists the processes that have a node's chips open, or says why that is not known."""

    holders: tuple[Holder, ...] = ()  # the first 64
    reason: str = ""  # why the list may be incomplete


FAULTS_SILENCED = Kind(
    RESET_SPACE, "FAULTS_SILENCED", Severity.INFO, SilenceRule, OPERATORS,
    "These faults of a node page nobody for a time. Condition `silence/ID`.",
    guarded_everywhere=False,
)  # fmt: skip
SILENCE_ENDED = Kind(
    RESET_SPACE, "SILENCE_ENDED", Severity.INFO, Note, CONTROLLERS,
    "Closes `FAULTS_SILENCED`.",
    guarded_everywhere=False,
)  # fmt: skip
FAULT_PARDONED = Kind(
    RESET_SPACE, "FAULT_PARDONED", Severity.INFO, Pardon, OPERATORS,
    "Like `NODE_PARDONED`, for one chip, one fault or a failed repair. Conditions `pardon/...`.",
    guarded_everywhere=False,
)  # fmt: skip
HOLDERS_LISTED = Kind(
    NPU_SPACE, "HOLDERS_LISTED", Severity.INFO, HolderList, AGENTS,
    "The processes that have chips open. Condition `holders`, open while the node is drained.",
    guarded_everywhere=False,
)  # fmt: skip
HOLDERS_UNLISTED = Kind(
    NPU_SPACE, "HOLDERS_UNLISTED", Severity.INFO, Note, AGENTS,
    "Closes `HOLDERS_LISTED`.",
    guarded_everywhere=False,
)  # fmt: skip
