"""A running rank as its agent knows it, read from its request to be bound."""

from dataclasses import dataclass
from typing import TypeVar

from ftbus.errors import InvalidInput
from ftbus.events.catalog import Kind, Payload, ranks
from ftbus.events.event import Draft
from ftbus.wire import messages
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import BindRequest
from ftbus.workload import processes
from ftbus_agents.node.bindings import Seat, ids_of
from ftbus_agents.node.conditions import condition_name
from ftbus_agents.node.node import Node
from ftbus_agents.node.socket import LocalClient

P = TypeVar("P", bound=Payload)


@dataclass(frozen=True, slots=True)
class Rank:
    """What outlasts a restart of the agent."""

    user: str
    instance: str
    job: str
    attempt: str | None
    rank: int | None
    devices: tuple[int, ...]
    pid: int  # 0 if it is outside the agent's pid namespace
    started: int
    observe: bool

    @property
    def condition(self) -> str:
        return condition_name("rank", self.user, self.instance)

    @property
    def ranks(self) -> tuple[int, ...]:
        return () if self.rank is None else (self.rank,)

    def process(self) -> processes.Process | None:
        return processes.look_up(self.pid, self.started) if self.pid else None

    def seats(self) -> list[Seat]:
        return [
            Seat(device, self.job, self.attempt, self.rank, self.user, self.pid or None)
            for device in self.devices
        ]

    def draft(self, kind: Kind[P], payload: P, cause: str | None = None) -> Draft:
        binds = kind.name in (ranks.RANK_BOUND.name, ranks.RANK_LEFT.name)
        return kind.draft(
            payload,
            job=self.job,
            attempt=self.attempt,
            ranks=self.ranks,
            condition=self.condition if binds else None,
            closes=kind.name == ranks.RANK_LEFT.name,
            cause=cause,
        )


def read_rank(node: Node, client: LocalClient, request: BindRequest) -> Rank:
    job = checked_name(request.job, "a job's name")
    attempt, number = request.attempt, request.rank
    if number is not None and number >= 2**31:
        raise InvalidInput(f"there is no rank {number}")
    process = processes.look_up(client.pid) if client.pid else None
    return Rank(
        client.user,
        client.instance,
        job,
        None if attempt is None else checked_name(attempt, "an attempt"),
        number,
        _ids(request.devices) or _deduce(node, job, number, _ids(request.logic_ids)),
        process.pid if process else 0,
        process.started if process else 0,
        bool(request.observe),
    )


def _deduce(node: Node, job: str, rank: int | None, logic_ids: tuple[int, ...]) -> tuple[int, ...]:
    # A rank table or a scheduler knows better than the program's own numbering.
    told = [seat for seat in node.bindings if seat.job == job and seat.pid is None]
    if seated := {seat.device for seat in told if rank is not None and seat.rank == rank}:
        return tuple(sorted(seated))
    physical = {chip.logic_id: chip.device for chip in node.chips.health.chips}
    return tuple(physical[each] for each in logic_ids if each in physical)


def doubt_about(node: Node, rank: Rank) -> str | None:
    """What the rank should warn its user of."""
    present = {each for chip in node.chips.health.chips for each in ids_of(chip)}
    if not rank.devices:
        return "cannot tell the chip, so its faults will be missed (set FTBUS_DEVICES)"
    if present and (absent := set(rank.devices) - present):
        return f"{node.name} has no device {min(absent)}"
    return None


def _ids(ids: messages.DeviceIds | None) -> tuple[int, ...]:
    return tuple(dict.fromkeys(ids or ()))
