"""Works out the chips of a rank that has opened none yet, from what its bind request says.

A rank's logic ids are positions among the chips that it can open, which a container's /dev or a
device cgroup may narrow. The rank reports those chips itself. An older wrapper or guard does not,
nor does it say whether its user named its chips, so the agent finds out both through /proc.
"""

import logging
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ftbus.errors import InvalidInput
from ftbus.events.catalog.npu import Chip
from ftbus.wire.messages import BindRequest
from ftbus.workload.chips import GIVEN, device_files, is_explicit
from ftbus.workload.identity import Overrides, identify
from ftbus_agents.node.bindings import Bindings, ids_of
from ftbus_agents.node.holders import environment_of

log = logging.getLogger(__name__)

INSPECTION_S = 2.0  # a wrapper waits 5 s for its binding

_CGROUPS = Path("/sys/fs/cgroup")
# Waits until it has been moved into a cgroup, and then prints the files that it may write to.
_PROBE = 'read -r moved; for file; do if test -w "$file"; then echo "$file"; fi; done'


class ChipChoice(NamedTuple):
    """The chips to bind for now, and the words in which `ftbus run --explain` says why."""

    devices: tuple[int, ...]
    why: str
    doubt: str | None = None  # why the rank's variables could not be followed


def choose_chips(request: BindRequest, bindings: Bindings, chips: Sequence[Chip]) -> ChipChoice:
    """Return the chips that a rank names, else those assigned to it, else its logic ids' chips."""
    named = tuple(dict.fromkeys(request.devices or ()))
    if request.explicit:
        return ChipChoice(named, "they are given")
    visible = _narrowed_view(request.visible, chips)
    if named:
        slices = (chip.device for chip in chips if ids_of(chip).intersection(visible or ()))
        barred = set() if visible is None else set(named).difference(visible, slices)
        doubt = f"its variables name chip {min(barred)}, which it cannot open" if barred else None
        return ChipChoice(() if barred else named, "its variables name them", doubt)
    # A rank table or a scheduler knows better than the program's own numbering.
    assigned = [each for each in bindings if each.job == request.job and each.pid is None]
    own = {each.device for each in assigned if each.rank is not None and each.rank == request.rank}
    if own:
        return ChipChoice(tuple(sorted(own)), "a rank table or the scheduler assigns them")
    if not request.logic_ids:
        return ChipChoice((), "nothing names a chip")
    if visible is None:
        physical = {chip.logic_id: chip.device for chip in chips}
        why = "the node has them under those logic ids"
    else:
        physical = dict(enumerate(visible))
        why = f"it can open only chips {', '.join(map(str, visible))}, which are numbered from 0"
    found = tuple(dict.fromkeys(physical[each] for each in request.logic_ids if each in physical))
    beyond = set(request.logic_ids) - physical.keys() if chips else ()
    doubt = f"it has {len(physical)} chips, so no logic id {min(beyond)}" if beyond else None
    return ChipChoice(found, why, doubt)


def _narrowed_view(visible: Sequence[int] | None, chips: Sequence[Chip]) -> list[int] | None:
    """Return the chips that a process can open, or None if nothing shows that it lacks any."""
    if visible is None or (chips and {chip.device for chip in chips} <= set(visible)):
        return None
    # Simulated chips have no files in /dev, so there a process without any has all the chips.
    return sorted(set(visible)) if visible or device_files(Path("/dev")) else None


def inspect_older_rank(request: BindRequest, pid: int) -> BindRequest:
    """Return the request with the fields that its sender did not know. This can block.

    Whatever cannot be found out is left as that release had it: the chips stand as they are named.
    """
    request = replace(request, explicit=bool(request.devices))
    try:
        if request.devices and not _came_from_variables(request.devices, pid):
            return request
        request = replace(request, explicit=False)
        return replace(request, visible=_visible_to(pid))
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("cannot tell which chips process %d can open: %s", pid, error)
        return request


def _came_from_variables(devices: Sequence[int], pid: int) -> bool:
    """Whether these are just the chips that the process's variables hint at."""
    arguments = Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace").split("\0")
    flags = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if "run" in flags and any(each.partition("=")[0] == GIVEN for each in flags):
        return False
    variables = environment_of(pid)
    with suppress(InvalidInput, RecursionError):
        both = (identify(variables, Overrides(launcher=each), "job") for each in (False, True))
        return any(
            each.devices == tuple(devices) and not is_explicit(each.chip_sources) for each in both
        )
    return False


def _visible_to(pid: int) -> list[int]:
    """Return the chips that have a file in the process's /dev, and that its cgroups allow."""
    files = device_files(Path(f"/proc/{pid}/root/dev"))
    cgroups = _device_cgroups(str(pid)) - _device_cgroups("self") if files else set()
    if cgroups:
        try:
            files = {path: files[path] for path in _writable_within(cgroups, list(files))}
        except OSError as error:
            log.warning("cannot tell whether a cgroup hides chips from process %d: %s", pid, error)
    return sorted(set(files.values()))


def _device_cgroups(process: str) -> set[Path]:
    """Return the folders of the cgroups that can bar a process from a device, in v1 and in v2."""
    unified = _CGROUPS / "unified" if (_CGROUPS / "unified").is_dir() else _CGROUPS
    roots = {"devices": _CGROUPS / "devices", "": unified}
    lines = Path(f"/proc/{process}/cgroup").read_text(errors="surrogateescape").splitlines()
    places = (line.split(":", 2)[1:] for line in lines)
    return {roots[kind] / path.lstrip("/") for kind, path in places if kind in roots}


def _writable_within(cgroups: set[Path], files: list[Path]) -> list[Path]:
    """Ask the kernel, through a shell that joins the cgroups for a moment.

    Their rules cannot be read: v1 does not show what it denies, and v2's are a BPF program.
    """
    command, pipe = ["/bin/sh", "-c", _PROBE, "sh", *map(str, files)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env={}) as probe:
        try:
            for cgroup in cgroups:
                with (cgroup / "cgroup.procs").open("r+") as members:
                    members.write(str(probe.pid))
            printed, _ = probe.communicate("\n", INSPECTION_S)
        finally:
            probe.kill()
    if probe.returncode:
        raise OSError(f"the probe ended with status {probe.returncode}")
    return [Path(each) for each in printed.splitlines()]
