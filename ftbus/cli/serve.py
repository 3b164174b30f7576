import gc
import logging
import resource
from pathlib import Path
from typing import Annotated

import typer

from ftbus.broker.core import CLIENT_TIMEOUT_S
from ftbus.broker.server import embedded_server
from ftbus.broker.state import Retention
from ftbus.cli.daemon import default_data_folder, run_daemon
from ftbus.cli.options import duration, size
from ftbus.errors import InvalidInput
from ftbus.wire.addresses import checked_url, own_broker_socket, socket_path

log = logging.getLogger(__name__)

_SMALLEST_STORE = 2**20


def serve(
    listen: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="ipc://PATH or tcp://ADDRESS:PORT; repeatable. Default: your own Unix socket.",
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The store's folder. Default: ~/.local/state/ftbus/broker"
        ),
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="On TCP, ask for no keys and grant every right.")
    ] = False,
    retain_age: Annotated[
        float, typer.Option(parser=duration, metavar="TIME", help="Forget older events.")
    ] = "30d",  # type: ignore[assignment]
    retain_size: Annotated[
        int, typer.Option(parser=size, metavar="SIZE", help="Forget the oldest beyond this size.")
    ] = "10G",  # type: ignore[assignment]
    client_timeout: Annotated[
        float,
        typer.Option(parser=duration, metavar="TIME", help="A silent agent is lost after this."),
    ] = CLIENT_TIMEOUT_S,
) -> None:
    """Run the broker.

    Given only TCP addresses, it also listens on DIR/broker.sock, where its owner makes the keys.

    Example: ftbus serve --listen tcp://0.0.0.0:7420 --data /var/lib/ftbus
    """
    if retain_age < 1 or retain_size < _SMALLEST_STORE:
        raise InvalidInput("--retain-age must be at least 1s, and --retain-size at least 1M")
    if client_timeout < 0.5:
        raise InvalidInput("--client-timeout must be at least 500ms")
    data = data or default_data_folder("broker")
    urls = [checked_url(url) for url in listen or [f"ipc://{own_broker_socket()}"]]
    if not insecure and not any(map(socket_path, urls)):
        urls.append(f"ipc://{data.absolute() / 'broker.sock'}")
    retention = Retention(retain_age, retain_size)

    async def main() -> None:
        async with embedded_server(
            data, urls, retention=retention, timeout_s=client_timeout, insecure=insecure
        ) as server:
            _tune_process()
            head = server.broker.ledger.state.header.head
            log.info("listening on %s, with %d events in %s", " and ".join(server.urls), head, data)
            await server.run()

    run_daemon(main())


def _tune_process() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a file for each client
    # A batch allocates thousands of short-lived objects. At the default threshold the collector
    # would promote them, and then walk every session's objects in full collections.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
