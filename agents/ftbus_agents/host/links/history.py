"""Judges each reading of a link against the earlier ones. It does no I/O.

A port that has never been up is not cabled, and a counter's total says nothing about today. So
only a change is a symptom.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from ftbus_agents.host.links.output import LinkStatistics
from ftbus_agents.host.source import Symptom, SymptomKind
from ftbus_agents.npu.driver.interface import HccsPort

# Counters of one code overlap, so the largest rise stands for all. The last two of the frames' are
# an Ascend 950's.
_COUNTERS = {
    "link/bad-frames": (
        "mac_rx_fcs_err_pkt_num",
        "mac_rx_bad_pkt_num",
        "crc_error_sum",
        "core_mib_rxbadpkts",
    ),
    "link/roce-errors": ("roce_rx_err_pkt_num", "roce_tx_err_pkt_num"),
}


class ChipLink(NamedTuple):
    """Names one port of a chip."""

    device: int
    port: str = "roce"  # or hccs3; on an Ascend 950, the die and port, as in u0p4

    @classmethod
    def of_950(cls, device: int, die: int, port: int) -> "ChipLink":
        return cls(device, f"u{die}p{port}")

    @property
    def component(self) -> str:
        return f"chip{self.device}/{self.port}"

    def holds(self, code: str, description: str) -> Symptom:
        return Symptom(code, self.component, SymptomKind.HOLDS, description, device=self.device)

    def occurred(self, code: str, count: int, description: str) -> Symptom:
        return Symptom(
            code, self.component, SymptomKind.OCCURRED, description, count, device=self.device
        )


class LinkHistory:
    """Holds the best that each link has been, which is saved, and its counters, which are not."""

    def __init__(self, best: Mapping[str, int] | None = None) -> None:
        # By component: an HCCS port's most lanes. For another port, 1 once it has been up, and 2
        # once it has also reached its probe address.
        self.best = dict(best or {})
        self._counters: dict[tuple[ChipLink, str], int] = {}

    def was_up(self, link: ChipLink) -> bool:
        return link.component in self.best

    def forget_counters(self, devices: Collection[int], ports: str = "") -> None:
        """Start anew the counters of these chips' ports whose names begin so, as after a reset."""
        self._counters = {
            (link, name): value
            for (link, name), value in self._counters.items()
            if not (link.device in devices and link.port.startswith(ports))
        }

    def count_flaps_from_boot(self, link: ChipLink) -> None:
        self._counters.setdefault((link, "flaps"), 0)

    def link_state(self, link: ChipLink, is_up: bool) -> Iterator[Symptom]:
        if is_up:
            self.best.setdefault(link.component, 1)
        elif self.was_up(link):
            yield link.holds("link/down", "the link was up, and is now down")

    def returns(self, link: ChipLink, is_up: bool) -> Iterator[Symptom]:
        """Count flaps by the readings alone, for a port that keeps no count of them."""
        if self.was_up(link) and self._rise(link, "is up", is_up):
            yield link.occurred("link/flap", 1, "the link went down and came back")

    def flaps(self, link: ChipLink, statistics: LinkStatistics) -> Iterator[Symptom]:
        # The first time that a link comes up is no flap.
        if count := self._rise(link, "flaps", max(0, statistics.up_count - 1)):
            description = f"the link flapped: it has come up {statistics.up_count} times"
            yield link.occurred("link/flap", count, description)

    def errors(self, link: ChipLink, counters: Mapping[str, int]) -> Iterator[Symptom]:
        for code, names in _COUNTERS.items():
            rises = [(self._rise(link, n, counters[n]), n) for n in names if n in counters]
            count, name = max(rises, default=(0, ""))
            if count:
                yield link.occurred(code, count, f"{name} rose by {count}")

    def net_health(self, link: ChipLink, status: str) -> Iterator[Symptom]:
        """Judge the chip's probe of an address, which always fails if the site has set none."""
        if status == "Success":
            self.best[link.component] = 2
        elif self.best.get(link.component) == 2 and status != "Init":
            yield unreachable(link, status)

    def hccs(self, device: int, ports: Iterable[HccsPort]) -> Iterator[Symptom]:
        for number, lanes, crc_errors in ports:
            link = ChipLink(device, f"hccs{number}")
            most = self.best.get(link.component, 0)
            if lanes is not None and lanes > most:
                self.best[link.component] = lanes
            elif lanes is not None and lanes < most:
                code = "link/hccs-narrow" if lanes else "link/hccs-down"
                yield link.holds(code, f"{lanes} of its {most} lanes work")
            if crc_errors is not None and (count := self._rise(link, "crc", crc_errors)) and most:
                yield link.occurred("link/hccs-errors", count, f"CRC errors rose by {count}")

    def _rise(self, link: ChipLink, counter: str, value: int) -> int:
        """Return how far a counter has risen. One that has fallen was reset, or has wrapped."""
        before = self._counters.get((link, counter), value)
        self._counters[link, counter] = value
        return max(0, value - before)


def optics(link: ChipLink, troubles: list[str]) -> list[Symptom]:
    return [link.holds("link/optics", "; ".join(troubles))] if troubles else []


def unreachable(link: ChipLink, status: str) -> Symptom:
    return link.holds("link/unreachable", f"its network health is {status[:60]}")
