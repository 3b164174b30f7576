"""Defines a rank table as a value, which is the same whichever form its file had."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

IpAddress = IPv4Address | IPv6Address


@dataclass(frozen=True, slots=True)
class RankEntry:
    """Places one rank of a job on one chip."""

    rank: int | None  # None: this form of table has no ranks
    server: str | None  # None: this form of table has no servers
    device: int  # the physical id
    device_ips: tuple[IpAddress, ...] = ()


@dataclass(frozen=True, slots=True)
class RankServer:
    """Groups the entries that the table puts on one server.

    Two servers of a table can be on the same node, as when each is a pod.
    """

    id: str | None
    host_ip: IpAddress | None
    entries: tuple[RankEntry, ...]

    @property
    def devices(self) -> set[int]:
        return {entry.device for entry in self.entries}


@dataclass(frozen=True, slots=True)
class RankTable:
    """Holds the servers and ranks of one job."""

    source: str  # the path of its file, for messages
    servers: tuple[RankServer, ...] = ()
    notes: tuple[str, ...] = ()  # what the file does not say, or says oddly

    @property
    def completed(self) -> bool:
        """Say whether the table has its ranks yet. It has none while it is `initializing`."""
        return bool(self.servers)

    @property
    def entries(self) -> list[RankEntry]:
        """Return every entry by rank, or in the file's order if the table has no ranks."""
        entries = (entry for server in self.servers for entry in server.entries)
        return sorted(entries, key=lambda entry: entry.rank or 0)


def parse_ip(text: str) -> IpAddress | None:
    """Parse an IP address into a form that can be compared, or return None if it is not one."""
    try:
        address = ip_address(text.strip().partition("%")[0])
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
