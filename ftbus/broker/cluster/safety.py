"""What is unsafe about a NATS cluster, as far as its own answers tell."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# By the version that mends each.
_FLAWS = {
    # After mere process kills (nats-server issue 6888).
    (2, 10, 23): "can lose a stream",
    # Its sender of Raft messages races the system account's set-up. If it wins, it drops them all
    # until a restart, while /healthz says "ok". Seen in 2.10.27, in 1 of 100 starts under load.
    (2, 11, 0): "can start as a healthy-looking server that never replicates",
}
_SILENT_NS = 10 * 10**9  # a stream's leader hears from each replica every second
_LIMITS = ("max_age", "max_msgs", "max_bytes", "max_msgs_per_subject")

Report = Mapping[str, Any]


def stream_risks(config: Report) -> Iterator[str]:
    name = config["name"]
    if (replicas := config["num_replicas"]) < 3:
        yield f"the stream {name} has {replicas} of the 3 replicas that survive a server's loss"
    if config["storage"] != "file":
        yield f"the stream {name} is kept in memory"
    if config.get("persist_mode") == "async":
        yield f"the stream {name} acknowledges before it writes (persist_mode: async)"
    if limits := [each for each in _LIMITS if config.get(each, 0) > 0]:
        yield f"the stream {name} has {' and '.join(limits)} set; only the brokers may trim it"


def silent_replicas(info: Report) -> set[str]:
    """`active` is the time since the leader heard from one, or 0 if it never has."""
    replicas = info.get("cluster", {}).get("replicas", ())
    return {each["name"] for each in replicas if not 0 < each["active"] < _SILENT_NS}


def server_risks(url: str, version: str, servers: Sequence[Report]) -> Iterator[str]:
    """`version` is that of the server at `url`. `servers` are the VARZ of all that gave theirs."""
    versions = {each["server_name"]: each["version"] for each in servers} or {url: version}
    for name, text in versions.items():
        running = tuple(map(int, re.findall(r"\d+", text)[:3]))
        if flaw := next((flaw for mended, flaw in _FLAWS.items() if running < mended), None):
            yield f"{name} runs nats-server {text}, which {flaw}; use 2.11 or later"
    if not servers:
        yield "cannot tell whether NATS syncs every write; make sure of sync_interval: always"
    for each in servers:
        jetstream = each.get("jetstream", {}).get("config")
        if jetstream and not jetstream.get("sync_always"):
            yield (
                f"{each['server_name']} does not sync every write, so a power cut can lose "
                "acknowledged events; set sync_interval: always"
            )


def access_risks(urls: Sequence[str], logged_in: bool, encrypted: bool) -> Iterator[str]:
    if not logged_in and not encrypted:
        yield "NATS asks for no credentials: whoever reaches it has every right on the bus"
    local = re.compile(r"\w+://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
    if not encrypted and not all(map(local.fullmatch, urls)):
        yield "NATS is reached without TLS, so events and the bus's key cross the network in clear"
