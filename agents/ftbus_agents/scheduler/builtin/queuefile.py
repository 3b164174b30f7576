"""Reads `--queues FILE`."""

from pathlib import Path
from typing import Any

import msgspec
from pydantic import ValidationError

from ftbus import InvalidInput, catalog, limits
from ftbus.errors import first_field_error
from ftbus.textfile import read_toml
from ftbus_agents.scheduler.builtin.accounting import ROOT, parent_of

scheduling = catalog.scheduling

# The scheduler publishes all its queues in one event, whose other fields need room too.
_PAYLOAD_BYTES = limits.EVENT_BYTES - 2048


def read_queues(path: Path) -> dict[str, scheduling.Queue]:
    """Read and check the queues, and raise InvalidInput with the place of any mistake."""
    document = read_toml(path)
    if not document:
        raise InvalidInput(f"{path} has no queue; start one with [{scheduling.DEFAULT}]")
    queues = {name: _queue(table, f"{path}, [{name}]") for name, table in document.items()}
    for name in queues:
        if "" in name.split("/") or not name.isprintable():
            raise InvalidInput(f'{path}: bad queue name {name!r}; write it like "research/llm"')
        if parent_of(name) not in (ROOT, *queues):
            raise InvalidInput(f"{path}: [{name}] has no parent; add [{parent_of(name)}]")
    draft = scheduling.QUEUES_CONFIGURED.draft(scheduling.Queues(queues=queues))
    if (size := len(msgspec.msgpack.encode(draft.payload))) > _PAYLOAD_BYTES:
        raise InvalidInput(
            f"{path}: its {len(queues):,} queues take {size:,} bytes on the bus, and the limit is "
            f"{_PAYLOAD_BYTES:,}; use fewer queues, partitions or user weights"
        )
    return queues


def _queue(table: Any, where: str) -> scheduling.Queue:
    """Read one queue. Its partitions inherit the bounds that they do not set themselves."""
    _check_keys(table, scheduling.Queue, where)
    partitions = table.get("partitions", {})
    if isinstance(partitions, dict):
        for name, bounds in partitions.items():
            _check_keys(bounds, scheduling.Bounds, f"{where}, partition {name}")
        shared = {key: table[key] for key in scheduling.Bounds.model_fields if key in table}
        table = table | {"partitions": {name: shared | each for name, each in partitions.items()}}
    try:
        return scheduling.Queue.model_validate(table, strict=True)
    except ValidationError as error:
        invalid = first_field_error(error)
        keys = (each for each in invalid.place.split(".") if each in scheduling.Bounds.model_fields)
        if key := next(keys, None):
            raise InvalidInput(
                f'{where}: {key} is a number of chips or a percentage, such as 64 or "60%", '
                f"not {invalid.given!r}"
            ) from None
        raise InvalidInput(f"{where}: {invalid}") from None


def _check_keys(table: Any, model: type[catalog.Payload], where: str) -> None:
    """Reject unknown settings, which a payload's own validation would let pass."""
    if not isinstance(table, dict):
        raise InvalidInput(f"{where} must be a table of settings")
    for key in table:
        if key not in model.model_fields:
            known = ", ".join(model.model_fields)
            raise InvalidInput(f"{where}: unknown setting {key!r}; the settings are {known}")
