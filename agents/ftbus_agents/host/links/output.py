"""Parses what hccn_tool prints. Any value may be missing, "NA" or "not supported".

The forms are those that MindCluster's exporter and fault diagnosis read (Ascend/mind-cluster).
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_NUMBER = re.compile(r"-?\d{1,20}(?:\.\d{1,20})?(?![\dx])")
# A lane with no light at all is not in use: if it were, the link would be down.
_DARK = {"mW": 0.001, "dBm": -30.0}
# Each measurement's name, and the name that its thresholds have.
_MEASURED = re.compile(r"(?P<side>[TR]x) Power\d+|Vcc|temperature")
_FLAGS = ("Tx Los Flag", "Rx Los Flag", "Tx LoL Flag", "Rx LoL Flag")


class LinkStatistics(NamedTuple):
    """What `-link_stat` says."""

    up_count: int  # since the chip's boot
    is_up: bool | None  # by the newest record, if there is one


class _Measurement(NamedTuple):
    name: str
    value: float | None
    low: float | None
    high: float | None
    unit: str

    def trouble(self) -> str | None:
        name, value, low, high, unit = self
        if value is None or low is None or high is None or low >= high:
            return None  # a copper cable has no thresholds, or zeros
        if low <= value <= high or (unit in _DARK and value <= _DARK[unit]):
            return None
        bound = f"least {low:g}" if value < low else f"most {high:g}"
        return f"{name} is {f'{value:g} {unit}'.strip()} ({bound})"


def fields(output: str) -> dict[str, str]:
    """Return the lines of the form `name : value`, less a prefix such as [devid 0]."""
    lines = (line.partition(":") for line in output.splitlines())
    return {name.rpartition("]")[2].strip(): value.strip() for name, colon, value in lines if colon}


def parse_link(output: str) -> bool | None:
    return {"UP": True, "DOWN": False}.get(fields(output).get("link status", ""))


def parse_link_statistics(output: str) -> LinkStatistics | None:
    if (count := _number(fields(output).get("link up count"))) is None:
        return None
    newest = re.search(r"LINK (UP|DOWN)", output)
    return LinkStatistics(int(count), newest[1] == "UP" if newest else None)


def parse_counters(output: str) -> dict[str, int]:
    return {name: int(n) for name, n in fields(output).items() if re.fullmatch("[0-9]{1,20}", n)}


def parse_net_health(output: str) -> str | None:
    return fields(output).get("net health status")


def optics_trouble(output: str) -> list[str]:
    """Return each measurement of an optical module that is outside the module's own thresholds."""
    values = fields(output)
    measurements = (*_from_list(values), *_from_table(output))
    found = [trouble for each in measurements if (trouble := each.trouble())]
    # The flags are latched, and are set for unused lanes too, so alone they prove nothing.
    raised = [f for f in _FLAGS if re.fullmatch("0x0*[1-9a-f][0-9a-f]*", values.get(f, ""), re.I)]
    return found + [f"{flag} is {values[flag]}" for flag in raised] if found else []


def _from_list(values: dict[str, str]) -> Iterator[_Measurement]:
    for name, value in values.items():
        if measured := _MEASURED.fullmatch(name):
            limit = f"{measured['side']}Power" if measured["side"] else name[:4].capitalize()
            low, high = (_number(values.get(f"{limit} {end} Thres")) for end in ("Low", "High"))
            yield _Measurement(name, _number(value), low, high, value.partition(" ")[2].strip())


def _from_table(output: str) -> Iterator[_Measurement]:
    """Read an Ascend 950's table, in which each row has its own thresholds."""
    header: list[str] = []
    for line in output.splitlines():
        cells = [cell.strip() for cell in line.split("|")]
        if "Items" in cells:
            header = cells
        row = dict(zip(header, cells, strict=False))
        name, _, unit = row.get("Items", "").rstrip(")").partition("(")
        if name.startswith(("TxPower", "RxPower", "Temp", "Volt")):
            value, low, high = (_number(row.get(key)) for key in ("Value", "LowAlarm", "HighAlarm"))
            yield _Measurement(name.strip(), value, low, high, unit)


def _number(text: str | None) -> float | None:
    found = _NUMBER.match(text or "")
    return float(found[0]) if found else None
