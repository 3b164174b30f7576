"""The URLs of brokers and node sockets: their defaults, and what makes one valid."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ftbus.arguments import bad_argument
from ftbus.errors import InvalidInput

NODE_SOCKET = Path("/run/ftbus/agent.sock")
_LONGEST_SOCKET_PATH = 107
_TCP = re.compile(r"tcp://(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9*][A-Za-z0-9_.-]*):([0-9]{1,5})")


def own_broker_socket() -> Path:
    """Return where this user's own broker listens, if it is given no address."""
    return _own_folder() / "broker.sock"


def own_node_socket() -> Path:
    """Return where an agent listens if it may not write to /run, as when it is not root."""
    return _own_folder() / NODE_SOCKET.name


def _own_folder() -> Path:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    folder = Path(runtime, "ftbus") if runtime else Path(f"/tmp/ftbus-{os.getuid()}")
    # Under /tmp another user could have made the folder first, to pose as our broker.
    if folder.exists() and folder.lstat().st_uid != os.getuid():
        raise InvalidInput(f"{folder} belongs to another user; remove it, or give a URL")
    return folder


def socket_path(url: str) -> Path | None:
    return Path(url.removeprefix("ipc://")) if url.startswith("ipc://") else None


def unix_address(path: Path) -> str:
    """Return what to bind or connect to. ZeroMQ writes an abstract address with an @."""
    name = str(path)
    return "\0" + name[1:] if name.startswith("@") else name


def checked_url(url: str) -> str:
    if url.startswith("ipc://") and len(url) > len("ipc://") and url.isprintable():
        if len(os.fsencode(url.removeprefix("ipc://"))) > _LONGEST_SOCKET_PATH:
            raise InvalidInput(f"{url}: a socket's path has at most {_LONGEST_SOCKET_PATH} bytes")
        return url
    if (match := _TCP.fullmatch(url)) and int(match[2]) < 65536:
        return url
    raise InvalidInput(f"bad URL {url!r}: expected tcp://HOST:PORT or ipc://PATH")


def check_url_type(url: object) -> None:
    is_text = isinstance(url, Sequence) and all(isinstance(each, str) for each in url)
    if not (url is None or is_text):  # text is a sequence of text too
        raise bad_argument("url", 'text such as "ipc://PATH", or a list of such', url)


def client_urls(url: str | Sequence[str] | None, *, node_socket: bool = True) -> list[str]:
    """Return the addresses to try, in order: those given, FTBUS_URL, or the local defaults."""
    check_url_type(url)
    url = url or os.environ.get("FTBUS_URL")
    if not url:
        nodes = [NODE_SOCKET, *filter(Path.exists, [own_node_socket()])] if node_socket else []
        paths = [*nodes, own_broker_socket()]
        return [checked_url(f"ipc://{path}") for path in paths]
    return [checked_url(each.strip()) for each in (url.split(",") if isinstance(url, str) else url)]
