"""A client written from docs/reference/protocol.md alone, to say what the SDK never would."""

import asyncio
import time
from collections import deque

import msgpack
import zmq
import zmq.asyncio

from tests.support.waiting import PATIENCE_S


def body(**fields):
    event = {"id": "raw-1", "time": time.time(), "space": "a.b.c", "name": "X", "severity": "info"}
    return msgpack.packb(event | fields)


class RawClient:
    def __init__(self, url, **options):
        self._context = zmq.asyncio.Context()
        self.socket = self._context.socket(zmq.DEALER)
        for name, value in options.items():
            setattr(self.socket, name, value)
        self.socket.connect(url)
        self._unread = deque()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.destroy(linger=0)

    async def send(self, *messages):
        await self.socket.send(msgpack.packb(messages))

    async def expect(self, kind):
        """The next message of this type; others are passed over."""
        async with asyncio.timeout(PATIENCE_S):
            while True:
                if not self._unread:
                    self._unread.extend(msgpack.unpackb(await self.socket.recv()))
                if (message := self._unread.popleft())["t"] == kind:
                    return message

    async def hello(self, answer="welcome", **fields):
        await self.send({"t": "hello", "protocol": 1, "instance": f"raw-{id(self)}", **fields})
        return await self.expect(answer)

    async def publish(self, number, *bodies, floor=1, **fields):
        batch = {"t": "publish", "producer": "p", "n": number, "floor": floor, "events": bodies}
        await self.send(batch | fields)
        return await self.expect("receipts")
