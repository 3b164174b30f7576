"""A rank table as a value, whichever form its file had."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

Address = IPv4Address | IPv6Address


@dataclass(frozen=True, slots=True)
class Entry:
    rank: int | None  # None: this form of table has no ranks
    server: str | None  # None: this form of table has no servers
    device: int  # the physical id
    device_ips: tuple[Address, ...] = ()


@dataclass(frozen=True, slots=True)
class Server:
    """Entries that are known to be on one node. Two servers may be too, as two pods can."""

    id: str | None
    host_ip: Address | None
    entries: tuple[Entry, ...]

    @property
    def devices(self) -> set[int]:
        return {entry.device for entry in self.entries}


@dataclass(frozen=True, slots=True)
class RankTable:
    source: str
    servers: tuple[Server, ...] = ()
    notes: tuple[str, ...] = ()  # what the file does not say, or says oddly

    @property
    def completed(self) -> bool:
        """False while the table is `initializing`."""
        return bool(self.servers)

    @property
    def entries(self) -> list[Entry]:
        """By rank, or as in the file if it has no ranks."""
        entries = (entry for server in self.servers for entry in server.entries)
        return sorted(entries, key=lambda entry: entry.rank or 0)


def parse_address(text: str) -> Address | None:
    try:
        address = ip_address(text.strip().partition("%")[0])
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
