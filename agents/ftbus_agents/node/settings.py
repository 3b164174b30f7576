"""The settings of one agent, as `ftbus agent` has checked them."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ftbus_agents.npu.driver.config import DriverConfig, SimulatedChips


def default_node_name() -> str:
    """Return the host's name without its domain, as cluster managers know it."""
    return socket.gethostname().partition(".")[0]


@dataclass(frozen=True, slots=True)
class AgentSettings:
    """Each field is an option of `ftbus agent`; `chips` stands for --dcmi or --simulate."""

    node: str
    chips: DriverConfig
    data: Path
    socket: Path
    url: str | None = None
    credentials: Path | None = None
    policy: Path | None = None
    health: Path | None = None
    rank_tables: Mapping[str, Path] = field(default_factory=dict)  # by job
    labels: Mapping[str, str] = field(default_factory=dict)
    observe: bool = False  # guarded ranks only report their faults
    run_as: str | None = None  # the Unix user of the built-in scheduler's ranks; None starts none
    poll_s: float = 5.0
    probe_timeout_s: float = 10.0

    @property
    def simulated(self) -> bool:
        return isinstance(self.chips, SimulatedChips)
