"""Finds a site's policy files, and lays them over the built-in policy."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ftbus.errors import InvalidInput
from ftbus.textfile import read_json
from ftbus_agents.npu.jsonvalues import fields_of
from ftbus_agents.npu.policy import tables
from ftbus_agents.npu.policy.builtin import builtin_policy
from ftbus_agents.npu.policy.customization import SECTIONS, read_customization
from ftbus_agents.npu.policy.document import PolicyFile, PolicyFinding, nearest
from ftbus_agents.npu.policy.overlay import read_overlay
from ftbus_agents.npu.policy.rules import Policy

CHIP_FILE = "faultCode.json"
CUSTOMIZATION_FILE = "faultCustomization.json"
SWITCH_FILE = "SwitchFaultCode.json"
FILE_NAMES = (CHIP_FILE, CUSTOMIZATION_FILE, SWITCH_FILE)
OVERLAY_FILE = "overlay.toml"

_ALL_NAMES = (*FILE_NAMES, OVERLAY_FILE)
_USUAL_NAMES = {name.lower(): name for name in _ALL_NAMES}
# The keys that only one of the three files has, by which a file with another name is recognised.
_UNIQUE_KEYS = {
    CHIP_FILE: tables.CHIP_LISTS.keys() - tables.SWITCH_LISTS.keys(),
    CUSTOMIZATION_FILE: set(SECTIONS),
    SWITCH_FILE: tables.SWITCH_LISTS.keys() - tables.CHIP_LISTS.keys(),
}


@dataclass(frozen=True, slots=True)
class CheckedPolicy:
    """Holds a loaded policy, the files that it came from, and what is odd in them."""

    policy: Policy
    files: dict[str, Path]  # by their usual names; the built-in policy stands in for the others
    findings: tuple[PolicyFinding, ...]
    losses: tuple[str, ...]  # says for each file what of the built-in policy it leaves out


def load_policy(path: Path | None) -> Policy:
    """Load the policy in a folder or a single file, or the built-in one for None.

    Raises InvalidInput if there is no policy there, or if a file is broken or ambiguous.
    """
    return builtin_policy() if path is None else check_policy(path).policy


def check_policy(path: Path) -> CheckedPolicy:
    """Load a policy as `load_policy` does, and also return what was odd or skipped in it."""
    files, findings = _files_in(path) if path.is_dir() else ({_kind_of(path): path}, [])
    policy = builtin_policy()
    for name in filter(files.__contains__, _ALL_NAMES):
        document = PolicyFile(files[name])
        policy = _apply(policy, name, document)
        findings += document.findings
    return CheckedPolicy(policy, files, tuple(findings), tuple(_losses(policy, files)))


def _losses(policy: Policy, files: dict[str, Path]) -> Iterator[str]:
    """Warn of a file that was perhaps meant to change a few codes, and drops all the others."""
    builtin = builtin_policy()
    parts: list[tuple[str, str, Collection[object], Collection[object]]] = [
        (CHIP_FILE, "codes", builtin.codes, policy.codes),
        (CUSTOMIZATION_FILE, "frequency rules", builtin.frequency, policy.frequency),
        (CUSTOMIZATION_FILE, "duration rules", builtin.duration, policy.duration),
        (SWITCH_FILE, "switch codes", builtin.switch_codes, policy.switch_codes),
    ]
    for name, what, before, after in parts:
        if name in files and (lost := len(set(before) - set(after))):
            yield (
                f"{files[name]} drops {lost} of the {len(before)} built-in {what}, since it "
                f"replaces them all. `ftbus policy diff` lists them; to change only a few, use "
                f"{OVERLAY_FILE}"
            )


def _apply(policy: Policy, name: str, document: PolicyFile) -> Policy:
    """Return the policy with one file applied. Each of Huawei's replaces the whole of its part."""
    if name == OVERLAY_FILE:
        return read_overlay(document, policy)
    content = read_json(document.path)
    if name == CHIP_FILE:
        return replace(policy, codes=tables.read_chip_table(document, content))
    if name == SWITCH_FILE:
        return replace(policy, switch_codes=tables.read_switch_table(document, content))
    return read_customization(document, content, policy)


def _files_in(folder: Path) -> tuple[dict[str, Path], list[PolicyFinding]]:
    """Return a folder's policy files by their usual names, and findings about near-miss names."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InvalidInput(f"cannot read {folder}: {error.strerror}") from None
    files: dict[str, Path] = {}
    for path in paths:
        name = _USUAL_NAMES.get(path.name.lower())
        if name and files.setdefault(name, path) != path:
            raise InvalidInput(f"{folder} has both {files[name].name} and {path.name}; keep one")
    absent = [name for name in _ALL_NAMES if name not in files]
    misnamed = [
        PolicyFinding(str(path), "file name", f"not read (did you mean {meant}?)", skipped=True)
        for path in paths
        if path not in files.values()
        and path.name.lower().endswith((".json", ".json.txt", ".toml", ".toml.txt"))
        and (meant := nearest(path.name, _ALL_NAMES)) in absent
    ]
    if not files:
        near = "".join(f"; {each.file}: {each.message}" for each in misnamed[:1])
        raise InvalidInput(f"{folder} has none of {', '.join(_ALL_NAMES)}{near}")
    return files, misnamed


def _kind_of(file: Path) -> str:
    """Tell which of the files a lone file is, by its name or else by its keys."""
    if name := _USUAL_NAMES.get(file.name.lower()):
        return name
    if file.suffix.lower() == ".toml":
        return OVERLAY_FILE
    given = fields_of(read_json(file), f"{file}, top level")
    kinds = [name for name, keys in _UNIQUE_KEYS.items() if any(k.lower() in given for k in keys)]
    if len(kinds) != 1:
        raise InvalidInput(
            f"{file}: cannot tell which policy file this is; name it one of {', '.join(FILE_NAMES)}"
        )
    return kinds[0]
