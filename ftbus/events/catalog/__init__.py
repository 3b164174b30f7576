"""The built-in events and their payloads, a module for each space: `catalog.npu.NPU_FAULT`."""

from typing import Any

from ftbus.events.catalog import bus, npu, ranks, resets, scheduling
from ftbus.events.catalog.kind import Kind, Note, Payload

KINDS: dict[str, Kind[Any]] = {
    kind.name: kind
    for module in (npu, ranks, scheduling, resets, bus)
    for kind in vars(module).values()
    if isinstance(kind, Kind)
}

__all__ = ["KINDS", "Kind", "Note", "Payload", "bus", "npu", "ranks", "resets", "scheduling"]
