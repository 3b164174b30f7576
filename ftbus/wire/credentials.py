"""CURVE keys: the credentials file that a client holds, and what the broker keeps of it."""

import json
import os
import struct
from dataclasses import asdict, dataclass, field
from pathlib import Path

from msgspec import Struct

from ftbus.errors import InvalidInput
from ftbus.textfile import read_json

FORMAT = 1
ROTATED = "/rotated-"  # in the stored name of a key that replaces another; then its number


@dataclass(frozen=True, slots=True)
class Credentials:
    """A client's name and secret key, and the public key of the bus that it is for."""

    name: str
    bus_key: str
    secret_key: str = field(repr=False)

    @property
    def public_key(self) -> str:
        import zmq  # here, since a client with no key does not need it

        return zmq.curve_public(self.secret_key.encode()).decode()

    def write(self, path: Path) -> None:
        """Write the file whole or not at all, for its owner alone."""
        partial = path.with_name(f".{path.name}.partial")
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        with os.fdopen(descriptor, "w") as file:
            file.write(json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n")
            file.flush()
            os.fsync(descriptor)
        partial.replace(path)


class Key(Struct, frozen=True):
    """A client's public key as the broker knows it, with the rights that it gives."""

    name: str
    public_key: str
    role: str
    node: str | None = None  # an agent's
    spaces: tuple[str, ...] = ()  # a publisher's
    created: float = 0.0
    created_by: str = ""
    revoked: bool = False  # it is remembered, so that its file can never be admitted again

    @property
    def holder(self) -> str:
        """The name that its client has on the bus, which a rotation does not change."""
        return self.name.rpartition(ROTATED)[0] if self.rotation else self.name

    @property
    def rotation(self) -> int:
        """How many keys its holder has had before."""
        _, found, number = self.name.rpartition(ROTATED)
        return int(number) if found and number.isascii() and number.isdigit() else 0


def is_curve_key(text: object) -> bool:
    from zmq.utils import z85

    try:
        return isinstance(text, str) and len(z85.decode(text)) == 32
    except (ValueError, KeyError, struct.error):
        return False


def read_credentials(path: Path) -> Credentials:
    """Read and check a credentials file. Raises InvalidInput, which never quotes a key."""
    fields = read_json(path)
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise InvalidInput(f"{path} is not a credentials file from `ftbus keys create`")
    if fields["format"] > FORMAT:
        raise InvalidInput(f"{path} has format {fields['format']}, from a newer ftbus; upgrade")
    for name in ("bus_key", "secret_key"):
        if not is_curve_key(fields.get(name)):
            raise InvalidInput(f"{path}: {name} is damaged: it must be 40 characters of Z85")
    return Credentials(str(fields.get("name", "")), fields["bus_key"], fields["secret_key"])
