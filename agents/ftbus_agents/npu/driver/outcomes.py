"""How a reset ends, and who can stand in its way."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Holder:
    """A process that uses a chip. With no pid, the query failed, and `command` says how."""

    device: int
    pid: int | None
    command: str

    def __str__(self) -> str:
        if self.pid is None:
            return f"device {self.device} counts as busy ({self.command})"
        return f"device {self.device} is held by {self.command} (pid {self.pid})"


@dataclass(frozen=True, slots=True)
class ResetDone:
    """Every chip has booted and been read again. That need not have cured them."""

    devices: tuple[int, ...]
    remaining: dict[int, tuple[int, ...]]  # the active codes of each chip that still has any
    out_of_band: bool = False


@dataclass(frozen=True, slots=True)
class ResetRefused:
    """Nothing was touched."""

    reason: str
    holders: tuple[Holder, ...] = ()


@dataclass(frozen=True, slots=True)
class ResetFailed:
    """The chips may have been reset, and are not known to be up."""

    reason: str


ResetOutcome = ResetDone | ResetRefused | ResetFailed
