"""Follows a Redfish service's links to its parts, and spares a slow BMC.

Power and cooling take a few requests, and are read each time. Memory, processors, drives and the
newer schema's sensors take one request for each part, so they are read less often unless something
is wrong there. A section that took long rests for several times as long.
"""

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ftbus_agents.host.bmc.connect import connect_redfish
from ftbus_agents.host.bmc.parts import TypedResource, judge_parts
from ftbus_agents.host.bmc.resources import (
    BadResource,
    NoSuchResource,
    Resource,
    link,
    objects,
    text,
)
from ftbus_agents.host.bmc.settings import BmcSettings
from ftbus_agents.host.bmc.symptoms import SectionReading
from ftbus_agents.host.source import CannotRead

if TYPE_CHECKING:
    from ftbus_agents.host.bmc.redfish import RedfishClient

ROUNDS_BETWEEN_LONG_SECTIONS = 10
SECTION_LIMIT_S = 300.0
_ROUND_LIMIT_S = 30.0  # no further section is begun after this
_QUICK_S = 5.0  # a section that takes no longer than this needs no rest
_REST_FACTOR = 4


class _Walk:
    """One visit to one section. It gathers resources, and the first error that it has passed."""

    def __init__(self, client: "RedfishClient", system: Resource, chassis: list[Resource]) -> None:
        self._client, self._system, self._chassis = client, system, chassis
        self._deadline = time.monotonic() + SECTION_LIMIT_S
        self._visited = {""}
        self.found: list[TypedResource] = []
        self.error: str | None = None

    def power(self) -> None:
        for chassis in self._chassis:
            # Where both schemas are served, the older has the same parts in a single request.
            if not self._take("Power", link(chassis, "Power")):
                subsystem = self._take("PowerSubsystem", link(chassis, "PowerSubsystem"))
                self._take_members("PowerSupply", link(subsystem, "PowerSupplies"))

    def cooling(self) -> None:
        for chassis in self._chassis:
            if not self._take("Thermal", link(chassis, "Thermal")):
                subsystem = self._take("ThermalSubsystem", link(chassis, "ThermalSubsystem"))
                self._take_members("Fan", link(subsystem, "Fans"))

    def sensors(self) -> None:
        for chassis in self._chassis:
            if not link(chassis, "ThermalSubsystem") or self._get(link(chassis, "Thermal")):
                continue
            subsystem = self._get(link(chassis, "ThermalSubsystem"))
            metrics = self._get(link(subsystem, "ThermalMetrics"))
            # The metrics have no health, but they say which of the many sensors are thermometers.
            readings = objects(metrics, "TemperatureReadingsCelsius")
            if paths := [path for each in readings if (path := text(each, "DataSourceUri"))]:
                for path in paths:
                    self._take("Sensor", path)
            else:
                self._take_members("Sensor", link(chassis, "Sensors"))

    def memory(self) -> None:
        self._take_members("Memory", link(self._system, "Memory"))

    def processors(self) -> None:
        self._take_members("Processor", link(self._system, "Processors"))

    def drives(self) -> None:
        controllers = self._take_members("Storage", link(self._system, "Storage"))
        drives = [drive for each in controllers for drive in objects(each, "Drives")]
        drives += (drive for each in self._chassis for drive in objects(each, "Links", "Drives"))
        for drive in drives:
            self._take("Drive", link(drive))
        if not drives:
            self._take_members("SimpleStorage", link(self._system, "SimpleStorage"))

    def _take(self, schema: str, path: str) -> Resource | None:
        if fields := self._get(path):
            self.found.append(TypedResource(schema, fields))
        return fields

    def _take_members(self, schema: str, path: str) -> list[Resource]:
        taken = []
        try:
            for member in self._client.members(path) if path else ():
                self._check_time()
                if "Status" in member:  # the BMC has expanded it
                    self.found.append(TypedResource(schema, member))
                    taken.append(member)
                elif fields := self._take(schema, link(member)):
                    taken.append(fields)
        except BadResource as error:
            self._pass_over(error)
        return taken

    def _get(self, path: str) -> Resource | None:
        if path in self._visited:
            return None
        self._visited.add(path)
        self._check_time()
        try:
            return self._client.get(path)
        except BadResource as error:
            self._pass_over(error)
            return None

    def _pass_over(self, error: BadResource) -> None:
        if not isinstance(error, NoSuchResource):
            self.error = self.error or str(error)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise CannotRead(f"the BMC needs over {SECTION_LIMIT_S:g} s for one kind of part")


_SHORT_SECTIONS = (_Walk.power, _Walk.cooling)
_LONG_SECTIONS = (_Walk.sensors, _Walk.memory, _Walk.processors, _Walk.drives)


class RedfishReader:
    """Reads the sections that are due. Its state is the client, and when each is due again."""

    def __init__(self, settings: BmcSettings, every_s: float) -> None:
        self._settings, self._every_s = settings, every_s
        self._client: RedfishClient | None = None
        self._due: dict[Callable[[_Walk], None], float] = dict.fromkeys(
            (*_SHORT_SECTIONS, *_LONG_SECTIONS), 0.0
        )

    def read(self) -> Iterator[SectionReading]:
        began = time.monotonic()
        due = [
            each
            for each in sorted(self._due, key=self._due.__getitem__)
            if self._due[each] <= began
        ]
        if not due:
            return
        client = self._client = self._client or connect_redfish(self._settings)
        system = client.system()
        yield SectionReading("system", judge_parts([TypedResource("ComputerSystem", system)]))
        chassis = client.chassis(system)
        for section in due:
            yield self._read_section(section, _Walk(client, system, chassis))
            if time.monotonic() - began > _ROUND_LIMIT_S:
                return  # the rest have now waited longest, and come first next time

    def _read_section(self, section: Callable[[_Walk], None], walk: _Walk) -> SectionReading:
        began = time.monotonic()
        try:
            section(walk)
        finally:  # so a section that always times out cannot keep the others from their turn
            ended = time.monotonic()
            took_s = ended - began
            self._due[section] = ended + (_REST_FACTOR * took_s if took_s > _QUICK_S else 0)
        symptoms = judge_parts(walk.found)
        has_failed_part = any(each.code.startswith("bmc/failed/") for each in symptoms)
        if section in _LONG_SECTIONS and not has_failed_part:
            self._due[section] += ROUNDS_BETWEEN_LONG_SECTIONS * self._every_s
        return SectionReading(section.__name__, symptoms, walk.error)

    def read_all_next(self) -> None:
        self._due = dict.fromkeys(self._due, 0.0)

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client = None
