"""Follows the files of `--rank-table`, and binds their ranks to this node's chips."""

import asyncio
import contextlib
import ipaddress
import logging
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from ftbus.errors import InvalidInput
from ftbus_agents.node.bindings import Bindings, ChipBinding, ListChips
from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.npu.ranktable import RankTable, own_entries, read_rank_table

log = logging.getLogger(__name__)

_POLL_S = 1.0

# Changes whenever a file does. None means that there is no such file.
Stamp = tuple[int, ...] | None


@dataclass(eq=False)
class RankTables:
    """Holds the last good rank table of each job, and reads a file again when it changes."""

    settings: AgentSettings
    bindings: Bindings
    list_chips: ListChips

    def __post_init__(self) -> None:
        self._stamps = self._stamp_all()
        # A bad file stops the start. Later it may be only half written, and the old one stands.
        self._tables = {job: read_rank_table(at) for job, at in self.settings.rank_tables.items()}
        self._news: dict[str, str] = {}  # what was last logged of each job

    async def run(self) -> None:
        self.bind_all()
        while self.settings.rank_tables:
            await asyncio.sleep(_POLL_S)
            # These files are often on a shared file system, which can hang.
            stamps = await asyncio.to_thread(self._stamp_all)
            for job in [job for job in stamps if stamps[job] != self._stamps[job]]:
                path, gone = self.settings.rank_tables[job], stamps[job] is None
                try:
                    table = None if gone else await asyncio.to_thread(read_rank_table, path)
                except InvalidInput as error:
                    log.warning("keeping the old rank table of %s: %s", job, error)
                else:
                    self._tables[job] = RankTable(str(path)) if table is None else table
                    self._bind(job)
            self._stamps = stamps

    def _stamp_all(self) -> dict[str, Stamp]:
        return {job: _stamp(path) for job, path in self.settings.rank_tables.items()}

    def bind_all(self) -> None:
        for job in self._tables:
            self._bind(job)

    def _bind(self, job: str) -> None:
        node, table = self.settings.node, self._tables[job]
        chips, names, addresses = self.list_chips(), [node], []
        if self.settings.simulated:
            # Their addresses are made up, and many such nodes may share this host.
            chips = tuple(chip.model_copy(update={"ip": None}) for chip in chips)
        else:
            names, addresses = [node, socket.gethostname()], _host_addresses()
        try:
            entries = own_entries(table, names=names, addresses=addresses, chips=chips)
            news = f"{len(entries)} ranks on this node" if table.completed else "not completed"
        except InvalidInput as error:
            entries, news = (), f"no ranks bound: {error}"
        if self._news.get(job) != news:
            self._news[job] = news
            log.log(logging.INFO if entries else logging.WARNING, "rank table of %s: %s", job, news)
        bindings = (ChipBinding(each.device, job, rank=each.rank) for each in entries)
        self.bindings.set(("table", job), bindings)


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    except OSError as error:  # such as a stale mount, which does not mean that the job has ended
        return (error.errno or 0,)
    return status.st_ino, status.st_mtime_ns, status.st_size


def _host_addresses() -> list[str]:
    """Return this host's IP addresses, from the kernel, since a name lookup can stall or lie."""
    found: list[str] = []
    with contextlib.suppress(OSError):
        found += re.findall(r"([\d.]+)\n\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text())
    with contextlib.suppress(OSError):
        lines = Path("/proc/net/if_inet6").read_text().splitlines()
        found += [str(ipaddress.IPv6Address(int(line.split()[0], 16))) for line in lines]
    return found
