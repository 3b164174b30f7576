"""ftbus and its peers behind one small interface, each through its own asyncio client.

Every system carries the same event, about 300 bytes of msgpack. Redis and JetStream sync each
write before they acknowledge it; Mosquitto cannot. Only ftbus validates, filters or removes
duplicates. Clients use TCP, except where a name says otherwise.
"""

import asyncio
import contextlib
import socket
import subprocess
import time
from pathlib import Path

from msgspec import msgpack

import ftbus
from benchmarks.processes import FTBUS, find_program, free_port, running

PAYLOAD = {"device": 3, "code": "80E18005", "level": "RestartNPU", "detail": "x" * 60}


def _packed(sent):
    return msgpack.encode(
        {
            "id": "0123456789abcdef-1234",
            "time": time.time(),
            "space": "site.bench.load",
            "name": "BENCH_FAULT",
            "severity": "error",
            "node": "node-0042",
            "client": "bench",
            "job": "llama-70b",
            "ranks": [3],
            "payload": {**PAYLOAD, "sent": sent},
        }
    )


def _sent(data):
    return msgpack.decode(data)["payload"]["sent"]


class Ftbus:
    name = "ftbus"
    needs = None
    flags = ("--insecure",)
    credentials = None

    @contextlib.contextmanager
    def serve(self, folder):
        port = free_port()
        self.url = f"tcp://127.0.0.1:{port}"
        command = (*FTBUS, "serve", "--listen", self.url, "--data", folder, *self.flags)
        with running(*command, port=port) as process:
            yield process

    def connect(self):
        return ftbus.connect(self.url, credentials=self.credentials, name="bench", timeout=120)

    @contextlib.asynccontextmanager
    async def publisher(self):
        async with self.connect() as bus:
            yield lambda sent: bus.publish(
                "site.bench.load",
                "BENCH_FAULT",
                "error",
                node="node-0042",
                job="llama-70b",
                ranks=[3],
                payload={**PAYLOAD, "sent": sent},
            )

    async def subscribe(self, ready, received):
        async with self.connect() as bus, bus.subscribe("job=llama-70b") as events:
            ready()
            async for event in events:
                received(event.payload["sent"])


class FtbusCurve(Ftbus):
    name = "ftbus with CURVE"
    flags = ()

    @contextlib.contextmanager
    def serve(self, folder):
        with super().serve(folder) as process:
            create = ("keys", "create", "bench", "--role", "publisher", "--space", "site.*.*")
            where = ("--out", folder, "--url", f"ipc://{folder}/broker.sock")
            subprocess.run([*FTBUS, *create, *where], check=True, capture_output=True)
            self.credentials = Path(folder, "bench.key")
            yield process


class FtbusUnix(Ftbus):
    name = "ftbus, Unix socket"

    @contextlib.contextmanager
    def serve(self, folder):
        self.flags = ("--insecure", "--listen", url := f"ipc://{folder}/broker.sock")
        with super().serve(folder) as process:
            self.url = url
            yield process

    @contextlib.asynccontextmanager
    async def gathering(self):
        async with self.publisher() as publish:
            yield lambda count: asyncio.gather(*[publish(time.monotonic()) for _ in range(count)])

    @contextlib.asynccontextmanager
    async def batching(self):
        def draft():
            return ftbus.Draft(
                "site.bench.load",
                "BENCH_FAULT",
                "error",
                node="node-0042",
                job="llama-70b",
                ranks=[3],
                payload={**PAYLOAD, "sent": time.monotonic()},
            )

        async with self.connect() as bus:
            yield lambda count: bus.send_batch([draft() for _ in range(count)])


class Redis:
    """Concurrent writes share a pipeline, and so a sync, as ftbus's share a frame."""

    name = "Redis Streams"
    needs = "redis-server"

    def serve(self, folder):
        self.port = free_port()
        place = ("--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--save", "")
        log = ("--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", 0)
        self.path = f"{folder}/redis.sock"
        return running(
            find_program(self.needs), *place, "--unixsocket", self.path, *log, port=self.port
        )

    def _client(self):
        import redis.asyncio

        return redis.asyncio.Redis(host="127.0.0.1", port=self.port, socket_timeout=None)

    @contextlib.asynccontextmanager
    async def publisher(self):
        waiting, flushing = [], set()

        async def flush():
            batch, waiting[:] = list(waiting), []
            pipeline = client.pipeline(transaction=False)
            for data, _ in batch:
                pipeline.xadd("events", {"e": data})
            for (_, done), result in zip(batch, await pipeline.execute(), strict=True):
                done.set_result(result)

        def publish(sent):
            if not waiting:
                flushing.add(task := asyncio.create_task(flush()))
                task.add_done_callback(flushing.discard)
            waiting.append((_packed(sent), done := asyncio.get_running_loop().create_future()))
            return done

        async with self._client() as client:
            yield publish

    @contextlib.asynccontextmanager
    async def lone_publisher(self):
        """A lone write is quicker without a pipeline."""
        async with self._client() as client:
            yield lambda sent: client.xadd("events", {"e": _packed(sent)})

    async def subscribe(self, ready, received):
        async with self._client() as client:
            newest = await client.xrevrange("events", count=1)
            last = newest[0][0] if newest else "0"
            ready()
            while True:
                for entry, fields in (await client.xread({"events": last}, block=0))[0][1]:
                    last = entry
                    received(_sent(fields[b"e"]))


class RedisUnix(Redis):
    name = "Redis Streams, Unix socket"

    def _client(self):
        import redis.asyncio

        return redis.asyncio.Redis(unix_socket_path=self.path, socket_timeout=None)

    @contextlib.asynccontextmanager
    async def pipelining(self):
        async with self._client() as client:
            yield lambda count: _pipeline(client, count).execute()

    @contextlib.asynccontextmanager
    async def pipelining_without_asyncio(self):
        """The blocking client is quicker still, since hiredis packs its commands."""
        import redis

        async def write(count):
            _pipeline(client, count).execute()

        with redis.Redis(unix_socket_path=self.path, socket_timeout=None) as client:
            yield write


def _pipeline(client, count):
    pipeline = client.pipeline(transaction=False)
    for _ in range(count):
        pipeline.xadd("events", {"e": _packed(time.monotonic())})
    return pipeline


class JetStream:
    name = "JetStream"
    needs = "nats-server"

    def serve(self, folder):
        self.port = free_port()
        config = Path(folder, "nats.conf")
        config.write_text(
            f'listen: "127.0.0.1:{self.port}"\n'
            f'jetstream {{ store_dir: "{folder}", sync_interval: always }}\n'
        )
        return running(find_program(self.needs), "-c", config, port=self.port)

    @contextlib.asynccontextmanager
    async def _stream(self):
        import nats

        async with await nats.connect(f"nats://127.0.0.1:{self.port}") as client:
            stream = client.jetstream(timeout=60)
            await stream.add_stream(name="events", subjects=["events"])
            yield stream

    @contextlib.asynccontextmanager
    async def publisher(self):
        async with self._stream() as stream:
            yield lambda sent: stream.publish("events", _packed(sent))

    async def subscribe(self, ready, received):
        async def deliver(message):
            received(_sent(message.data))

        async with self._stream() as stream:
            await stream.subscribe(
                "events", cb=deliver, ordered_consumer=True, deliver_policy="new"
            )
            ready()
            await asyncio.Event().wait()


class Mosquitto:
    name = "Mosquitto (no sync)"
    needs = "mosquitto"

    def serve(self, folder):
        self.port = free_port()
        config = Path(folder, "mosquitto.conf")
        config.write_text(
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n"
            "max_inflight_messages 0\nmax_queued_messages 0\n"
        )
        return running(find_program(self.needs), "-c", config, port=self.port)

    def _client(self):
        import aiomqtt

        no_delay = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
        client = aiomqtt.Client(
            "127.0.0.1", self.port, max_inflight_messages=1024, socket_options=no_delay, timeout=60
        )
        client.pending_calls_threshold = 10_000
        return client

    @contextlib.asynccontextmanager
    async def publisher(self):
        async with self._client() as client:
            yield lambda sent: client.publish("events", _packed(sent), qos=1)

    async def subscribe(self, ready, received):
        async with self._client() as client:
            await client.subscribe("events", qos=1)
            ready()
            async for message in client.messages:
                received(_sent(message.payload))
