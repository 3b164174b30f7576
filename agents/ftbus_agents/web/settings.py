"""The settings of `ftbus web`, and the checks that they must pass before it listens."""

import ipaddress
import logging
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path

from ftbus import InvalidInput
from ftbus.cli.options import ListenAddress

log = logging.getLogger(__name__)

_TOKEN = re.compile(rb"[!-~]{1,1024}")
_SHORTEST_SAFE_TOKEN = 16


@dataclass(frozen=True, slots=True)
class WebSettings:
    """Where the server listens, and whom it answers."""

    listen: ListenAddress
    token: str = field(repr=False)
    prints_token: bool = False  # it was made for this run, so nobody knows it yet
    tls_cert: Path | None = None
    tls_key: Path | None = None
    behind_tls_proxy: bool = False
    allowed_hosts: tuple[str, ...] = ()
    alert_token: str | None = field(default=None, repr=False)  # None: the webhook is off
    alert_expiry_s: float = 12 * 3600

    def __post_init__(self) -> None:
        if self.tls_key and not self.tls_cert:
            raise InvalidInput("--tls-key needs --tls-cert")
        if not (self.tls_cert or self.behind_tls_proxy or _is_loopback(self.listen.host)):
            raise InvalidInput(
                f"on {self.listen}, the token would cross the network in clear: give --tls-cert and"
                " --tls-key, or --behind-tls-proxy if a proxy provides TLS"
            )
        if self.alert_token == self.token:
            raise InvalidInput("Alertmanager needs a token of its own, or every viewer could write")
        if self.alert_expiry_s < 1:
            raise InvalidInput("--alert-expiry must be at least 1s")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def read_token(path: Path, flag: str) -> str:
    try:
        with path.open("rb") as file:
            token = file.read(4096).strip()
        mode = path.stat().st_mode
    except OSError as error:
        raise InvalidInput(f"cannot read {flag} {path}: {error.strerror}") from None
    if not _TOKEN.fullmatch(token):
        raise InvalidInput(
            f"{flag} {path} must hold one word of up to 1,024 ASCII characters;"
            " make one with `openssl rand -hex 32`"
        )
    if mode & stat.S_IROTH:
        log.warning("every user of this host can read the token in %s", path)
    if len(token) < _SHORTEST_SAFE_TOKEN:
        log.warning("the token in %s is short enough to be guessed", path)
    return token.decode()
