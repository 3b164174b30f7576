"""Says where a BMC is, and how to log in to it."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from ftbus.errors import InvalidInput
from ftbus_agents.host.source import CannotRead
from ftbus_agents.host.values import FilePath, SettingsTable

IN_BAND, OFF = "in-band", "off"

_HOST = r"(?:[A-Za-z0-9{][\w.{}-]*|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?/?"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_Name = Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,256}$")]


class BmcSettings(SettingsTable):
    """The addresses of one BMC, and an account on it. By default it is this host's, in band.

    In an address, {node} stands for a node's name, so that one table can serve a whole cluster.
    """

    redfish: str | None = None  # such as https://{node}-bmc
    ipmi: str = IN_BAND  # or "off", or an address such as lanplus://{node}-bmc:623
    user: _Name | None = None
    password_file: FilePath | None = None  # its first line
    ca_file: FilePath | None = None  # for Redfish, in place of the host's trusted certificates
    check_hostname: bool = True  # a BMC's own certificate seldom has its address
    system: _Name | None = None  # the Id of the Redfish system, if the BMC has several
    cipher_suite: Annotated[int, Field(strict=True, ge=1, le=17)] | None = None  # ipmitool's -C

    @field_validator("redfish")
    @classmethod
    def _check_redfish(cls, address: str) -> str:
        return _checked(address, "https?", "https://HOST or https://HOST:PORT")

    @field_validator("ipmi")
    @classmethod
    def _check_ipmi(cls, address: str) -> str:
        forms = '"in-band", "off", lanplus://HOST or lanplus://HOST:PORT'
        return address if address in (IN_BAND, OFF) else _checked(address, "lanplus", forms)

    @model_validator(mode="after")
    def _check_account(self) -> Self:
        if (self.user is None) != (self.password_file is None):
            raise ValueError("give both user and password_file, or neither")
        if self.uses_lanplus and not self.user:
            raise ValueError("lanplus needs user and password_file")
        address = urlsplit(self.redfish or "")
        if self.user and address.scheme == "http" and address.hostname not in _LOOPBACK:
            raise ValueError("http:// would send the password in the clear: use https://")
        if not (self.check_hostname or self.ca_file):
            raise ValueError("check_hostname = false needs a ca_file, or any server would pass")
        return self

    @property
    def uses_lanplus(self) -> bool:
        return self.ipmi not in (IN_BAND, OFF)

    @property
    def is_remote(self) -> bool:
        """Whether power calls go over the network. If not, they would hit the caller's own host."""
        return self.redfish is not None or self.uses_lanplus

    def for_node(self, node: str) -> Self:
        """Return these settings with a node's name in place of {node}."""
        addresses = {"redfish": self.redfish or "", "ipmi": self.ipmi}
        filled = {key: a.replace("{node}", node) for key, a in addresses.items() if "{node}" in a}
        if filled and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", node, re.ASCII):
            raise InvalidInput(f"the node's name {node!r} cannot be part of its BMC's address")
        return self.model_copy(update=filled)

    def read_password(self) -> str:
        """Read the password anew, so that it can be changed without a restart."""
        assert self.password_file
        try:
            with self.password_file.open("rb") as file:
                password = file.readline(1024).rstrip(b"\r\n").decode()
        except OSError as error:
            raise CannotRead(f"cannot read {self.password_file}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise CannotRead(f"{self.password_file} is not UTF-8 text") from None
        if not password:
            raise CannotRead(f"{self.password_file} has no password on its first line")
        return password


def _checked(address: str, scheme: str, forms: str) -> str:
    """Return a valid address. The error does not repeat it, since it may hold a password."""
    is_valid = re.fullmatch(f"{scheme}://{_HOST}", address, re.ASCII)
    if not is_valid or re.search("[{}]", address.replace("{node}", "")):
        raise ValueError(f"it must be {forms}, with no user, password or path")
    if urlsplit(address).port == 0:  # for one above 65535, this raises ValueError itself
        raise ValueError("its port cannot be 0")
    return address.rstrip("/")
