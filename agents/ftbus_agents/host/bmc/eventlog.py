"""Follows a BMC's event log through ipmitool. It only reads: the log is never cleared.

Many BMCs never log the end of an assertion, and a full log cannot. So the sensor of each open one
is read too, and has the last word. What no sensor can vouch for ends at a reboot or a release.
For the same reason, what the log held before the first start counts only if its sensor agrees.
"""

import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

import msgspec

from ftbus_agents.host.bmc.ipmi import CommandRejected, Ipmitool, why_failed
from ftbus_agents.host.bmc.sel import SelAssertion, SelEntry, pair, parse_sel
from ftbus_agents.host.bmc.symptoms import SectionReading
from ftbus_agents.host.source import CannotRead, Symptom, SymptomKind

LISTING_TIMEOUT_S = 300  # in band, each of thousands of entries is a slow request
_GET_SEL_INFO, _GET_SENSOR_READING = (0x0A, 0x40), (0x04, 0x2D)
_ROUNDS_BETWEEN_LISTINGS = 60  # a log that wraps, on a BMC with no clock, seems never to change
_MOST_SENSORS_READ = 32


class SelInfo(NamedTuple):
    """The reply to Get SEL Info. Its times are the BMC's, and are only compared with each other."""

    entries: int
    added_at: int
    erased_at: int
    flags: int

    @property
    def has_overflowed(self) -> bool:
        return bool(self.flags & 0x80)


class SelState(msgspec.Struct):
    """How far the log has been read, and what is open. It is saved across restarts."""

    info: SelInfo | None = None  # None: it has never been read
    last: SelEntry | None = None
    assertions: list[SelAssertion] = []

    def forget_unconfirmed(self, codes: Collection[str] | None = None) -> None:
        self.assertions = [
            each
            for each in self.assertions
            if each.confirmed or not (codes is None or each.symptom().code in codes)
        ]

    def unread(self, info: SelInfo, entries: list[SelEntry]) -> list[SelEntry] | None:
        """Return the entries that are new, or None if there is no telling how old they are."""
        if self.info is None:
            return None
        if self.last is None:
            return entries
        was_erased = info.erased_at != self.info.erased_at or info.entries < self.info.entries
        for index in reversed(range(len(entries))):
            # Ids begin anew in a cleared log. But a new time zone or ipmitool changes every date.
            entry = entries[index] if was_erased else entries[index]._replace(when=self.last.when)
            if entry == self.last:
                return entries[index + 1 :]
        return entries if was_erased else None


class SelReader:
    """Brings a `SelState` up to date. The log is listed only when its summary has changed."""

    def __init__(self, ipmitool: Ipmitool, state: SelState) -> None:
        self._ipmitool, self._state = ipmitool, state
        self._rounds = 0

    def read(self, chips_were_reset: bool) -> Iterator[SectionReading]:
        state, info = self._state, self._info()
        self._rounds += 1
        if info != state.info or self._rounds % _ROUNDS_BETWEEN_LISTINGS == 0:
            entries = self._list(info)
            if (unread := state.unread(info, entries)) is None:
                occurred = self._take_history(entries)
            else:
                if chips_were_reset:  # a chip that leaves the bus is logged as the bus's error
                    unread = [each for each in unread if each.sensor_type != "Critical Interrupt"]
                occurred = pair(state.assertions, unread)
            state.info, state.last = info, entries[-1] if entries else None
            yield SectionReading("counted", occurred)  # now, since a sensor may yet fail to answer
        state.assertions = self._still_open(state.assertions)
        symptoms = [each.symptom() for each in state.assertions]
        if info.has_overflowed:
            description = f"the event log has overflowed, at {info.entries} entries"
            symptoms.append(Symptom("bmc/log-full", "event-log", SymptomKind.HOLDS, description))
        yield SectionReading("open", symptoms)

    def _info(self) -> SelInfo:
        reply = self._ipmitool.raw(*_GET_SEL_INFO)
        if len(reply) < 14:
            raise CannotRead(f"the reply to Get SEL Info has {len(reply)} bytes, not 14")
        return SelInfo(*struct.unpack_from("<xH2xIIB", reply))

    def _list(self, info: SelInfo) -> list[SelEntry]:
        if not info.entries:
            return []
        result = self._ipmitool.run("sel", "list", timeout_s=LISTING_TIMEOUT_S)
        entries = list(parse_sel(result.stdout.splitlines()))
        # ipmitool exits with 0 even if the BMC stops answering halfway.
        if result.status != 0 or (len(entries) < info.entries and result.stderr.strip()):
            raise CannotRead(why_failed(result))
        return entries

    def _take_history(self, entries: list[SelEntry]) -> list[Symptom]:
        """Keep the old assertions that their sensors confirm, and make one note of the rest."""
        old: list[SelAssertion] = []
        pair(old, entries)
        old = self._still_open(old)
        known = {(each.sensor, each.subject) for each in self._state.assertions}
        old = [each for each in old if (each.sensor, each.subject) not in known]
        self._state.assertions += (each for each in old if each.confirmed)
        doubtful = [each for each in old if not each.confirmed and each.trouble != "warning"]
        if not doubtful:
            return []
        listed = "; ".join(each.symptom().description for each in reversed(doubtful))
        description = f"older entries that were never deasserted: {listed}"
        return [Symptom("bmc/log-history", "event-log", SymptomKind.OCCURRED, description)]

    def _still_open(self, assertions: list[SelAssertion]) -> list[SelAssertion]:
        """Read the sensors, newest first, and leave out the assertions that they contradict."""
        states: dict[int, int | None] = {}
        kept = []
        for each in reversed(assertions):
            number, bits = each.sensor_number, None
            if each.bit is not None and number is not None:
                if number not in states and len(states) < _MOST_SENSORS_READ:
                    states[number] = self._sensor_state(number)
                bits = states.get(number)
            each.confirmed = bits is not None and bool(bits >> (each.bit or 0) & 1)
            if each.confirmed or bits is None:
                kept.append(each)
        return kept[::-1]

    def _sensor_state(self, number: int) -> int | None:
        """Return a bit for each state or threshold that holds, or None if the sensor cannot say."""
        try:
            reply = self._ipmitool.raw(*_GET_SENSOR_READING, number)
        except CommandRejected:  # it only sends events, or belongs to another controller
            return None
        is_valid = len(reply) >= 3 and reply[1] & 0x60 == 0x40  # scanned, and not "unavailable"
        return reply[2] if is_valid else None
