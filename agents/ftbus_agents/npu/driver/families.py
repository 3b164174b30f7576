"""Facts about the kinds of chip: how to tell them apart, what resets together, what vNPUs are
called. They follow Huawei's DCMI manual and MindCluster's device plugin."""

import re
from collections.abc import Mapping

from ftbus_agents.npu.driver.interface import Facts, Slot

FAMILIES = ("910", "910B", "910A3", "310", "310P")

_A3_BOARDS = {0xB0, 0xB1, 0xB2, 0xB3, 0xB4, 0x81, 0x83, 0xD1, 0xD3}
_BOARDS_WITHOUT_HCCS = {0x28, 0x29, 0x33, 0x3C}
_RING_SIZE = 4
# The first match wins. A bare "910B", with no digit, is a first-generation 910.
_NAMES = (
    (r"310P|I2", "310P"),
    (r".*310B", None),
    (r".*310", "310"),
    (r"910B\d|A2G\d", "910B"),
    (r"910", "910"),
)
_TEMPLATE = re.compile(r"vir(\d+)(?:_(\d+)c)?(?:_(\d+g))?(?:_(n?m|n?dvpp))?")
_MEDIA = {"m": "dvpp", "nm": "ndvpp"}


def family_of(model: str, board_id: int | None) -> str | None:
    """One of FAMILIES, or None. An A3 calls itself a plain 910, so its board decides."""
    if board_id in _A3_BOARDS:
        return "910A3"
    return next((family for pattern, family in _NAMES if re.match(pattern, model)), None)


def reset_group(slot: Slot, chips: Mapping[Slot, Facts]) -> list[Slot]:
    """The chips that go down with this one. In doubt, the larger group."""
    facts = chips[slot]
    match facts["family"]:
        case "910" if len(chips) % _RING_SIZE:  # a chip is lost, and logic ids close the gap
            return list(chips)
        case "910":
            ring = slot.logic_id // _RING_SIZE
            return [other for other in chips if other.logic_id // _RING_SIZE == ring]
        case "910B" if facts.get("board_id") not in _BOARDS_WITHOUT_HCCS:
            return list(chips)
        case "910A3":
            cards = _linked_cards(slot.card, chips)
            return [other for other in chips if cards is None or other.card in cards]
        case "310P":  # of these, only an Atlas 300I Duo has two chips on a card
            return [other for other in chips if other.card == slot.card]
    return [slot]


def _linked_cards(card: int, chips: Mapping[Slot, Facts]) -> set[int | None] | None:
    for slot, facts in chips.items():
        if "partner_card" in facts and card in (pair := {slot.card, facts["partner_card"]}):
            return pair
    return None


def vnpu_resource(family: str, template: str) -> str:
    """Huawei's resource name: vir10_3c_16g_nm on a 910B is Ascend910-10c.3cpu.16g.ndvpp."""
    chip = "Ascend910" if family.startswith("910") else f"Ascend{family}"
    if not (parts := _TEMPLATE.fullmatch(template)):
        return f"{chip}-{template}"
    cores, cpus, memory, media = parts.groups()
    sizes = (f"{int(cores)}c", cpus and f"{cpus}cpu", memory, _MEDIA.get(media, media))
    return f"{chip}-{'.'.join(filter(None, sizes))}"
