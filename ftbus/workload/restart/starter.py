"""Ends the command's process and starts the next, through the reaper and the fork servers."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable, Mapping

from ftbus.workload.command import WrappedCommand
from ftbus.workload.forks.forkserver import PACKET_BYTES
from ftbus.workload.forks.servers import ForkServers

_FORK_S = 10.0


class ProcessStarter:
    """Replaces one command's process. It keeps what the warm server has said of its imports.

    The wrapper passes the reaper's answers to `on_reply`. Only one is awaited at a time.
    """

    def __init__(
        self, command: WrappedCommand, servers: ForkServers, say: Callable[[str], None]
    ) -> None:
        self.has_store = False  # a warm process can serve PyTorch's store on a given socket
        self._reaper, self._servers, self._say = command.reaper, servers, say
        self._replies: asyncio.Queue[bytes] = asyncio.Queue()
        self._one_at_a_time = asyncio.Lock()
        self._preloaded = asyncio.Event()
        self._warm = False
        # It is said only at the first restart, since a healthy job is quiet.
        self._why_slow: list[str] = []

    async def preload(self) -> None:
        """Have the warm server import the program's modules, and wait until it has."""
        server = self._servers.warm
        server.setblocking(False)
        try:
            if self._servers.python:
                server.send(b"1")
                loaded = json.loads(
                    await asyncio.get_running_loop().sock_recv(server, PACKET_BYTES)
                )
                self._warm, self.has_store = True, loaded["has_store"]
                excluded = loaded["excluded"].items()
                self._why_slow = [f"{name} is imported anew, since {why}" for name, why in excluded]
        except (OSError, ValueError):
            self._why_slow = ["the program starts cold, since its fork server has failed"]
        finally:
            self._preloaded.set()

    def dismiss(self) -> None:
        """Have the servers exit, since the job will not recover."""
        self._servers.warm.close()
        self._servers.cold.close()

    def on_reply(self, reply: bytes) -> None:
        self._replies.put_nowait(reply)

    async def end(self, *, at_once: bool) -> bool:
        """End the command's whole tree, and return False if some of it cannot be killed."""
        async with self._one_at_a_time:
            self._reaper.clear(at_once=at_once)
            return await self._replies.get() == b"cleared\n"

    async def wait_preloaded(self) -> None:
        """Wait for imports that are still under way, which a cold start would have to repeat."""
        await self._preloaded.wait()

    async def start(self, variables: Mapping[str, str], listener: socket.socket | None) -> bool:
        """Start the command with these variables changed, and return whether that worked.

        It takes `listener`, the socket of the rendezvous that the new process is to serve.
        """
        async with self._one_at_a_time:
            while self._why_slow:
                self._say(self._why_slow.pop(0))
            with listener or contextlib.nullcontext():
                if listener and self.has_store:
                    listener.listen(socket.SOMAXCONN)
                elif listener:
                    listener.close()  # the program binds the port itself
                given = [listener.fileno()] if listener and self.has_store else []
                if self._warm and await self._fork(self._servers.warm, variables, given):
                    return True
            self._warm = self.has_store = False
            return await self._fork(self._servers.cold, variables, [])

    async def _fork(
        self, server: socket.socket, variables: Mapping[str, str], given: list[int]
    ) -> bool:
        python = self._servers.python
        request = {
            "variables": variables,
            "own_group": self._reaper.own_group,
            "mask": list(map(int, self._reaper.mask)),
            "argv": python.argv if python else [],
        }
        gate, theirs = socket.socketpair()
        with gate, theirs:
            gate.setblocking(False)
            try:
                socket.send_fds(server, [json.dumps(request).encode()], [theirs.fileno(), *given])
                theirs.close()
                async with asyncio.timeout(_FORK_S):
                    pid = int(await asyncio.get_running_loop().sock_recv(gate, 16))
            except (OSError, ValueError):
                return False
            self._reaper.follow(pid)
            if await self._replies.get() != b"following\n":
                return False
            with contextlib.suppress(OSError):  # if it has been killed, the reaper will say so
                gate.send(b"1")
        return True
