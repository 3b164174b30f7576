"""Where a node's chips come from."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RealChips:
    """The Ascend driver. `library` is libdcmi.so or its folder; None tries the usual places."""

    library: Path | None = None


@dataclass(frozen=True)
class SimulatedChips:
    """Chips that live in `folder`. Steer them from any process with `silicon.Silicon(folder)`."""

    model: str  # 910, 910B, 910A3, 310 or 310P
    folder: Path
    node: str  # die ids and IP addresses are derived from it
    boot_s: float | None = None  # None: as the folder has it, which at first is one second


Source = RealChips | SimulatedChips
