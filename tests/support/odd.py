"""Makes built-in events whose payloads are valid, but such as no well-behaved publisher sends."""

import enum
import types
import typing
from dataclasses import replace

import pydantic

from ftbus import InvalidInput, catalog
from ftbus.wire import events as wire

TEXTS = (
    "", "80E18005", "40F84E00", "port 3 down\nCRC errors", "a/b", "\x1b[2J\x00", "%s {0}", "'\"\\",
    "风扇\u202e", "[0x00f103b0,155907,na,na]", "[a\n,b,c,d]", "n[1-99999999999]", "n[", "n1",
    "n[1-2]", "50%", "é" * 700, "x" * 30_000, "x" * 63_000,
)  # fmt: skip
INTEGERS = (0, 0, 1, 1, 3, 3, 7, 8, -1, 2**17, 2**31, 2**39, 2**63 - 1, -(2**63))
NAMES = (None, "train", "train", "train", "a/b", "风" * 255, "%/" * 127)
ATTEMPTS = (None, "1", "2.0", "-", "1-x", "9" * 255)
CONDITIONS = (
    None, "c", "c2", "inventory", "hold/operator", "hold/foreign", "hold/fault/3/A", "request/0",
    "order/0", "history/0", "plan/0", "reset/", "reset/chip/3", "unkillable/" + "7" * 1013,
    "pause/breaker", "queues", "job/{job}", "attempt/{job}", "stop/{job}", "move/{job}/{attempt}",
    "request/{job}/{attempt}", "grant/{job}/{attempt}", "order/{job}/{attempt}",
    "ranks/{job}/{attempt}", "chips/{job}/{attempt}", "x" * 1024,
)  # fmt: skip


def _value(chance, annotation, now):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _value(chance, arguments[0], now)
    if origin in (typing.Union, types.UnionType):
        return _value(chance, chance.choice(arguments), now)
    if origin is typing.Literal:
        return chance.choice(arguments)
    if origin is tuple:
        if arguments[0] is int and chance.random() < 0.5:
            return chance.choice([[*range(8)], [*range(8)], [*range(0, 12_000, 2)]])
        return [_value(chance, arguments[0], now) for _ in range(chance.choice([0, 1, 1, 3]))]
    if origin is dict:
        pairs = range(chance.choice([0, 1, 2]))
        return dict([_value(chance, each, now) for each in arguments] for _ in pairs)
    if issubclass(annotation, pydantic.BaseModel):
        fields = annotation.model_fields.items()
        chosen = [each for each in fields if each[1].is_required() or chance.random() < 0.6]
        return {name: _value(chance, field.annotation, now) for name, field in chosen}
    if issubclass(annotation, enum.Enum):
        return chance.choice([*annotation])
    floats = (0.0, -1.0, 1e-9, 30.0, now, now + 60, 1e18, 1e308, -1e308)
    choices = {str: TEXTS, int: INTEGERS, float: floats, bool: (True, False), type(None): [None]}
    return chance.choice(choices[annotation])


def odd_draft(chance, kind, now, *, nodes=("n1", "n1", "n1", "n2", None), attempts=()):
    """Return a draft that a client can send. `attempts` are real ones, which it often names."""
    while True:
        job, attempt = chance.choice(NAMES), chance.choice([*ATTEMPTS, *attempts * 6])
        condition = chance.choice(CONDITIONS)
        try:
            payload = kind.payload.model_validate(_value(chance, kind.payload, now))
            draft = kind.draft(
                payload,
                node=chance.choice(nodes),
                job=job,
                attempt=attempt,
                ranks=chance.choice([(), (0,), (2**31 - 1,)]),
                condition=condition and condition.format(job=job, attempt=attempt),
            )
            draft = replace(draft, closes=bool(condition) and chance.random() < 0.1)
            wire.from_draft(draft, "id", "client", now)
        except (pydantic.ValidationError, InvalidInput):
            continue
        return draft


KINDS = list(catalog.KINDS.values())
