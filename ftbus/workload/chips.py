"""What a process can tell of its own chips: from its flags, its variables and its device files.

Only `--device` and FTBUS_DEVICES are certain. The rest is a hint, which the agent uses until the
driver says which chips the process has opened.
"""

import os
import re
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ftbus.errors import InvalidInput

GIVEN = "--device"
UNTIL_OPENED = "cannot tell the chip until it is opened"
_OURS = "FTBUS_DEVICES"
_MOUNTED, _CHOSEN = "ASCEND_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
_ITEM = re.compile(
    r"""(?P<first>[0-9]{1,4})(?:-(?P<last>[0-9]{1,4}))?           # 3, or 3-5
    | (?:Ascend\w+|npu)-(?P<named>[0-9]{1,4})(?:-[0-9]+)?         # Ascend910-3, or its share -3-12
    | Ascend\w+-[\w.]+-[0-9]+-(?P<sliced>[0-9]{1,4})              # the vNPU Ascend910-2c-100-3
    """,
    re.VERBOSE,
)
_MOST_CHIPS = 256  # a bind request holds no more
_DEVICE_FILE = re.compile(r"davinci([0-9]{1,4})")
_DRIVER_MAJOR = re.compile(r"^ *([0-9]+) devdrv-cdev$", re.MULTILINE)


class ChipHint(NamedTuple):
    """The chips that a process's flags or variables name, and which of those name them."""

    devices: tuple[int, ...] = ()  # physical ids
    logic_ids: tuple[int, ...] = ()  # in their place: positions among the chips that it can open
    sources: tuple[str, ...] = ()
    doubt: str | None = None  # why the variables name no chip


def is_explicit(sources: Sequence[str]) -> bool:
    """Whether the user has named the chips, so that they stand whatever the driver says."""
    return GIVEN in sources or _OURS in sources


def read_hint(
    variables: Mapping[str, str],
    given: Sequence[int],
    above: tuple[int, ...],
    *,
    launcher: bool,
    alone: bool,
    local_rank: str,
) -> ChipHint:
    """Read a process's chips. A bad `given` or FTBUS_DEVICES raises InvalidInput.

    `above` are the chips of a wrapped launcher above it, `alone` says that it is its node's only
    rank, and `local_rank` is the variable in which its launcher numbers the ranks of a node.
    """
    if not all(type(each) is int and 0 <= each < 2**31 for each in given):
        raise InvalidInput(f"a device is a physical id, from 0, not {list(given)}")
    if given:
        return ChipHint(tuple(dict.fromkeys(given)), sources=(GIVEN,))
    if ours := _chip_list(variables, _OURS):
        return ChipHint(ours, sources=(_OURS,))
    try:
        listed = _listed_chips(variables, above)
        return listed if launcher else _own_chips(listed, variables, alone, local_rank)
    except InvalidInput as error:
        return ChipHint(doubt=f"{UNTIL_OPENED}: {error}")


def _chip_list(variables: Mapping[str, str], name: str) -> tuple[int, ...]:
    chips: dict[int, None] = {}
    for item in variables[name].split(",") if name in variables else ():
        match = _ITEM.fullmatch(item.strip())
        if not match or (match["last"] and int(match["last"]) < int(match["first"])):
            raise InvalidInput(f"{name} is not a list of chips: {variables[name]!r}")
        first = int(match["first"] or match["named"] or match["sliced"])
        chips |= dict.fromkeys(range(first, int(match["last"] or first) + 1))
        if len(chips) > _MOST_CHIPS:
            raise InvalidInput(f"{name} lists more than {_MOST_CHIPS} chips")
    return tuple(chips)


def _listed_chips(variables: Mapping[str, str], above: tuple[int, ...]) -> ChipHint:
    """Return the chips behind the program's device numbers 0, 1, 2 and so on."""
    # A container numbers the chips that it was given from 0, in the order of their ids.
    mounted = tuple(sorted(_chip_list(variables, _MOUNTED)))
    chosen = _chip_list(variables, _CHOSEN)
    if mounted and chosen:
        if max(chosen) >= len(mounted):
            raise InvalidInput(f"{_CHOSEN} goes beyond {_MOUNTED}")
        return ChipHint(tuple(mounted[index] for index in chosen), sources=(_MOUNTED, _CHOSEN))
    if chosen:
        return ChipHint(logic_ids=chosen, sources=(_CHOSEN,))
    if mounted:
        return ChipHint(mounted, sources=(_MOUNTED,))
    return ChipHint(above, sources=("the wrapper above",)) if above else ChipHint()


def _own_chips(
    listed: ChipHint, variables: Mapping[str, str], alone: bool, local_rank: str
) -> ChipHint:
    """Return those of the listed chips that this rank uses."""
    count = len(listed.devices or listed.logic_ids)
    # With no list, a local rank does not show that the program uses a chip at all.
    names = ["ASCEND_DEVICE_ID", "DEVICE_ID"] + ([local_rank] if count and not alone else [])
    name = next((each for each in names if re.fullmatch("[0-9]{1,9}", variables.get(each, ""))), "")
    if count == 1 or (not name and (alone or not count)):
        return listed
    if not count:
        return ChipHint(logic_ids=(int(variables[name]),), sources=(name,))
    if not name or (index := int(variables[name])) >= count:
        raise InvalidInput(f"{count} are visible, and nothing says which is this rank's")
    own = slice(index, index + 1)
    return ChipHint(listed.devices[own], listed.logic_ids[own], (*listed.sources, name))


def device_files(folder: Path) -> dict[Path, int]:
    """Return the chips' device files in a /dev, each with its physical id. Raises OSError.

    The driver goes by a file's minor number, since a container can be given a chip under any name.
    """
    listed = os.listdir(folder)  # noqa: PTH208 (making a Path of each would take most of the time)
    names = [name for name in map(_DEVICE_FILE.fullmatch, listed) if name]
    drivers = Path("/proc/devices").read_text() if names else ""
    majors = [int(each) for each in _DRIVER_MAJOR.findall(drivers)]
    found = {}
    for name in names:
        status = (path := folder / name[0]).lstat()
        real = stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) in majors
        found[path] = os.minor(status.st_rdev) if real else int(name[1])
    return found


def visible_devices() -> list[int] | None:
    """Return the chips that this process may open, or None if it cannot read /dev.

    The driver numbers exactly these from 0, in this order (uda_access.c in hicann/driver). `access`
    obeys a device cgroup as `open` does, and unlike `open` it claims no chip for a container.
    """
    try:
        files = device_files(Path("/dev"))
    except OSError:
        return None
    return sorted({files[each] for each in files if os.access(each, os.W_OK)})
