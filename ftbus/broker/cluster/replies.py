"""These are the parts of NATS's JSON replies that a broker reads, under NATS's own names."""

from datetime import datetime
from typing import Any

from msgspec import Struct


class StreamConfig(Struct):
    """This is how a stream was set up. A limit of 0 or less means that there is none."""

    name: str
    num_replicas: int
    storage: str
    persist_mode: str = ""
    republish: dict[str, object] = {}
    max_age: int = 0
    max_msgs: int = 0
    max_bytes: int = 0
    max_msgs_per_subject: int = 0


class StreamState(Struct):
    """This is what a stream holds now."""

    messages: int
    bytes: int
    first_seq: int
    last_seq: int
    subjects: dict[str, int] = {}  # message counts, if the request had a `subjects_filter`


class ReplicaInfo(Struct):
    """This is a server that follows a stream's leader."""

    name: str
    active: int  # nanoseconds since the leader heard from it, or 0 if it never has


class RaftGroup(Struct):
    """These are the servers that replicate a stream."""

    leader: str = ""
    replicas: tuple[ReplicaInfo, ...] = ()


class StreamInfo(Struct):
    """This is the reply to STREAM.INFO."""

    config: StreamConfig
    state: StreamState
    cluster: RaftGroup | None = None
    ts: datetime | None = None  # the server's clock


class ServerInfo(Struct):
    """This is a server's VARZ report. It has a `jetstream.config` only if JetStream is on."""

    server_name: str
    version: str
    jetstream: dict[str, Any] = {}
