"""`ftbus serve`, which runs a broker, and `ftbus import`, which seeds a cluster's log."""

import asyncio
import gc
import logging
import resource
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ftbus.broker.cluster.settings import DEFAULT_REPLICAS, DEFAULT_STREAM, jetstream_settings
from ftbus.broker.core import CLIENT_TIMEOUT_S
from ftbus.broker.server import BrokerServer, embedded_server
from ftbus.broker.state import Retention
from ftbus.cli.daemon import default_data_folder, run_daemon
from ftbus.cli.options import AsJson, option, size, time_option
from ftbus.cli.serving import MetricsAddress, Service
from ftbus.cli.systemd import notify_started
from ftbus.errors import InvalidInput
from ftbus.wire.addresses import checked_url, own_broker_socket, socket_path

if TYPE_CHECKING:
    from ftbus.broker.cluster.server import ClusterServer  # it needs nats-py

log = logging.getLogger(__name__)

_MIN_STORE_BYTES = 2**20


_JETSTREAM = option(
    "URL", "The NATS servers of a cluster: nats://HOST:PORT, with commas or repeated."
)
_Stream = Annotated[str, option("NAME", "The stream that holds the log.")]
_Replicas = Annotated[int, option("N", "How many copies NATS keeps of a new stream.", min=1, max=5)]
_Login = Annotated[
    Path | None, option("FILE", "A user and password or a token as JSON, or a .creds file.")
]
_Ca = Annotated[Path | None, option("FILE", "Use TLS, and trust these certificates.")]
_Cert = Annotated[Path | None, option("FILE", "The certificate to show to NATS.")]
_Key = Annotated[Path | None, option("FILE", "That certificate's private key.")]


def serve(
    listen: Annotated[
        list[str] | None,
        option(
            "URL", "ipc://PATH or tcp://ADDRESS:PORT; repeatable. Default: your own Unix socket."
        ),
    ] = None,
    data: Annotated[
        Path | None, option("DIR", "The store's folder. Default: ~/.local/state/ftbus/broker")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="On TCP, ask for no keys and grant every right.")
    ] = False,
    retain_age: Annotated[float, time_option("Delete events that are older than this.")] = "30d",  # type: ignore[assignment]
    retain_size: Annotated[
        int, option("SIZE", "Delete the oldest events beyond this size.", parser=size)
    ] = "10G",  # type: ignore[assignment]
    client_timeout: Annotated[
        float, time_option("An agent counts as lost after this much silence.")
    ] = CLIENT_TIMEOUT_S,
    jetstream: Annotated[list[str] | None, _JETSTREAM] = None,
    jetstream_stream: _Stream = DEFAULT_STREAM,
    jetstream_replicas: _Replicas = DEFAULT_REPLICAS,
    jetstream_credentials: _Login = None,
    jetstream_ca: _Ca = None,
    jetstream_cert: _Cert = None,
    jetstream_key: _Key = None,
    metrics: MetricsAddress = None,
) -> None:
    """Run the broker.

    Given only TCP addresses, it also listens on DIR/broker.sock, where its owner makes the keys.
    With --jetstream it is one of several active brokers, which share a log in NATS.

    Example: ftbus serve --listen tcp://0.0.0.0:7420 --data /var/lib/ftbus
    """
    if retain_age < 1 or retain_size < _MIN_STORE_BYTES:
        raise InvalidInput("--retain-age must be at least 1s, and --retain-size at least 1M")
    if client_timeout < 0.5:
        raise InvalidInput("--client-timeout must be at least 500ms")
    data = data or default_data_folder("broker")
    urls = [checked_url(url) for url in listen or [f"ipc://{own_broker_socket()}"]]
    if not insecure and not any(map(socket_path, urls)):
        urls.append(f"ipc://{data.absolute() / 'broker.sock'}")
    retention = Retention(retain_age, retain_size)
    options: dict[str, Any] = {
        "retention": retention,
        "timeout_s": client_timeout,
        "insecure": insecure,
    }
    files = (jetstream_credentials, jetstream_ca, jetstream_cert, jetstream_key)
    opening: AbstractAsyncContextManager[BrokerServer | ClusterServer]
    if jetstream:
        settings = jetstream_settings(jetstream, jetstream_stream, jetstream_replicas, *files)
        from ftbus.broker.cluster.server import cluster_server

        opening = cluster_server(data, urls, settings, **options)
    elif any(files) or (jetstream_stream, jetstream_replicas) != (DEFAULT_STREAM, DEFAULT_REPLICAS):
        raise InvalidInput("the --jetstream-* flags need --jetstream URL")
    else:
        opening = embedded_server(data, urls, **options)
    service = Service("broker", metrics)

    async def main() -> None:
        async with opening as server:
            _expose_health(server, service)
            _tune_process()
            notify_started()
            head = server.broker.replica.state.header.head
            log.info("listening on %s, with %d events in %s", " and ".join(server.urls), head, data)
            await server.run()

    run_daemon(service.run(main))


def import_store(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A backup, or a broker's store.db.")],
    jetstream: Annotated[list[str], _JETSTREAM],
    jetstream_stream: _Stream = DEFAULT_STREAM,
    jetstream_replicas: _Replicas = DEFAULT_REPLICAS,
    jetstream_credentials: _Login = None,
    jetstream_ca: _Ca = None,
    jetstream_cert: _Cert = None,
    jetstream_key: _Key = None,
    as_json: AsJson = False,
) -> None:
    """Begin a cluster with the events, conditions, cursors and keys of a store or a backup.

    Run it before the cluster's first broker starts. The file is left as it is.

    Example: ftbus import /var/lib/ftbus/store.db --jetstream nats://nats1:4222
    """
    files = (jetstream_credentials, jetstream_ca, jetstream_cert, jetstream_key)
    settings = jetstream_settings(jetstream, jetstream_stream, jetstream_replicas, *files)
    from ftbus.broker.cluster import server
    from ftbus.cli.output import print_json, say  # a broker has no use for Rich

    header = asyncio.run(server.import_store(file, settings))
    events = header.head - header.trimmed
    if as_json:
        print_json({"stream": settings.stream, "events": events, "last": header.head})
    else:
        say(f"Imported {events:,} events, up to seq {header.head}, into {settings.stream}")


def _expose_health(server: "BrokerServer | ClusterServer", service: Service) -> None:
    """Connect the broker to the readiness probe and to /metrics."""
    service.why_not_ready = lambda: None if server.serving else "not current with the log"
    if service.registry:
        from ftbus.broker.metrics import read_broker
        from ftbus.gauges import CallbackCollector

        # A broker that is cut off from its cluster would give stale figures.
        readings = CallbackCollector(lambda: read_broker(server.broker) if server.serving else ())
        service.registry.register(readings)


def _tune_process() -> None:
    """Set the limit on open files and the garbage collector for thousands of clients."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a file for each client
    # A batch allocates thousands of short-lived objects. At the default threshold the collector
    # would promote them, and then walk every session's objects in full collections.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
