"""Splits the output of sinfo and squeue so that no text in one field can forge another."""

from collections.abc import Sequence
from dataclasses import dataclass

from ftbus_agents.scheduler.backend import BackendError


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """Builds a --Format option, and splits the output that results from it.

    Slurm escapes nothing, so each field ends with a `delimiter` that no user can guess.
    """

    fields: Sequence[str]
    delimiter: str  # letters, digits and |. It must not begin with a digit, which would be a width

    @property
    def option(self) -> str:
        return "--Format=" + ",".join(f"{field}:0{self.delimiter}" for field in self.fields)

    def rows(self, output: str) -> list[list[str]]:
        *lines, rest = output.split(f"{self.delimiter}\n")
        rows: list[list[str]] = []
        cells: list[str] = []
        for line in lines:  # a field that begins with a line break also ends a piece
            cells += line.split(self.delimiter)
            if len(cells) >= len(self.fields):
                rows.append([cell.strip() for cell in cells])
                cells = []
        if cells or rest.strip() or any(len(row) != len(self.fields) for row in rows):
            shown = output.replace(self.delimiter, "|")[-200:]
            raise BackendError(f"expected {', '.join(self.fields)} from Slurm, not {shown!r}")
        return rows
