"""Defines the messages between the agent and its worker process.

The agent sends one `DriverCall` at a time. The worker sends lists of `FaultEvent`s, and ends a
list with a `CallResult` when the call is over. Each frame is a length and a pickle, which is safe
because the socket pair joins two processes of one program and nothing else.
"""

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar, TypeVarTuple

from ftbus_agents.npu.driver.interface import ChipAddress, Driver, FaultEvent

LENGTH = struct.Struct("!I")

# A worker is never killed inside one of these calls, since that could leave chips off the bus.
RESET_CALLS = ("reset_out_of_band", "reset")
# An out-of-band reset goes through the BMC, and retries and sleeps for about a minute in all.
RESET_CALL_LIMIT_S = 120

# What a call is about, and so what is to blame if it hangs or crashes: one chip, or an operation.
CallTarget = ChipAddress | Literal["open", "subscribe", "count", "holders", "reset"]

T = TypeVar("T")
Args = TypeVarTuple("Args")


@dataclass(frozen=True, slots=True)
class DriverCall(Generic[T]):
    """Asks the worker to call a method of `Driver`, which returns a `T`."""

    method: str
    arguments: tuple[object, ...] = ()


@dataclass(frozen=True, slots=True)
class CallResult:
    """Carries what a call returned, or the DriverError that it raised."""

    value: object


# The worker answers this itself, so that the interpreter's start is timed apart from the driver's.
HELLO: DriverCall[None] = DriverCall("hello")
# A handler cannot cross the socket, so the worker supplies its own.
SUBSCRIBE: DriverCall[bool] = DriverCall("subscribe")


def call_of(method: Callable[[Driver, *Args], T], *arguments: *Args) -> DriverCall[T]:
    """Build a call whose arguments and result are type-checked against `Driver`."""
    return DriverCall(method.__name__, arguments)


def frame(message: DriverCall[T] | list[FaultEvent | CallResult]) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body
