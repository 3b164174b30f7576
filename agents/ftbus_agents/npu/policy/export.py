"""Writes a policy out as Huawei's three files, which both ftbus and MindCluster read."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from ftbus.codes import NETWORK_CODES, format_code
from ftbus.errors import BusError, InvalidInput
from ftbus.events.catalog.npu import Level
from ftbus_agents.npu.policy import tables
from ftbus_agents.npu.policy.customization import BOOT_KEY, GRACE_TIMES
from ftbus_agents.npu.policy.load import CHIP_FILE, CUSTOMIZATION_FILE, SWITCH_FILE
from ftbus_agents.npu.policy.rules import Policy, Rule


def export_policy(policy: Policy, folder: Path) -> list[Path]:
    """Write the files and return their paths. No file that exists is overwritten."""
    documents = {
        folder / CHIP_FILE: _chip_table(policy),
        folder / CUSTOMIZATION_FILE: _customization(policy),
        folder / SWITCH_FILE: _lists(
            {code: grade.level for code, grade in policy.switch_codes.items()}, tables.SWITCH_LISTS
        ),
    }
    try:
        if taken := [path for path in documents if path.exists()]:
            raise InvalidInput(f"{taken[0]} exists; export to another folder")
        folder.mkdir(parents=True, exist_ok=True)
        for path, document in documents.items():
            path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise BusError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return list(documents)


def _chip_table(policy: Policy) -> dict[str, list[str]]:
    chip: dict[str, Level] = {}
    network: dict[str, Level] = {}
    for code, grade in policy.codes.items():
        (network if code in NETWORK_CODES else chip)[format_code(code)] = grade.level
    plain = {key: at for key, at in tables.CHIP_LISTS.items() if key not in tables.NETWORK_LISTS}
    return _lists(chip, plain) | _lists(network, tables.NETWORK_LISTS)


def _lists(levels: Mapping[str, Level], names: Mapping[str, Level]) -> dict[str, list[str]]:
    """Sort codes into named lists. Of two names for one level, the last is used."""
    name_of = {level: name for name, level in names.items()}
    lists: dict[str, list[str]] = {name: [] for name in names}
    for code, level in sorted(levels.items()):
        lists[name_of[level]].append(code)
    return lists


def _customization(policy: Policy) -> dict[str, object]:
    grace = {key: default for key, (_, _, default) in GRACE_TIMES.items()}
    grace[BOOT_KEY] = policy.boot_s
    frequency = [
        {"EventId": codes, "TimeWindow": rule.window_s, "Times": rule.times}
        | {"FaultHandling": rule.level}
        | ({"ReleaseTimeWindow": rule.release_s} if rule.release_s else {})
        for rule, codes in _by_rule(policy.frequency).items()
    ]
    duration = [
        {"EventId": codes, "FaultTimeout": rule.fault_s, "RecoverTimeout": rule.recover_s}
        | {"FaultHandling": rule.level}
        for rule, codes in _by_rule(policy.duration).items()
    ]
    return {"GraceTolerance": grace, "FaultFrequency": frequency, "FaultDuration": duration}


def _by_rule(rules: Mapping[int, Rule]) -> dict[Rule, list[str]]:
    grouped: dict[Rule, list[str]] = defaultdict(list)
    for code, rule in sorted(rules.items()):
        grouped[rule].append(format_code(code))
    return grouped
