"""Reads `--queues FILE`."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ftbus import InvalidInput, catalog
from ftbus.errors import first_field_error
from ftbus.textfile import read_text
from ftbus_agents.scheduler.builtin.accounting import ROOT, parent_of

scheduling = catalog.scheduling


def read_queues(path: Path) -> dict[str, scheduling.Queue]:
    """Read and check the queues, and raise InvalidInput with the place of any mistake."""
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path}: not valid TOML: {error}") from None
    if not document:
        raise InvalidInput(f"{path} has no queue; start one with [{scheduling.DEFAULT}]")
    queues = {name: _queue(table, f"{path}, [{name}]") for name, table in document.items()}
    for name in queues:
        if "" in name.split("/"):
            raise InvalidInput(f'{path}: bad queue name {name!r}; write it like "research/llm"')
        if parent_of(name) not in (ROOT, *queues):
            raise InvalidInput(f"{path}: [{name}] has no parent; add [{parent_of(name)}]")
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
