"""What the agent records of a running rank, and how it works out which chips the rank uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ftbus import Draft, InvalidInput
from ftbus.events.catalog import Kind, Payload, ranks
from ftbus.events.catalog.npu import Chip
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import BindRequest
from ftbus.workload import processes
from ftbus_agents.node.bindings import Bindings, ChipBinding, ids_of
from ftbus_agents.node.conditions import condition_name
from ftbus_agents.node.localclient import LocalClient

P = TypeVar("P", bound=Payload)


@dataclass(frozen=True, slots=True)
class BoundRank:
    """A running rank. It is kept in a spool note with these fields, and so outlasts a restart."""

    user: str
    instance: str
    job: str
    attempt: str | None
    rank: int | None
    devices: tuple[int, ...]
    pid: int  # 0 if it is outside the agent's pid namespace
    started: int  # when that process started, which tells it from a later one with its pid
    observe: bool  # it only reports faults, and is never ended for one

    @property
    def condition(self) -> str:
        return condition_name("rank", self.user, self.instance)

    @property
    def ranks(self) -> tuple[int, ...]:
        return () if self.rank is None else (self.rank,)

    def process(self) -> processes.ProcessInfo | None:
        return processes.look_up(self.pid, self.started) if self.pid else None

    def bindings(self) -> list[ChipBinding]:
        return [
            ChipBinding(device, self.job, self.attempt, self.rank, self.user, self.pid or None)
            for device in self.devices
        ]

    def draft(self, kind: Kind[P], payload: P, cause: str | None = None) -> Draft:
        """Return an event about this rank. RANK_BOUND opens its condition, RANK_LEFT closes it."""
        return kind.draft(
            payload,
            job=self.job,
            attempt=self.attempt,
            ranks=self.ranks,
            condition=self.condition if kind in (ranks.RANK_BOUND, ranks.RANK_LEFT) else None,
            closes=kind == ranks.RANK_LEFT,
            cause=cause,
        )


def read_rank(client: LocalClient, request: BindRequest, devices: tuple[int, ...]) -> BoundRank:
    """Check a request to be bound, and return the rank that it describes."""
    job = checked_name(request.job, "a job's name")
    if request.rank is not None and request.rank >= 2**31:
        raise InvalidInput(f"there is no rank {request.rank}")
    attempt = None if request.attempt is None else checked_name(request.attempt, "an attempt")
    process = processes.look_up(client.pid) if client.pid else None
    pid, started = (process.pid, process.started) if process else (0, 0)
    user, instance, observe = client.user, client.instance, bool(request.observe)
    return BoundRank(user, instance, job, attempt, request.rank, devices, pid, started, observe)


def devices_of(request: BindRequest, bindings: Bindings, chips: Sequence[Chip]) -> tuple[int, ...]:
    """Return the chips that a rank names, else those assigned to it, else its logic ids' chips."""
    # A rank table or a scheduler knows better than the program's own numbering.
    assigned = [each for each in bindings if each.job == request.job and each.pid is None]
    own = {each.device for each in assigned if each.rank is not None and each.rank == request.rank}
    physical = {chip.logic_id: chip.device for chip in chips}
    visible = [physical[each] for each in request.logic_ids or () if each in physical]
    return tuple(dict.fromkeys(request.devices or sorted(own) or visible))


def binding_warning(rank: BoundRank, node: str, chips: Sequence[Chip]) -> str | None:
    """Return what the rank should warn its user of, if its faults may be missed."""
    present = {each for chip in chips for each in ids_of(chip)}
    if not rank.devices:
        return "cannot tell the chip, so its faults will be missed (set FTBUS_DEVICES)"
    if present and (absent := set(rank.devices) - present):
        return f"{node} has no device {min(absent)}"
    return None
