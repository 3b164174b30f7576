"""What the agent records of a running rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ftbus import Draft, InvalidInput
from ftbus.events.catalog import Kind, Payload, ranks
from ftbus.events.catalog.npu import Chip
from ftbus.launches import LaunchId, with_launches
from ftbus.wire.frames import checked_name
from ftbus.wire.messages import BindRequest
from ftbus.workload import processes
from ftbus.workload.chips import UNTIL_OPENED
from ftbus_agents.node.bindings import NO_CHIP, ChipBinding, ids_of
from ftbus_agents.node.conditions import condition_name
from ftbus_agents.node.holders import HoldingProcess
from ftbus_agents.node.localclient import LocalClient
from ftbus_agents.node.ranks.hints import ChipChoice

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
    explicit: bool = True  # its user has named its chips, so the driver's word does not change them
    opened: bool = False  # it has held a chip, so from then on `devices` are those that it holds
    launch: LaunchId | None = None  # an older rank does not say
    recovers: str | None = None  # as in RANK_BOUND

    @property
    def condition(self) -> str:
        return condition_name("rank", self.user, self.instance)

    @property
    def ranks(self) -> tuple[int, ...]:
        return () if self.rank is None else (self.rank,)

    def process(self) -> processes.ProcessInfo | None:
        return processes.look_up(self.pid, self.started) if self.pid else None

    def is_same_as(self, other: "BoundRank") -> bool:
        """Whether the two are one binding. Its chips may change, and its rank in a recovery."""
        if self.recovers and other.recovers:
            other = replace(other, rank=self.rank, recovers=self.recovers)
        return self == replace(
            other, devices=self.devices, explicit=self.explicit, opened=self.opened
        )

    def bindings(self, held: Sequence[tuple[int, HoldingProcess]]) -> list[ChipBinding]:
        """Return the rank's statements, given the chips that its processes hold.

        A wrapped launcher is no rank, so there each chip takes the rank of the process on it. The
        same goes for a script that calls a launcher, though Slurm has given the script a rank.
        """
        who = self.job, self.attempt, self.rank, self.user, self.pid or None
        is_hint = not (self.explicit or self.opened)
        base = ChipBinding(0, *who, launch=self.launch, is_hint=is_hint)
        if any(holder.has_own_rank for _, holder in held):
            base = replace(base, rank=None)
        stated = [] if self.opened else [replace(base, device=each) for each in self.devices]
        stated += [
            replace(base, device=on, rank=by.rank if base.rank is None else base.rank, holder=by)
            for on, by in held
            if on in self.devices
        ]
        return stated or [replace(base, device=NO_CHIP)]

    def draft(self, kind: Kind[P], payload: P, cause: str | None = None) -> Draft:
        """Return an event about this rank. RANK_BOUND opens its condition, RANK_LEFT closes it."""
        draft = kind.draft(
            payload,
            job=self.job,
            attempt=self.attempt,
            ranks=self.ranks,
            condition=self.condition if kind in (ranks.RANK_BOUND, ranks.RANK_LEFT) else None,
            closes=kind == ranks.RANK_LEFT,
            cause=cause,
        )
        return replace(draft, payload=with_launches(draft.payload, [self.launch]))


def read_rank(client: LocalClient, request: BindRequest) -> BoundRank:
    """Check a request to be bound, and return the rank that it describes, as yet with no chips."""
    job = checked_name(request.job, "a job's name")
    if request.rank is not None and request.rank >= 2**31:
        raise InvalidInput(f"there is no rank {request.rank}")
    attempt = None if request.attempt is None else checked_name(request.attempt, "an attempt")
    process = processes.look_up(client.pid) if client.pid else None
    pid, started = (process.pid, process.started) if process else (0, 0)
    user, instance, observe = client.user, client.instance, bool(request.observe)
    rank = BoundRank(user, instance, job, attempt, request.rank, (), pid, started, observe)
    recovers = request.recovers and checked_name(request.recovers, "a way to recover")
    return replace(rank, launch=_checked(request.launch), recovers=recovers)


def _checked(launch: LaunchId | None) -> LaunchId | None:
    """Refuse a launch that would not fit into the events of its rank, and of its chips' faults."""
    if launch is not None:
        for name in filter(None, (launch.name, launch.scope)):
            if not checked_name(name, "a launch's name").isascii():
                raise InvalidInput(f"a launch's name is in ASCII, unlike {name!r}")
        if not math.isfinite(launch.started or 0):
            raise InvalidInput(f"a launch cannot have started at {launch.started}")
    return launch


def binding_warning(
    choice: ChipChoice, obstacle: str | None, node: str, chips: Sequence[Chip]
) -> str | None:
    """Return what a rank should warn its user of, if its faults may be missed.

    `obstacle` is why the agent will not see which chips the rank opens, if it will not.
    """
    present = {each for chip in chips for each in ids_of(chip)}
    if obstacle and not choice.devices:
        return f"cannot tell the chip, so its faults will be missed: {obstacle} (set FTBUS_DEVICES)"
    if present and (absent := set(choice.devices) - present):
        return f"{node} has no device {min(absent)}"
    return choice.doubt and f"{UNTIL_OPENED}: {choice.doubt}"
