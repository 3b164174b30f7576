"""How a program in `job.recover` talks to its `ftbus run --recover`.

The program never speaks of a recovery on the bus: its wrapper does. They exchange packets of JSON
on a socket in the wrapper's folder, and a packet may carry one descriptor.

    program                         wrapper
    Ready                     ──►
                              ◄──   KeptMemory, for each piece that an earlier process has left
                              ◄──   Join: at once in a new job, and else when there is a plan
    Resumed, after one step   ──►
                              ◄──   Interrupt
    Parked                    ──►
                              ◄──   Join again; or Save, answered by Saved; or GiveUp

The two sides may be of different releases, so each ignores the messages and fields that it does
not know.
"""

import contextlib
import os
import socket
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from ftbus.workload.launch import RECOVERY_SOCKET

_PACKET_BYTES = 128 * 1024


class Ready(Struct, tag=True):
    """The program has entered `job.recover`, holds no state yet, and waits for `Join`."""


class Parked(Struct, tag=True):
    """The program has left its process group, and waits.

    It is the answer to `Interrupt`. A program also sends it unasked, with an `error`, when its
    training function raises. One that does not park in time, or exits, is replaced.
    """

    step: int | None = None  # the finished steps of the state that it holds intact, if it does
    can_save: bool = False  # it can write a checkpoint of that state without its peers
    error: str | None = None


class RestartNeeded(Struct, tag=True):
    """The job cannot go on in place, so all its ranks must start anew."""

    reason: str


class Resumed(Struct, tag=True):
    """The program has finished its first step since `Join`, or has found none left to do."""

    step: int | None


class Saved(Struct, tag=True):
    """The answer to `Save`."""

    error: str | None = None


class Finished(Struct, tag=True):
    """The program has left `job.recover`, and can no longer park."""


class KeptMemory(Struct, tag=True):
    """Carries a file in memory, which the wrapper keeps under this name for the next process.

    Sent by the program without a descriptor, it has the wrapper drop the file. The wrapper also
    drops all of them after a fault of the rank's chip, and at a warm restart.
    """

    name: str


class Interrupt(Struct, tag=True):
    """The program must park. With `at_step_end` nothing has failed, and no work may be lost."""

    generation: int
    cause: str  # the id of JOB_RECOVERING, under which the ranks can agree on a step
    at_step_end: bool = False


class Join(Struct, tag=True):
    """The program must form this generation's process group, as this rank.

    With no `port`, the ranks meet as the process's own variables say (`env://`). Otherwise rank 0
    serves a new store there, on the listening socket that its packet carries. The ranks settle in
    the new group who gives state to whom.
    """

    generation: int
    rank: int
    size: int
    host: str | None = None
    port: int | None = None


class Save(Struct, tag=True):
    """The job cannot go on, and this rank alone must write a checkpoint of its state."""


class GiveUp(Struct, tag=True):
    """No recovery will come. A program that has parked with an `error` raises it now."""

    reason: str


FromProgram = Ready | Parked | RestartNeeded | Resumed | Saved | Finished | KeptMemory
FromWrapper = Interrupt | Join | Save | GiveUp | KeptMemory
M = TypeVar("M")


class RecoveryChannel(Generic[M]):
    """One end of the connection, which receives messages of the type `M`."""

    def __init__(self, connected: socket.socket, decoder: msgspec.json.Decoder[M]) -> None:
        self.socket = connected
        self._decoder = decoder

    def send(self, message: FromProgram | FromWrapper, descriptor: int | None = None) -> None:
        """Send from any thread. If the other end has gone, `receive` will tell."""
        descriptors = [] if descriptor is None else [descriptor]
        with contextlib.suppress(OSError):
            socket.send_fds(self.socket, [msgspec.json.encode(message)], descriptors)

    def receive(self) -> tuple[M, int | None]:
        """Return the next message, and a descriptor for the caller to close. Raises EOFError."""
        while True:
            try:
                packet, descriptors, _, _ = socket.recv_fds(self.socket, _PACKET_BYTES, 1)
            except ConnectionError:
                raise EOFError from None
            if not packet:
                raise EOFError
            descriptor = descriptors[0] if descriptors else None
            if descriptor is not None:
                os.set_inheritable(descriptor, False)
            with contextlib.suppress(msgspec.DecodeError):
                return self._decoder.decode(packet), descriptor
            if descriptor is not None:
                os.close(descriptor)

    def close(self) -> None:
        # A forked data loader has a copy, so closing alone would not tell the other end.
        with self.socket, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


def connect_to_wrapper(folder: str) -> RecoveryChannel[FromWrapper] | None:
    """Return the program's end, or None if the wrapper with that folder does not recover."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(None)  # whatever default the program has set
    try:
        connection.connect(f"{folder}/{RECOVERY_SOCKET}")
    except OSError:
        connection.close()
        return None
    return RecoveryChannel(connection, msgspec.json.Decoder(FromWrapper))
