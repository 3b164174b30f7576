"""Tells a launcher, such as torchrun or mpiexec, from a rank by its command line."""

import re
from collections.abc import Sequence
from pathlib import PurePath

_LAUNCHER_PROGRAMS = re.compile(
    r"torchrun|ft_launcher|msrun|deepspeed|accelerate|srun|mpi(exec|run)(\.\w+)?"
)
_LAUNCHER_MODULES = frozenset({"torch.distributed.run", "torch.distributed.launch"})


def is_launcher(command: Sequence[str]) -> bool:
    program = PurePath(command[0]).name
    return bool(_LAUNCHER_PROGRAMS.fullmatch(program) or _LAUNCHER_MODULES & set(command[1:4]))
