"""The --Format output of sinfo and squeue, split so that no text in a field can forge another."""

from collections.abc import Sequence
from dataclasses import dataclass

from ftbus_agents.scheduler.backend import BackendError


@dataclass(frozen=True, slots=True)
class Table:
    """Slurm escapes nothing, so each field ends with `mark`, which no user can guess."""

    fields: Sequence[str]
    mark: str  # letters, digits and |. It must not begin with a digit, which would be a width

    @property
    def option(self) -> str:
        return "--Format=" + ",".join(f"{field}:0{self.mark}" for field in self.fields)

    def rows(self, output: str) -> list[list[str]]:
        *lines, rest = output.split(f"{self.mark}\n")
        rows: list[list[str]] = []
        cells: list[str] = []
        for line in lines:  # a field that begins with a line break also ends a piece
            cells += line.split(self.mark)
            if len(cells) >= len(self.fields):
                rows.append([cell.strip() for cell in cells])
                cells = []
        if cells or rest.strip() or any(len(row) != len(self.fields) for row in rows):
            shown = output.replace(self.mark, "|")[-200:]
            raise BackendError(f"expected {', '.join(self.fields)} from Slurm, not {shown!r}")
        return rows
