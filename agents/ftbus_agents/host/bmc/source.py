"""The source `bmc`, which reads Redfish, the event log and Huawei's alarms, each if it can."""

import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from pydantic import field_validator

from ftbus.backoff import Backoff
from ftbus_agents.host.bmc.alarms import AlarmReader, read_grades
from ftbus_agents.host.bmc.eventlog import SelReader, SelState
from ftbus_agents.host.bmc.ipmi import DEVICE_FILES, Ipmitool
from ftbus_agents.host.bmc.saved import scan_redfish, scan_sel
from ftbus_agents.host.bmc.settings import IN_BAND, OFF, BmcSettings
from ftbus_agents.host.bmc.symptoms import RULES_FILE, SectionReading, merge
from ftbus_agents.host.bmc.walk import RedfishReader
from ftbus_agents.host.source import (
    CannotRead,
    HostReport,
    HostSource,
    HostView,
    Symptom,
    SymptomKind,
)
from ftbus_agents.host.values import Duration, FilePath

_MOST_ROUNDS_SKIPPED = 10  # while the BMC does not answer


class BmcSourceSettings(BmcSettings):
    """The table [bmc] of a health file."""

    every: Duration = 60.0
    noded_config: FilePath | None = None  # a NodeDConfiguration.json, which grades Huawei's alarms

    @field_validator("noded_config")
    @classmethod
    def _check_grades(cls, path: Path) -> Path:
        read_grades(path)
        return path


class _BmcNote(msgspec.Struct):
    """What the source saves across restarts."""

    sel: SelState = msgspec.field(default_factory=SelState)
    states: dict[str, list[Symptom]] = {}  # as last read, by reader and section


class BmcSource(HostSource[BmcSourceSettings]):
    """Merges three readers. It keeps what each saw last, so silence neither opens nor closes."""

    name = "bmc"
    settings_type = BmcSourceSettings
    rules_file = RULES_FILE
    scan_forms = ("sel", "redfish")
    timeout_s = 1200.0  # each request has its own limit, and a slow BMC is not a hung one

    def __init__(
        self, host: HostView, settings: BmcSourceSettings, note: Any = None, rebooted: bool = False
    ) -> None:
        super().__init__(host, settings := settings.for_node(host.node), note, rebooted)
        self.every_s = settings.every
        self._note = msgspec.convert(note or {}, _BmcNote)
        self._redfish = RedfishReader(settings, settings.every)
        self._sel = SelReader(Ipmitool(settings), self._note.sel)
        self._alarms = AlarmReader(Ipmitool(settings), settings.noded_config)
        self._retries: dict[str, Backoff] = {}  # of the readers that are failing
        self._errors: dict[str, str] = {}  # by reader, or by reader and section
        self._was_resetting = False
        if rebooted:
            self._note.sel.forget_unconfirmed()
            self._note.states["sel open"] = [each.symptom() for each in self._note.sel.assertions]

    def why_absent(self) -> str | None:
        return None if self.settings.is_remote else self._why_no_ipmi()

    def _why_no_ipmi(self) -> str | None:
        if self.settings.ipmi == OFF:
            return "`ipmi` is off, and no `redfish` address is set"
        if self.settings.ipmi != IN_BAND:
            return None
        if not any((self.host.root / device).exists() for device in DEVICE_FILES):
            return "there is no /dev/ipmi0, and [bmc] gives no address"
        return None if shutil.which("ipmitool") else "ipmitool is not installed"

    def read(self) -> HostReport:
        if why := self.why_absent():
            raise CannotRead(why)
        readers, note = self._readers(), self._note
        note.states = {key: each for key, each in note.states.items() if key.split()[0] in readers}
        self._errors = {key: why for key, why in self._errors.items() if key.split()[0] in readers}
        fresh = [symptom for name, read in readers.items() for symptom in self._poll(name, read)]
        remembered = (replace(each, count=0) for states in note.states.values() for each in states)
        return HostReport(
            merge([*fresh, *remembered]), dict(self._errors), note=msgspec.to_builtins(note)
        )

    def _readers(self) -> dict[str, Callable[[], Iterable[SectionReading]]]:
        readers: dict[str, Callable[[], Iterable[SectionReading]]] = {}
        if not self._why_no_ipmi():
            is_resetting = bool(self.host.resetting())
            were_reset, self._was_resetting = is_resetting or self._was_resetting, is_resetting
            readers["sel"] = lambda: self._sel.read(were_reset)
            readers["alarms"] = lambda: self._alarms.read(were_reset)
        if self.settings.redfish:
            readers["redfish"] = self._redfish.read
        return readers

    def _poll(self, name: str, read: Callable[[], Iterable[SectionReading]]) -> Iterator[Symptom]:
        """Yield what one reader sees now, and note its states and failures."""
        if name in self._retries and not self._retries[name].is_due(time.monotonic()):
            return
        try:
            for section, symptoms, error in read():
                key = f"{name} {section}"
                states = [each for each in symptoms if each.kind is SymptomKind.HOLDS]
                self._errors.pop(key, None)
                if error:  # the part that could not be read may be one that was failing
                    self._errors[key] = error
                    states = list(dict.fromkeys([*states, *self._note.states.get(key, ())]))
                self._note.states[key] = states
                yield from symptoms
        except CannotRead as error:
            self._errors[name] = str(error)
            retry = Backoff(self.every_s / 2, self.every_s * _MOST_ROUNDS_SKIPPED)
            self._retries.setdefault(name, retry).failed(time.monotonic())
        else:
            self._errors.pop(name, None)
            self._retries.pop(name, None)

    def pardon(self, faults: Collection[tuple[str, str]]) -> None:
        codes = {code for code, _ in faults}
        self._note.sel.forget_unconfirmed(codes)
        for states in self._note.states.values():
            states[:] = [each for each in states if each.code not in codes]
        self._redfish.read_all_next()
        self._retries.clear()

    def scan(self, form: str, path: Path) -> Iterable[HostReport]:
        return scan_sel(path) if form == "sel" else scan_redfish(path)

    def close(self) -> None:
        self._redfish.close()
