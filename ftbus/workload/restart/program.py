"""The wrapper's end of channel.py: its connection to the program, and the memory that it keeps."""

import asyncio
import os
import socket
from collections.abc import Callable

import msgspec

from ftbus.workload.restart import channel

_MOST_KEPT = 64


class ProgramLink:
    """Holds the connection of the command's present process, and the files that outlive it."""

    def __init__(
        self, listener: socket.socket, on_message: Callable[[channel.FromProgram], None]
    ) -> None:
        self._listener, self._on_message = listener, on_message
        self._channel: channel.RecoveryChannel[channel.FromProgram] | None = None
        self._kept: dict[str, int] = {}
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        self.disconnect()
        connection.setblocking(False)
        self._channel = channel.RecoveryChannel(
            connection, msgspec.json.Decoder(channel.FromProgram)
        )
        self._loop.add_reader(connection, self.read)

    def read(self) -> None:
        """Take all that the program has sent. The wrapper also calls this when it has exited."""
        while self._channel:
            try:
                message, descriptor = self._channel.receive()
            except BlockingIOError:
                return
            except EOFError:
                self.disconnect()
                return
            if isinstance(message, channel.KeptMemory):
                self._keep(message.name, descriptor)
                continue
            if descriptor is not None:
                os.close(descriptor)
            if isinstance(message, channel.Ready):
                for name, kept in self._kept.items():
                    self.send(channel.KeptMemory(name), kept)
            self._on_message(message)

    def _keep(self, name: str, descriptor: int | None) -> None:
        if (old := self._kept.pop(name, None)) is not None:
            os.close(old)
        if descriptor is not None and len(self._kept) < _MOST_KEPT:
            self._kept[name] = descriptor
        elif descriptor is not None:
            os.close(descriptor)

    def send(self, message: channel.FromWrapper, descriptor: int | None = None) -> None:
        if self._channel:
            self._channel.send(message, descriptor)

    def drop_memory(self) -> None:
        for name in list(self._kept):
            self._keep(name, None)

    def disconnect(self) -> None:
        """Hear no more from a process that is being ended."""
        if self._channel:
            self._loop.remove_reader(self._channel.socket)
            self._channel.socket.close()
            self._channel = None
