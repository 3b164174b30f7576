"""The source for a site's check script, in the convention of the tool that it was made for."""

import os
import shutil
import signal
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from ftbus.cli.text import span
from ftbus.events.catalog.node import Impact, Remedy
from ftbus_agents.host.programs import ProgramResult, ProgramStuck, run_program
from ftbus_agents.host.rules import HealthRule, NodeRemedy
from ftbus_agents.host.source import (
    CannotRead,
    HostReport,
    HostSource,
    HostView,
    Symptom,
    SymptomKind,
)
from ftbus_agents.host.values import CommandLine, Count, Duration, Sentence, SettingsTable

Convention = Literal["nagios", "nhc", "npd"]

_PLUGIN_FOLDERS = ("/usr/lib/nagios/plugins", "/usr/lib64/nagios/plugins")  # never on PATH
_OUTPUT_BYTES = 8192
# NHC must neither drain nor resume the node. Its own files can set MARK_OFFLINE again, so the
# programs that it would run for that are replaced as well.
_NHC_HANDS_OFF = ("MARK_OFFLINE=0", "OFFLINE_NODE=:", "ONLINE_NODE=:")
_NHC_USAGE_ERROR = 10
_SHELL_CANNOT_RUN = (126, 127)


class CheckSettings(SettingsTable):
    """One `[[check]]` table."""

    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=50)]
    command: CommandLine
    convention: Convention | None = None  # None: nhc for a program of that name, or else nagios
    every: Duration = 60.0
    timeout: Duration = 60.0  # longer than NHC's own, which names the check that hangs
    on_timeout: Literal["unknown", "fail"] = "unknown"
    impact: Impact = Impact.HOLD  # when it fails
    warning: Impact = Impact.NOTE  # when a Nagios plugin only warns
    remedy: NodeRemedy = Remedy.NONE
    count: Count = 1  # of failures in a row
    advice: Sentence = "Run the check by hand on the node, and mend what it reports."

    @field_validator("command")
    @classmethod
    def _start_from_the_file(cls, words: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if "/" not in words[0]:
            return words
        return str(Path((info.context or {}).get("folder", ""), words[0]).absolute()), *words[1:]

    @property
    def code(self) -> str:
        return f"check/{self.name}"

    @property
    def rule(self) -> HealthRule:
        return HealthRule(
            code=self.code, impact=self.impact, remedy=self.remedy, count=self.count,
            advice=self.advice,
        )  # fmt: skip


class CheckSource(HostSource[CheckSettings]):
    """Runs one script. Each has a source of its own, so that one which hangs delays no other."""

    name = "check"
    settings_type = CheckSettings

    def __init__(
        self, host: HostView, settings: CheckSettings, note: Any = None, rebooted: bool = False
    ) -> None:
        super().__init__(host, settings)
        self.every_s, self.timeout_s = settings.every, settings.timeout + 30

    def read(self) -> HostReport:
        check = self.settings
        program, *arguments = check.command
        is_nhc = Path(program).name == "nhc"
        folders = os.pathsep.join([*os.get_exec_path(), *_PLUGIN_FOLDERS])
        found = shutil.which(program, path=folders) or program
        try:
            result = run_program(
                [found, *arguments, *_NHC_HANDS_OFF * is_nhc],
                check.timeout,
                environment={"MARK_OFFLINE": "0"},  # also for an NHC inside a wrapper script
                max_bytes=_OUTPUT_BYTES,
                may_fork=True,
            )
        except ProgramStuck as error:
            return self._timed_out(str(error))
        convention = check.convention or ("nhc" if is_nhc else "nagios")
        if result.status is None:
            why = f"{program} did not end within {span(check.timeout)}, and was killed"
            return self._timed_out(why)
        if result.status < 0:
            raise CannotRead(f"{program} was ended by {signal.strsignal(-result.status)}")
        if result.status == 0:
            return HostReport()
        said = _message(result, convention) or "it printed nothing"
        verdict = _verdict(result.status, said, convention)
        if verdict == "unknown":
            raise CannotRead(f"{program} could not tell, and exited with {result.status}: {said}")
        return self._failed(said, at_most=check.warning if verdict == "warning" else None)

    def _timed_out(self, why: str) -> HostReport:
        if self.settings.on_timeout == "unknown":
            raise CannotRead(why)
        return self._failed(why)

    def _failed(self, said: str, at_most: Impact | None = None) -> HostReport:
        code = self.settings.code
        return HostReport([Symptom(code, code, SymptomKind.HOLDS, said, at_most=at_most)])


def _verdict(status: int, said: str, convention: Convention) -> str:
    """Return "warning", "failed" or "unknown" for an exit status other than 0."""
    if convention == "nagios":
        return {1: "warning", 2: "failed"}.get(status, "unknown")
    if convention == "npd":
        return "failed" if status == 1 else "unknown"
    # NHC exits with the failed check's own status, or with -a the number of failures.
    misused = status == _NHC_USAGE_ERROR and "failed" not in said
    return "unknown" if misused or status in _SHELL_CANNOT_RUN else "failed"


def _message(result: ProgramResult, convention: Convention) -> str:
    lines = [line.strip() for line in f"{result.stdout}\n{result.stderr}".split("\n")]
    lines = list(filter(None, lines))
    if convention == "nhc":
        lines = [line for line in lines if "ERROR" in line] or lines
    if not lines:
        return ""
    # A plugin's metrics follow a bar, and would make every reading look like news.
    return lines[0].partition("|")[0].strip() if convention == "nagios" else lines[0]
