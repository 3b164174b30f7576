"""Finds a node's own entries in a rank table.

A wrong match would abort a healthy job for another node's fault, so doubt is an error.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ftbus.errors import InvalidInput
from ftbus.events.catalog.npu import Chip
from ftbus_agents.npu.jsonvalues import show
from ftbus_agents.npu.ranktable.table import Address, Entry, RankTable, Server, parse_address

_ADVICE = "give each server its node's name as server_id, or each device its real device_ip"


class _Evidence(NamedTuple):
    """That a server is this node, best first."""

    device_ip: bool
    host_ip: bool
    server_id: bool


class _Node:
    def __init__(self, names: Iterable[str], addresses: Iterable[str], chips: Iterable[Chip]):
        self.names = {name.lower().rstrip(".") for name in names} - {"localhost"}
        # Every node has the loopback addresses, so they tell none apart.
        parsed = filter(None, map(parse_address, [*addresses, *self.names]))
        self.addresses = {address for address in parsed if not _is_local(address)}
        self.chip_ips = {chip.device: ip for chip in chips if (ip := parse_address(chip.ip or ""))}

    def evidence(self, server: Server) -> _Evidence:
        ours = self.chip_ips.values()
        return _Evidence(
            device_ip=any(ip in ours for entry in server.entries for ip in entry.device_ips),
            host_ip=server.host_ip in self.addresses,
            server_id=server.id is not None and self._is_called(server.id.lower().rstrip(".")),
        )

    def has_other_chips_than(self, server: Server) -> bool:
        return any(
            entry.device_ips and self.chip_ips[entry.device] not in entry.device_ips
            for entry in server.entries
            if entry.device in self.chip_ips
        )

    def rules_out(self, server: Server) -> bool:
        host = server.host_ip
        elsewhere = host is not None and not _is_local(host) and host not in self.addresses
        return self.has_other_chips_than(server) or (elsewhere and bool(self.addresses))

    def _is_called(self, server_id: str) -> bool:
        if address := parse_address(server_id):
            return address in self.addresses or server_id in self.names
        return any(
            server_id in (name, name.partition(".")[0]) or name == server_id.partition(".")[0]
            for name in self.names
            if not parse_address(name)
        )


def own_entries(
    table: RankTable, *, names: Iterable[str], addresses: Iterable[str], chips: Iterable[Chip]
) -> tuple[Entry, ...]:
    """The entries of the node with these names, host addresses and chips.

    Empty if the table is initializing, or the job runs elsewhere. Raises InvalidInput if the
    table does not settle the matter. Ask again when the chips change.
    """
    node = _Node(names, addresses, chips)
    servers = _matching(table, node) or _unnamed(table, node)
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


def _matching(table: RankTable, node: _Node) -> list[Server]:
    """The servers with the best evidence, and any that can be other pods on the same node."""
    found = [(proof, server) for server in table.servers if any(proof := node.evidence(server))]
    best = max((proof for proof, _ in found), default=None)
    taken = {device for proof, server in found if proof == best for device in server.devices}
    return [
        server
        for proof, server in found
        if proof == best
        or (taken.isdisjoint(server.devices) and (proof.device_ip or not node.rules_out(server)))
    ]


def _unnamed(table: RankTable, node: _Node) -> list[Server]:
    """Nothing matched. That settles it only if each server is plainly another node."""
    if len(table.servers) == 1 and _means_here((only := table.servers[0]).id):
        if node.has_other_chips_than(only):
            raise InvalidInput(
                f"{table.source} is ambiguous: server {show(only.id)} could be any node, and its "
                f"device IPs are not this node's; {_ADVICE}"
            )
        return [] if node.rules_out(only) else [only]
    for server in table.servers:
        if _names_no_node(server.id) and not node.rules_out(server):
            what = (
                f"server {show(server.id)} could be any node" if server.id else "it has no servers"
            )
            raise InvalidInput(
                f"{table.source} is ambiguous: {what}, and there are no device IPs to compare"
                + (f"; {_ADVICE}" if server.id else "")
            )
    return []


def _check_device(table: RankTable, entry: Entry, node: _Node) -> None:
    holders = [device for device, ip in node.chip_ips.items() if ip in entry.device_ips]
    if holders and entry.device not in holders:
        raise InvalidInput(
            f"{table.source} is ambiguous: it gives {node.chip_ips[holders[0]]} to device "
            f"{entry.device}, but on this node that is device {holders[0]}; mend the table"
        )


def _is_local(address: Address) -> bool:
    return address.is_loopback or address.is_unspecified


def _means_here(server_id: str | None) -> bool:
    address = parse_address(server_id or "")
    return _is_local(address) if address else (server_id or "").lower() == "localhost"


def _names_no_node(server_id: str | None) -> bool:
    return server_id is None or _means_here(server_id) or server_id.isdigit() or "*" in server_id
