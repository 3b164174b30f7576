"""The bridge's settings, and the reading of the files that they name."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self
from urllib.parse import urlsplit

from ftbus import InvalidInput
from ftbus.textfile import check_small_files, read_text
from ftbus_agents.gateways.mqtt.alarms import AllowedSpaces
from ftbus_agents.gateways.mqtt.topics import Topics

PASSWORD_VARIABLE = "FTBUS_MQTT_BRIDGE_PASSWORD"
_PORTS = {"mqtt": 1883, "mqtts": 8883}


@dataclass(frozen=True, slots=True)
class ServerAddress:
    """Where the MQTT server listens, as given by `--mqtt`."""

    host: str
    port: int
    tls: bool

    @classmethod
    def parse(cls, url: str) -> Self:
        if "@" in url:
            raise InvalidInput(
                "--mqtt takes no user or password, which other users could see; "
                f"give --username, with --password-file or {PASSWORD_VARIABLE}"
            )
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, _PORTS[parts.scheme] if parts.port is None else parts.port
            extra = parts.path.strip("/") or parts.query or parts.fragment
            if parts.scheme in _PORTS and host and host.encode("idna") and port and not extra:
                return cls(host, port, parts.scheme == "mqtts")
        except (KeyError, ValueError):
            pass
        raise InvalidInput(f"--mqtt takes mqtt://HOST[:PORT] or mqtts://HOST[:PORT], not {url!r}")

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls else 'mqtt'}://{host}:{self.port}"


@dataclass(frozen=True, slots=True)
class ServerSettings:
    """Says how to reach the MQTT server and log in to it.

    The files are read once here, to fail early, and again for each connection, so that a renewed
    secret needs no restart.
    """

    address: ServerAddress
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    password_file: Path | None = None
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None

    def __post_init__(self) -> None:
        if self.password and self.password_file:
            raise InvalidInput(f"give --password-file or {PASSWORD_VARIABLE}, not both")
        if (self.password or self.password_file) and not self.username:
            raise InvalidInput("a password needs --username")
        if (self.ca_file or self.cert_file) and not self.address.tls:
            raise InvalidInput(f"certificates need an mqtts:// address, not {self.address}")
        if self.key_file and not self.cert_file:
            raise InvalidInput("--key-file needs --cert-file")
        self.read_password()
        self.read_tls()

    def read_password(self) -> str | None:
        if self.password_file is None:
            return self.password
        lines = [line for line in read_text(self.password_file).split("\n") if line.strip()]
        if len(lines) != 1:
            raise InvalidInput(f"{self.password_file} must hold the password alone, on one line")
        return lines[0]

    def read_tls(self) -> ssl.SSLContext | None:
        if not self.address.tls:
            return None
        check_small_files(self.ca_file, self.cert_file, self.key_file)
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise InvalidInput(f"--ca-file: cannot use {self.ca_file}: {error.strerror}") from None
        if self.cert_file:
            try:
                context.load_cert_chain(self.cert_file, self.key_file, _refuse_to_prompt)
            except OSError as error:
                raise InvalidInput(
                    f"cannot use the certificate in {self.cert_file} with the key in "
                    f"{self.key_file or self.cert_file}: {error.strerror}"
                ) from None
        return context


def _refuse_to_prompt() -> NoReturn:
    """Stand in for OpenSSL's passphrase prompt, at which a daemon would hang."""
    raise InvalidInput("the certificate's key is encrypted; decrypt it with `openssl pkey`")


@dataclass(frozen=True, slots=True)
class BridgeSettings:
    """All that the command's flags say about one bridge."""

    name: str
    server: ServerSettings
    topics: Topics
    filter: str
    in_spaces: AllowedSpaces
