"""Parses each form of rank table. The lists in a file tell its form, since versions mislead."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from ftbus.errors import InvalidInput
from ftbus.limits import DATA_FILE_BYTES
from ftbus.textfile import read_json
from ftbus_agents.npu.jsonvalues import fields_of, show, whole_number
from ftbus_agents.npu.ranktable.table import IpAddress, RankEntry, RankServer, RankTable, parse_ip

_STAGE_LISTS = ("prefill_device_list", "decode_device_list")


def read_rank_table(path: Path) -> RankTable:
    """Read a table. Raises InvalidInput, naming the place, if it is broken or ambiguous."""
    return _TableParser(str(path)).table(read_json(path, DATA_FILE_BYTES))


@dataclass(frozen=True, slots=True)
class _JsonObject:
    """Gives checked access to one object in the file, and names its place in each error."""

    source: str
    place: str
    fields: dict[str, Any]

    def refuse(self, message: str) -> NoReturn:
        raise InvalidInput(f"{self.source}, {self.place or 'top level'}: {message}")

    def required(self, key: str) -> Any:
        if key not in self.fields:
            self.refuse(f"{key} is missing")
        return self.fields[key]

    def number(self, key: str) -> int:
        number = whole_number(self.required(key))
        if number is None or not 0 <= number < 2**32:
            self.refuse(f"{key} is {show(self.fields[key])}, not a whole number from 0 up")
        return number

    def name(self, key: str) -> str:
        value = self.required(key)
        if type(value) not in (str, int) or not str(value).strip():
            self.refuse(f"{key} is {show(value)}, not a name or an address")
        return str(value).strip()

    def each(self, key: str, *, optional: bool = False) -> Iterator["_JsonObject"]:
        """Yield each object in the list under this key."""
        items = self.fields.get(key, []) if optional else self.required(key)
        if not isinstance(items, list):
            self.refuse(f"{key} is {show(items)}, not a list in [ ]")
        for index, item in enumerate(items):
            place = f"{self.place}.{key}[{index}]".lstrip(".")
            yield _JsonObject(self.source, place, fields_of(item, f"{self.source}, {place}"))


class _TableParser:
    """Parses one file, and remembers the ranks and bad addresses that it has met so far."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._rank_places: dict[int, str] = {}
        self._bad_addresses: list[str] = []

    def table(self, content: object) -> RankTable:
        top = _JsonObject(self._source, "", fields_of(content, f"{self._source}, top level"))
        status = str(top.fields.get("status", "completed")).strip().lower()
        if status == "initializing":
            return RankTable(self._source, notes=("the table is initializing: no ranks yet",))
        if status != "completed":
            top.refuse(f"status is {show(top.fields['status'])}, not completed or initializing")
        servers = tuple(server for server in self._servers(top) if server.entries)
        if not servers:
            top.refuse("the table is completed, yet lists no device")
        table = RankTable(self._source, servers)
        if 0 < len(self._rank_places) < len(table.entries):
            top.refuse("some instances have a rank_id, and some have none")
        return replace(table, notes=tuple(self._notes(top, table)))

    def _servers(self, top: _JsonObject) -> list[RankServer]:
        """Tell the table's form by which list it has, and parse that list."""
        forms = {
            "server_list": self._server_list,
            "rank_list": self._rank_list,
            "group_list": self._group_list,
            **dict.fromkeys(_STAGE_LISTS, self._stage_lists),
        }
        present = [key for key in forms if key in top.fields]
        if not present:
            top.refuse(f"not a rank table: it has none of {', '.join(forms)}")
        filled = [key for key in present if top.fields[key]] or present[:1]
        if len({forms[key] for key in filled}) > 1:
            top.refuse(f"it has both {filled[0]} and {filled[1]}; keep one")
        return forms[filled[0]](top)

    def _server_list(self, top: _JsonObject) -> list[RankServer]:
        """Parse versions 1.0 to 1.2, which list servers and the devices of each."""
        servers = []
        for server in top.each("server_list"):
            name = server.name("server_id")
            entries = (self._entry(each, name, self._rank(each)) for each in server.each("device"))
            servers.append(RankServer(name, self._address(server, "host_ip"), tuple(entries)))
        return servers

    def _rank_list(self, top: _JsonObject) -> list[RankServer]:
        """Parse version 2.0, which names no servers, so each rank counts as one."""
        servers = []
        for rank in top.each("rank_list"):
            addresses = (
                parse_ip(str(each.fields.get("addr")))  # None for an address that is not an IP
                for level in rank.each("level_list", optional=True)
                for each in level.each("rank_addr_list", optional=True)
            )
            ips = tuple(filter(None, addresses))
            entry = RankEntry(self._rank(rank), None, rank.number("device_id"), ips)
            servers.append(RankServer(None, None, (entry,)))
        return servers

    def _group_list(self, top: _JsonObject) -> list[RankServer]:
        """Parse a list of groups, whose instances are pods without ranks or else single ranks."""
        servers: list[RankServer] = []
        for group in top.each("group_list"):
            for instance in group.each("instance_list"):
                name, devices = instance.name("server_id"), list(instance.each("devices"))
                if "rank_id" not in instance.fields:
                    entries = (self._entry(each, name, None) for each in devices)
                    servers.append(RankServer(name, None, tuple(entries)))
                elif len(devices) == 1:
                    _add_to_servers(servers, self._entry(devices[0], name, self._rank(instance)))
                else:
                    instance.refuse(f"one rank_id for {len(devices)} devices")
        return servers

    def _stage_lists(self, top: _JsonObject) -> list[RankServer]:
        """Parse the prefill and decode lists of an inference job, which have no ranks."""
        servers: list[RankServer] = []
        for key in _STAGE_LISTS:
            for device in top.each(key, optional=True):
                _add_to_servers(servers, self._entry(device, device.name("server_id"), None))
        return servers

    def _entry(self, device: _JsonObject, server: str, rank: int | None) -> RankEntry:
        ip = self._address(device, "device_ip")
        return RankEntry(rank, server, device.number("device_id"), (ip,) if ip else ())

    def _rank(self, item: _JsonObject) -> int:
        """Return the item's rank, and refuse one that the table has given before."""
        rank = item.number("rank_id")
        if (first := self._rank_places.setdefault(rank, item.place)) != item.place:
            item.refuse(f"rank {rank} is also at {first}")
        return rank

    def _address(self, item: _JsonObject, key: str) -> IpAddress | None:
        """Return an optional IP address. A malformed one is remembered for a note."""
        given = item.fields.get(key, "")
        address = parse_ip(str(given))
        if given and not address:
            self._bad_addresses.append(f"{item.place}.{key} is {show(given)}")
        return None if address is None or address.is_unspecified else address

    def _notes(self, top: _JsonObject, table: RankTable) -> Iterator[str]:
        """Yield what the table leaves unsaid or says oddly, none of which makes it unusable."""
        ranks = self._rank_places
        if not ranks:
            yield "this form has no rank_id: the job's chips are known, but not their ranks"
        elif max(ranks) >= len(ranks):
            yield f"rank {min(set(range(len(ranks))) - ranks.keys())} is missing"
        if table.servers[0].id is None:
            yield "this form names no servers: a node finds its ranks by device IP alone"
        for count, items in (("server_count", "server_list"), ("rank_count", "rank_list")):
            stated, listed = top.fields.get(count), top.fields.get(items)
            if stated is not None and listed and whole_number(stated) != len(listed):
                yield f"{count} is {show(stated)}, but {items} has {len(listed)}"
        if bad := self._bad_addresses:
            yield f"{bad[0]}, not an IP address; {len(bad)} such ignored"


def _add_to_servers(servers: list[RankServer], entry: RankEntry) -> None:
    """Add an entry from a form that lists single chips. Neighbours with one id share a server."""
    if servers and servers[-1].id == entry.server and entry.device not in servers[-1].devices:
        servers[-1] = replace(servers[-1], entries=(*servers[-1].entries, entry))
    else:
        servers.append(RankServer(entry.server, None, (entry,)))
