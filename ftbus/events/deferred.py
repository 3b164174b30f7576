"""This module lets a pydantic model be made now, and filled in when somebody first looks at it.

`publish` must return an `Event`, but few callers read it, and making its fields costs a third of
the whole call. This depends on how pydantic lays out a model, so tests/events/test_raw.py compares
such an event with an ordinary one in every use.
"""

from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from pydantic import BaseModel


class FieldSource(Protocol):
    """Gives all the fields of a model, already checked, in a dict that the model may keep."""

    def as_fields(self) -> dict[str, Any]: ...


class DeferredModel(BaseModel):
    """A model whose instance may hold only a `FieldSource`, until its first use.

    Every use reads either `__dict__` or an attribute that is still missing, so those two fill it.
    """

    __slots__ = ("_source",)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            _fill_from_source(self)
            try:
                return object.__getattribute__(self, name)
            except AttributeError:
                return super().__getattr__(name)

        @property
        def __dict__(self):
            if not _get_fields(self):
                _fill_from_source(self)
            return _get_fields(self)

        @__dict__.setter
        def __dict__(self, fields):
            _set_fields(self, fields)


M = TypeVar("M", bound=DeferredModel)

_new = object.__new__
_get_fields = vars(BaseModel)["__dict__"].__get__
_set_fields, _set_given, _set_extra, _set_private = (
    vars(BaseModel)[f"__{slot}__"].__set__
    for slot in ("dict", "pydantic_fields_set", "pydantic_extra", "pydantic_private")
)
_source_slot = vars(DeferredModel)["_source"]
_set_source = _source_slot.__set__
_ALL_FIELDS: dict[type, set[str]] = {}  # one set for all the instances of a model


def deferred(kind: type[M], source: FieldSource) -> M:
    """Make a model that asks `source` for its fields when it is first used."""
    model = _new(kind)
    _set_source(model, source)
    return model


def filled(kind: type[M], fields: dict[str, Any]) -> M:
    """Make a model now. `model_construct` loops over the fields, and costs more than validating."""
    model = _new(kind)
    _fill(model, fields)
    return model


def _fill(model: DeferredModel, fields: dict[str, Any]) -> None:
    kind = type(model)
    _set_given(model, _ALL_FIELDS.get(kind) or _ALL_FIELDS.setdefault(kind, {*fields}))
    _set_extra(model, None)
    _set_private(model, None)
    _set_fields(model, fields)  # last, so that another thread never sees half a model


def _fill_from_source(model: DeferredModel) -> None:
    try:
        source = _source_slot.__get__(model)
    except AttributeError:  # it was never deferred
        return
    if source is not None:
        _fill(model, source.as_fields())
        _set_source(model, None)
