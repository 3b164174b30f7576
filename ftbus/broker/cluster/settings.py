"""This module checks the --jetstream flags, and reads the credentials that they name."""

import re
import ssl
from collections import UserString
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ftbus.errors import InvalidInput
from ftbus.textfile import check_small_files, parse_json, read_text

DEFAULT_STREAM = "ftbus"
DEFAULT_REPLICAS = 3

_URL = re.compile(r"(nats|tls)://(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9][A-Za-z0-9_.-]*)(?::([0-9]{1,5}))?")
_CREDS = re.compile(r"USER JWT-+\n[\w.-]+\n.*BEGIN USER NKEY SEED-+\nSU[A-Z2-7]{56}\n", re.DOTALL)
_LOGINS = ({"user", "password"}, {"token"})


@dataclass(frozen=True, slots=True)
class JetStreamSettings:
    """These settings say where a cluster's stream is, and how a broker logs in to NATS."""

    urls: tuple[str, ...]
    stream: str = DEFAULT_STREAM
    replicas: int = DEFAULT_REPLICAS  # of a stream that is yet to be made
    login: dict[str, Any] = field(default_factory=dict, repr=False)  # for nats.connect
    tls: ssl.SSLContext | None = None

    @property
    def bucket(self) -> str:
        """The name of the object store that holds the snapshots."""
        return f"{self.stream}-snapshots"


def jetstream_settings(
    urls: Sequence[str],
    stream: str = DEFAULT_STREAM,
    replicas: int = DEFAULT_REPLICAS,
    credentials: Path | None = None,
    ca: Path | None = None,
    cert: Path | None = None,
    key: Path | None = None,
) -> JetStreamSettings:
    """Check the flags, and read the files that they name."""
    if find_spec("nats") is None:
        raise InvalidInput("--jetstream needs nats-py: pip install 'ftbus[nats]'")
    checked = tuple(_checked_url(each.strip()) for url in urls for each in url.split(","))
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", stream):
        raise InvalidInput("--jetstream-stream must be 1 to 64 letters, digits, - and _")
    secure = ca or cert or key or any(url.startswith("tls:") for url in checked)
    login = _read_login(credentials) if credentials else {}
    return JetStreamSettings(
        checked, stream, replicas, login, _tls_context(ca, cert, key) if secure else None
    )


def _checked_url(url: str) -> str:
    # The URL is never echoed: one that is malformed may hold part of a password.
    if "@" in url:
        raise InvalidInput(
            "a --jetstream URL must not hold a password, since every user can read a command "
            "line; use --jetstream-credentials FILE"
        )
    match = _URL.fullmatch(url)
    if not match or not 0 < int(match[3] or 1) < 65536:
        raise InvalidInput("bad --jetstream URL: expected nats://HOST:PORT or tls://HOST:PORT")
    return url


def _read_login(path: Path) -> dict[str, Any]:
    """Read a NATS .creds file or a JSON login, as keyword arguments for nats-py."""
    text = read_text(path)
    if "BEGIN NATS USER JWT" in text:
        if not _CREDS.search(text):
            raise InvalidInput(f"{path} is not a whole .creds file, with a user's JWT and seed")
        if find_spec("nkeys") is None:
            raise InvalidInput(f"{path} needs nkeys: pip install 'nats-py[nkeys]'")
        return {"user_credentials": UserString(text)}  # a str would be taken for a path
    login = parse_json(text, str(path))
    if not (
        isinstance(login, dict)
        and set(login) in _LOGINS
        and all(value and isinstance(value, str) for value in login.values())
    ):
        raise InvalidInput(
            f'{path} must hold {{"user": "...", "password": "..."}} or {{"token": "..."}}, '
            "or be a NATS .creds file"
        )
    return login


def _tls_context(ca: Path | None, cert: Path | None, key: Path | None) -> ssl.SSLContext:
    if key and not cert:
        raise InvalidInput("--jetstream-key needs --jetstream-cert")
    check_small_files(ca, cert, key)
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InvalidInput(f"cannot read PEM certificates from {ca}: {error.strerror}") from None
    try:
        if cert:
            context.load_cert_chain(cert, key, password="")  # a daemon must never prompt
    except OSError as error:
        raise InvalidInput(
            f"cannot read a PEM certificate and its unencrypted key from {cert} and "
            f"{key or cert}: {error.strerror}"
        ) from None
    return context
