"""This module gives events and payloads their base: pydantic's, or in `ftbus run` a light one.

The wrapper runs no code of a user's, so nobody sees the difference, and pydantic would add half
again to its memory and start-up. All that a wrapper loads must take these names from here.
"""

from typing import TYPE_CHECKING

from ftbus import events

if TYPE_CHECKING or events.uses_pydantic:
    from pydantic import (
        BaseModel,
        ConfigDict,
        Field,
        StrictBool,
        StringConstraints,
        ValidationError,
    )

    from ftbus.events.deferred import DeferredModel, deferred, filled
else:
    from ftbus.events.light import (
        BaseModel,
        ConfigDict,
        DeferredModel,
        Field,
        StrictBool,
        StringConstraints,
        ValidationError,
        deferred,
        filled,
    )

__all__ = [
    "BaseModel",
    "ConfigDict",
    "DeferredModel",
    "Field",
    "StrictBool",
    "StringConstraints",
    "ValidationError",
    "deferred",
    "filled",
]
