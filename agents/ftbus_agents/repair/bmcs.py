"""Reads the file of `--bmcs`, which says how the controller reaches each node's BMC."""

from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from ftbus import InvalidInput
from ftbus.hostlist import expand
from ftbus.textfile import parse_toml, read_text
from ftbus_agents.host.bmc.settings import BmcSettings
from ftbus_agents.host.file import at_line, validated
from ftbus_agents.host.site_rules import BadValue
from ftbus_agents.host.source import CannotRead
from ftbus_agents.host.values import SettingsTable


class BmcTable(BmcSettings):
    """One [[bmcs]] table: the nodes that it is for, and the address and account of their BMCs."""

    nodes: str  # a host list

    @model_validator(mode="after")
    def _check_is_remote(self) -> Self:
        if not self.is_remote:  # in band, the controller would cycle its own host
            raise ValueError('give redfish = "https://HOST" or ipmi = "lanplus://HOST"')
        return self


class _BmcFile(SettingsTable):
    bmcs: Annotated[tuple[BmcTable, ...], Field(min_length=1)]


def read_bmcs(path: Path) -> dict[str, BmcSettings]:
    """Return each node's BMC, or raise InvalidInput with the line that is wrong."""
    text = read_text(path)
    with at_line(path, text):
        tables = validated(_BmcFile, parse_toml(text, str(path)), [], path.absolute().parent).bmcs
        bmcs: dict[str, BmcSettings] = {}
        users: dict[object, str] = {}  # the node that each BMC is for
        for index, table in enumerate(tables):
            try:
                if table.password_file:
                    table.read_password()
                for node in expand(table.nodes):
                    if node in bmcs:
                        raise InvalidInput(f"{node} is named twice")
                    bmcs[node] = table.for_node(node)
                    if (other := users.setdefault(_identity(bmcs[node]), node)) != node:
                        raise InvalidInput(f"{other} and {node} would have the same BMC")
            except (InvalidInput, CannotRead) as error:
                raise BadValue(["bmcs", index], str(error)) from None
    return bmcs


def _identity(bmc: BmcSettings) -> object:
    """Tell apart the servers that calls would reach. One Redfish service may manage several."""
    address = urlsplit(bmc.redfish or bmc.ipmi)
    usual_port = {"https": 443, "http": 80, "lanplus": 623}[address.scheme]
    return address.hostname, address.port or usual_port, bmc.system if bmc.redfish else None
