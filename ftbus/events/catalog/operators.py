"""These events are what operators say about single faults: a silence, or a pardon."""

from typing import Annotated

from pydantic import Field

from ftbus.events.catalog.kind import (
    BUS_SPACE,
    CONTROLLERS,
    OPERATORS,
    RESET_SPACE,
    Kind,
    Note,
    Payload,
)
from ftbus.events.event import Severity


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
    """A pardon names the one chip, or the one fault of a node, that an operator has seen to."""

    reason: str = ""
    device: int | None = None
    code: str | None = None  # with `component`, as in the NODE_FAULT
    component: str | None = None


FAULTS_SILENCED = Kind(
    BUS_SPACE, "FAULTS_SILENCED", Severity.INFO, SilenceRule, OPERATORS,
    "These faults of a node page nobody for a time. Condition `silence/ID`.",
    guarded_everywhere=False,
)  # fmt: skip
SILENCE_ENDED = Kind(
    BUS_SPACE, "SILENCE_ENDED", Severity.INFO, Note, CONTROLLERS,
    "Closes `FAULTS_SILENCED`.",
    guarded_everywhere=False,
)  # fmt: skip
FAULT_PARDONED = Kind(
    RESET_SPACE, "FAULT_PARDONED", Severity.INFO, Pardon, OPERATORS,
    "Like `NODE_PARDONED`, for one chip or one fault of the node. Conditions `pardon/...`.",
    guarded_everywhere=False,
)  # fmt: skip
