"""Publishing in FTB's manner: one space, and names whose severity is fixed beforehand."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from ftbus.arguments import bad_argument, checked_path
from ftbus.events.event import Severity
from ftbus.events.schema import Schema
from ftbus.textfile import read_text

Published = TypeVar("Published")
Declarations = Mapping[str, Severity | str] | str | os.PathLike[str]


class DeclaredEvents(Generic[Published]):
    """Publishes the declared events of one space by name alone. `Bus.declare` makes one."""

    def __init__(self, publish: Callable[..., Published], space: str, events: Declarations) -> None:
        self._publish = publish
        self._schema = Schema(space)
        if isinstance(events, Mapping):
            for name, severity in events.items():
                self._schema.add(name, severity)
        elif isinstance(events, str | os.PathLike):
            self._schema.add_file(read_text(checked_path(events, "events")), os.fspath(events))
        else:
            rule = "a mapping of names to severities, or a schema file's path"
            raise bad_argument("events", rule, events)

    @property
    def space(self) -> str:
        return self._schema.space

    @property
    def events(self) -> Mapping[str, Severity]:
        """Each name as it was declared, with its severity."""
        return self._schema.events

    def publish(self, name: str, **options: Any) -> Published:
        """As the bus's own `publish`. Raises InvalidInput for a name that was not declared."""
        return self._publish(self.space, name, self._schema.severity_of(name), **options)
