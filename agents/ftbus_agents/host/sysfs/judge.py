"""Compares readings of sysfs with what came before, and returns symptoms. It does no I/O.

Healthy hosts have uncabled ports, cards in narrow slots, and errors counted long ago. So a reading
means nothing by itself: only a change for the worse is a symptom. A *snapshot* is the exception.
It has no past, so it is compared with a host that has just booted with all its parts working.
"""

from collections.abc import Callable, Collection, Iterator, Mapping

from pydantic import BaseModel

from ftbus_agents.host.source import Symptom, SymptomKind
from ftbus_agents.host.sysfs.devices import PciFunction
from ftbus_agents.host.sysfs.files import ErrorCounter
from ftbus_agents.host.sysfs.ports import NetworkPort

# One of these errors is a fault, so their counts are kept while the agent is down. The others only
# matter as rates, and would cost a write at every reading.
_KEPT_COUNTERS = ("memory/uncorrected", "pcie/fatal")


class KnownPort(BaseModel):
    """A port that has been up."""

    device: str = ""
    speed: float = 0  # the best that it has had
    bonded: bool = False
    this_boot: bool = True


class KnownFunction(BaseModel):
    """A PCI function that has been present, with the best link that it has had."""

    model: str
    kind: str
    width: float = 0
    speed: float = 0
    this_boot: bool = True
    is_chip: bool = False  # the chips' driver has listed it in this boot


class Baseline(BaseModel):
    """Holds what the host has had, and so is expected to have. It outlives reboots."""

    ports: dict[str, KnownPort] = {}
    functions: dict[str, KnownFunction] = {}
    counters: dict[str, int] = {}

    def forget_boot(self) -> None:
        self.counters = {}
        for port in self.ports.values():
            port.this_boot = False
        for function in self.functions.values():
            function.this_boot = function.is_chip = False


class SysfsJudge:
    """Holds the baseline, and the last value of every counter."""

    def __init__(self, baseline: Baseline, snapshot: bool = False) -> None:
        self.baseline = baseline
        self._snapshot = snapshot
        self._last: dict[ErrorCounter, int] = {}
        self._before_drop: dict[ErrorCounter, int] = {}

    def forget(self, component: str) -> None:
        """Take a part as it is now for what it should be."""
        self.baseline.ports.pop(component, None)
        card = _card(component.removeprefix("pci/"))
        known = self.baseline.functions
        self.baseline.functions = {a: each for a, each in known.items() if _card(a) != card}

    def counters(self, values: Mapping[ErrorCounter, int]) -> Iterator[Symptom]:
        for counter, value in values.items():
            key = " ".join(counter)
            unseen = self.baseline.counters.get(key, 0 if self._snapshot else value)
            last, self._last[counter] = self._last.get(counter, unseen), value
            if counter.code in _KEPT_COUNTERS:
                self.baseline.counters[key] = value
            if value < last:
                self._before_drop[counter] = last
            elif value > last:
                # A counter may have started anew, or only have read 0 while its device was reset.
                before = self._before_drop.pop(counter, last)
                if rise := value - (before if value >= before else last):
                    seen = f"{counter.file} rose by {rise:,}, to {value:,}"
                    yield Symptom(counter.code, counter.component, SymptomKind.OCCURRED, seen, rise)

    def ports(
        self, ports: Mapping[str, NetworkPort], was_moved: Callable[[str], bool]
    ) -> Iterator[Symptom]:
        """`was_moved` says whether a port's device explains why the port is no longer listed."""
        known = self.baseline.ports
        for component, port in ports.items():
            yield from self._port(port, ports.get(port.bond))
            # What the log has said of this port is now judged here.
            yield Symptom("nic/link-lost", component, SymptomKind.ENDED)
        for component in known.keys() - ports.keys():
            if not known[component].device or was_moved(known[component].device):
                del known[component]
            else:
                code = "nic/member-down" if known[component].bonded else "nic/missing"
                yield _state(code, component, "the port is gone, and its device has no driver")

    def _port(self, port: NetworkPort, bond: NetworkPort | None) -> Iterator[Symptom]:
        known = self.baseline.ports.get(port.component)
        if port.state == "off":
            # Early in a boot, a port is off only because it has not been set up yet.
            if known and known.this_boot:
                del self.baseline.ports[port.component]
            for counter in port.counters:  # switching it off and on is no flap
                self._last.pop(counter, None)
            return
        if not self._snapshot:  # these are rates, and a snapshot has no span of time
            yield from self.counters(port.counters)
        if port.state == "up":
            best = max(known.speed if known else 0, port.speed or 0)
            known = KnownPort(device=port.device, speed=best, bonded=bool(port.bond))
            self.baseline.ports[port.component] = known
            if port.speed and port.speed < best:
                seen = f"it runs at {port.speed:g} Gb/s, and has run at {best:g}"
                yield _state("nic/slow", port.component, seen)
        elif known or (self._snapshot and (port.has_been_up or bond)):
            if port.awaits_manager:
                seen = "the link is up, but no subnet manager has activated it"
                yield _state("nic/link-down", port.component, seen, "infiniband/subnet-manager")
            elif bond is None:
                yield _state("nic/link-down", port.component, "the link was up, and is down")
            elif bond.state == "up":  # or else the bond's own fault says it all
                seen = f"the link is down, and {bond.component} runs without it"
                yield _state("nic/member-down", port.component, seen)

    def functions(
        self, functions: Mapping[str, PciFunction], chips: Collection[str], busy: Collection[str]
    ) -> Iterator[Symptom]:
        """`chips` are the addresses of the driver's chips, and `busy` those in a reset of ours."""
        yield from self._missing(functions)
        for address, function in functions.items():
            yield from self.counters(function.counters)
            if function.kind and address not in busy:
                yield from self._link(function, function.kind)
        for address in self.baseline.functions.keys() & chips:
            self.baseline.functions[address].is_chip = True

    def _missing(self, functions: Mapping[str, PciFunction]) -> Iterator[Symptom]:
        known = self.baseline.functions
        absent = [a for a in known if a not in functions or functions[a].model != known[a].model]
        arrived = [
            function.model
            for address, function in functions.items()
            if function.kind and (address not in known or address in absent)
        ]
        reported = set()
        for address in sorted(absent):
            was = known[address]
            if was.model in arrived:  # the buses have been numbered anew, or the card has moved
                arrived.remove(was.model)
                del known[address]
            elif address in functions:  # another card has taken its place
                del known[address]
            elif was.is_chip:
                continue  # whether that is a reset or a fault is for the chip's own codes to say
            elif _card(address) not in reported:  # one fault for all the functions of a card
                reported.add(_card(address))
                code = "device/missing/storage" if was.kind == "storage" else "device/missing"
                when = "" if was.this_boot else " since the last boot"
                seen = f"the {was.kind} device {was.model} is gone{when}"
                yield _state(code, f"pci/{address}", seen)

    def _link(self, function: PciFunction, kind: str) -> Iterator[Symptom]:
        first = KnownFunction(model=function.model, kind=kind)
        known = self.baseline.functions.setdefault(function.address, first)
        known.this_boot = True
        known.width = max(known.width, function.width or 0)
        known.speed = max(known.speed, function.speed or 0)
        width = self._expected(known.width, function.max_width)
        speed = self._expected(known.speed, function.max_speed)
        component = f"pci/{function.address}"
        if function.width and function.width < width:
            yield _state("pcie/narrow", component, f"it uses {function.width:g} of {width:g} lanes")
        # GPUs slow their links whenever they are idle, and nothing says that other chips do not.
        elif function.speed and function.speed < speed and kind not in ("GPU", "accelerator"):
            yield _state("pcie/slow", component, f"it runs at {function.speed:g} of {speed:g} GT/s")

    def _expected(self, best: float, limit: float | None) -> float:
        """The limit has the last word, since a BIOS's settings may lower it on purpose."""
        if limit is None:
            return best
        return limit if self._snapshot else min(best, limit)


def _card(address: str) -> str:
    return address.rpartition(".")[0]


def _state(code: str, component: str, seen: str, shared: str | None = None) -> Symptom:
    return Symptom(code, component, SymptomKind.HOLDS, seen, shared=shared)
