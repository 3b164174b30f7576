"""What of a node's health outlives its agent."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ftbus.errors import InvalidInput, first_flaw
from ftbus.events.catalog.npu import Chip
from ftbus_agents.npu.health.chip import Counters
from ftbus_agents.npu.health.episode import Episode


class SavedChip(BaseModel):
    model_config = ConfigDict(defer_build=True)

    device: int
    chip: Chip | None
    missing: bool
    episodes: list[Episode]
    counters: Counters


class SavedNode(BaseModel):
    model_config = ConfigDict(defer_build=True)

    version: Literal[1]
    in_maintenance: bool
    chips: list[SavedChip]
    removed_dies: dict[str, Counters]
    switch_alarms: dict[str, float]


def read_saved(saved: Any) -> SavedNode:
    try:
        return SavedNode.model_validate(saved)
    except ValidationError as error:
        raise InvalidInput(
            f"the saved health is damaged, or from a newer ftbus: {first_flaw(error)}"
        ) from None
