"""Finds a node's own entries in a rank table.

A wrong match would abort a healthy job for another node's fault, so doubt is an error.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ftbus.errors import InvalidInput
from ftbus.events.catalog.npu import Chip
from ftbus_agents.npu.jsonvalues import show
from ftbus_agents.npu.ranktable.table import IpAddress, RankEntry, RankServer, RankTable, parse_ip

_ADVICE = "give each server its node's name as server_id, or each device its real device_ip"


class _ServerMatch(NamedTuple):
    """Says in which ways a table's server matches this node.

    The strongest sign comes first, so the better of two matches compares as greater.
    """

    device_ip: bool
    host_ip: bool
    server_id: bool


class _NodeIdentity:
    """Holds the names, host addresses and chip addresses by which a table can mean this node."""

    def __init__(self, names: Iterable[str], addresses: Iterable[str], chips: Iterable[Chip]):
        self.names = {name.lower().rstrip(".") for name in names} - {"localhost"}
        # Every node has the loopback addresses, so they tell none apart.
        parsed = filter(None, map(parse_ip, [*addresses, *self.names]))
        self.addresses = {address for address in parsed if not _is_local(address)}
        self.chip_ips = {chip.device: ip for chip in chips if (ip := parse_ip(chip.ip or ""))}

    def match(self, server: RankServer) -> _ServerMatch:
        ours = self.chip_ips.values()
        return _ServerMatch(
            device_ip=any(ip in ours for entry in server.entries for ip in entry.device_ips),
            host_ip=server.host_ip in self.addresses,
            server_id=server.id is not None and self._has_name(server.id.lower().rstrip(".")),
        )

    def has_other_chips_than(self, server: RankServer) -> bool:
        """Say whether the server gives one of this node's devices an IP that it does not have."""
        return any(
            entry.device_ips and self.chip_ips[entry.device] not in entry.device_ips
            for entry in server.entries
            if entry.device in self.chip_ips
        )

    def rules_out(self, server: RankServer) -> bool:
        """Say whether the server's device IPs or host IP show that it is another node."""
        host = server.host_ip
        elsewhere = host is not None and not _is_local(host) and host not in self.addresses
        return self.has_other_chips_than(server) or (elsewhere and bool(self.addresses))

    def _has_name(self, server_id: str) -> bool:
        """Say whether a server id is this node's address or name, with or without a domain."""
        if address := parse_ip(server_id):
            return address in self.addresses or server_id in self.names
        return any(
            server_id in (name, name.partition(".")[0]) or name == server_id.partition(".")[0]
            for name in self.names
            if not parse_ip(name)
        )


def own_entries(
    table: RankTable, *, names: Iterable[str], addresses: Iterable[str], chips: Iterable[Chip]
) -> tuple[RankEntry, ...]:
    """Return the table's entries for the node with these names, host addresses and chips.

    There are none if the table is initializing, or if the job runs elsewhere. Raises InvalidInput
    if the table is ambiguous. Ask again when the chips change.
    """
    node = _NodeIdentity(names, addresses, chips)
    servers = _matching(table, node) or _without_a_match(table, node)
    claims = Counter(device for server in servers for device in server.devices)
    if twice := [device for device, count in claims.items() if count > 1]:
        rivals = [show(server.id) for server in servers if twice[0] in server.devices]
        raise InvalidInput(
            f"{table.source} is ambiguous: servers {rivals[0]} and {rivals[1]} both match this "
            f"node, and both have device {twice[0]}; {_ADVICE}"
        )
    entries = tuple(entry for server in servers for entry in server.entries)
    for entry in entries:
        _check_device(table, entry, node)
    return entries


def _matching(table: RankTable, node: _NodeIdentity) -> list[RankServer]:
    """Return the servers that match best, and any that can be other pods on the same node."""
    found = [(match, server) for server in table.servers if any(match := node.match(server))]
    best = max((match for match, _ in found), default=None)
    taken = {device for match, server in found if match == best for device in server.devices}
    return [
        server
        for match, server in found
        if match == best
        or (taken.isdisjoint(server.devices) and (match.device_ip or not node.rules_out(server)))
    ]


def _without_a_match(table: RankTable, node: _NodeIdentity) -> list[RankServer]:
    """Decide for a table in which no server matches this node.

    A lone localhost server means the node that reads the table. Otherwise each server must plainly
    be another node, or the table is ambiguous.
    """
    if len(table.servers) == 1 and _is_localhost((only := table.servers[0]).id):
        if node.has_other_chips_than(only):
            raise InvalidInput(
                f"{table.source} is ambiguous: server {show(only.id)} could be any node, and its "
                f"device IPs are not this node's; {_ADVICE}"
            )
        return [] if node.rules_out(only) else [only]
    for server in table.servers:
        if _is_placeholder(server.id) and not node.rules_out(server):
            what = (
                f"server {show(server.id)} could be any node" if server.id else "it has no servers"
            )
            raise InvalidInput(
                f"{table.source} is ambiguous: {what}, and there are no device IPs to compare"
                + (f"; {_ADVICE}" if server.id else "")
            )
    return []


def _check_device(table: RankTable, entry: RankEntry, node: _NodeIdentity) -> None:
    """Refuse an entry whose device IP belongs to another of this node's chips."""
    owners = [device for device, ip in node.chip_ips.items() if ip in entry.device_ips]
    if owners and entry.device not in owners:
        raise InvalidInput(
            f"{table.source} is ambiguous: it gives {node.chip_ips[owners[0]]} to device "
            f"{entry.device}, but on this node that is device {owners[0]}; mend the table"
        )


def _is_local(address: IpAddress) -> bool:
    return address.is_loopback or address.is_unspecified


def _is_localhost(server_id: str | None) -> bool:
    address = parse_ip(server_id or "")
    return _is_local(address) if address else (server_id or "").lower() == "localhost"


def _is_placeholder(server_id: str | None) -> bool:
    """Say whether a server id could be any node's, as "localhost", "1" or "10.*.*.*" could."""
    return server_id is None or _is_localhost(server_id) or server_id.isdigit() or "*" in server_id
