"""The types of the values in a health file, for the settings of sources and for rules."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from ftbus.cli.options import duration

_LONGEST_S = 366 * 86400


class SettingsTable(BaseModel):
    """One table of a health file. An unknown key, or a value of the wrong type, is refused.

    A validator that raises ValueError has its message shown with the file's name and the line.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


def _seconds(value: object) -> float:
    try:
        seconds = duration(str(value))
    except typer.BadParameter as error:
        raise ValueError(error.message) from None
    if not 0 < seconds <= _LONGEST_S:
        raise ValueError("it must be more than 0, and at most 366d")
    return seconds


def _no_zero_byte(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a zero byte")
    return text


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    _no_zero_byte(str(path))
    return Path((info.context or {}).get("folder", "")) / path


def _command(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words or not words[0]:
        raise ValueError("it names no program")
    return words


def _listed_words(value: object) -> object:
    if isinstance(value, str):
        raise ValueError('it must be a list of words, such as ["program", "--flag"]: no shell runs')
    return value


# Seconds, written as "30s", "5m", "24h" or a number.
Duration = Annotated[float, BeforeValidator(_seconds)]
# A relative path starts from the health file's folder.
FilePath = Annotated[Path, AfterValidator(_beside_the_file)]
# A program and its arguments.
CommandLine = Annotated[
    tuple[Annotated[str, AfterValidator(_no_zero_byte)], ...],
    BeforeValidator(_listed_words),
    AfterValidator(_command),
]
Sentence = Annotated[str, Field(max_length=1000)]  # it travels in an event
Count = Annotated[int, Field(strict=True, ge=1, le=10**9)]
