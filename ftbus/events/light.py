"""This module has, on msgspec, the few parts of pydantic that `ftbus run` uses. See models.py.

The catalog stays the one definition of each payload. tests/events/test_light.py holds that both
bases read and write every kind alike, and that a malformed event means the same to a rank.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import msgspec

_FIELD_IN_ERROR = re.compile(r"at `\$\.(\w+)|^Object missing required field `(\w+)`$")

ConfigDict = dict
StrictBool = bool


class ValidationError(ValueError):
    """A value does not fit its model. Unlike pydantic's error, it knows only the first field."""

    def errors(self) -> list[dict[str, Any]]:
        found = _FIELD_IN_ERROR.search(str(self))
        return [{"loc": (found[1] or found[2],) if found else ()}]


def Field(
    *, default_factory: Callable[[], Any] | None = None, strict: bool = False, **limits: Any
) -> Any:
    if default_factory:
        return msgspec.field(default_factory=default_factory)
    return msgspec.Meta(**limits)


def StringConstraints(**_: object) -> None:
    """Ignore them. Only `Event` has any, and ftbus.wire checks each event that is made here."""


class _ModelMeta(msgspec.StructMeta):
    """Makes the fields of each subclass keyword-only too, which msgspec does not hand down."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        return super().__new__(cls, name, bases, namespace, kw_only=True, frozen=True)


class BaseModel(msgspec.Struct, metaclass=_ModelMeta):
    """A frozen model, whose constructor checks nothing."""

    @classmethod
    def model_rebuild(cls) -> None:
        """Build the validator now, which msgspec otherwise does at the first use."""
        msgspec.msgpack.Decoder(cls)

    @classmethod
    def model_validate(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return msgspec.convert(fields, cls, strict=False)
        except msgspec.ValidationError as error:
            raise ValidationError(str(error)) from None

    def model_copy(self, *, update: Mapping[str, Any]) -> Self:
        return msgspec.structs.replace(self, **update)

    def model_dump(self, *, mode: str, exclude_none: bool) -> Any:
        """Return what pydantic does for `mode="json", exclude_none=True`, the only form in use."""
        assert mode == "json" and exclude_none
        return _as_json(self)


def _as_json(value: object) -> object:
    match value:
        case BaseModel():
            fields = msgspec.structs.asdict(value).items()
            return {name: _as_json(each) for name, each in fields if each is not None}
        case dict():
            return {str(key): _as_json(each) for key, each in value.items()}
        case tuple() | list():
            return [_as_json(each) for each in value]
    return msgspec.to_builtins(value)


DeferredModel = BaseModel
M = TypeVar("M", bound=BaseModel)


def filled(kind: type[M], fields: dict[str, Any]) -> M:
    return kind(**fields)


def deferred(kind: type[M], source: Any) -> M:
    """Make the model at once, since a wrapper publishes too little to gain by waiting."""
    return kind(**source.as_fields())
