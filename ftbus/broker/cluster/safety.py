"""This module finds what is unsafe about a NATS cluster, as far as its own replies tell."""

import re
from collections.abc import Iterator, Sequence

from ftbus.broker.cluster.replies import RaftGroup, ServerInfo, StreamConfig

# Bugs of nats-server, by the version that fixes each.
_KNOWN_BUGS = {
    # After mere process kills (nats-server issue 6888).
    (2, 10, 23): "can lose a stream",
    # Its sender of Raft messages races the system account's set-up. If it wins, it drops them all
    # until a restart, while /healthz says "ok". Seen in 2.10.27, in 1 of 100 starts under load.
    (2, 11, 0): "can start as a healthy-looking server that never replicates",
}
_SILENT_NS = 10 * 10**9  # a stream's leader hears from each replica every second
_LIMITS = ("max_age", "max_msgs", "max_bytes", "max_msgs_per_subject")


def stream_risks(config: StreamConfig) -> Iterator[str]:
    name = config.name
    if (replicas := config.num_replicas) < 3:
        yield f"the stream {name} has {replicas} of the 3 replicas that survive a server's loss"
    if config.storage != "file":
        yield f"the stream {name} is kept in memory"
    if config.persist_mode == "async":
        yield f"the stream {name} acknowledges before it writes (persist_mode: async)"
    if limits := [each for each in _LIMITS if getattr(config, each) > 0]:
        yield f"the stream {name} has {' and '.join(limits)} set; only the brokers may trim it"


def silent_replicas(group: RaftGroup | None) -> set[str]:
    """Name the replicas that the stream's leader has not heard from lately, or ever."""
    replicas = group.replicas if group else ()
    return {each.name for each in replicas if not 0 < each.active < _SILENT_NS}


def server_risks(url: str, version: str, servers: Sequence[ServerInfo]) -> Iterator[str]:
    """Describe the servers that have a known bug, or that do not sync every write.

    `servers` is empty if the broker may not ask for their reports. All that is known then is the
    `version` of the server at `url`.
    """
    versions = {each.server_name: each.version for each in servers} or {url: version}
    for name, text in versions.items():
        running = tuple(map(int, re.findall(r"\d+", text)[:3]))
        if bug := next((bug for fixed_in, bug in _KNOWN_BUGS.items() if running < fixed_in), None):
            yield f"{name} runs nats-server {text}, which {bug}; use 2.11 or later"
    if not servers:
        yield "cannot tell whether NATS syncs every write; make sure of sync_interval: always"
    for each in servers:
        jetstream = each.jetstream.get("config")
        if jetstream and not jetstream.get("sync_always"):
            yield (
                f"{each.server_name} does not sync every write, so a power cut can lose "
                "acknowledged events; set sync_interval: always"
            )


def access_risks(urls: Sequence[str], logged_in: bool, encrypted: bool) -> Iterator[str]:
    if not logged_in and not encrypted:
        yield "NATS asks for no credentials: whoever reaches it has every right on the bus"
    local = re.compile(r"\w+://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
    if not encrypted and not all(map(local.fullmatch, urls)):
        yield "NATS is reached without TLS, so events and the bus's key cross the network in clear"
