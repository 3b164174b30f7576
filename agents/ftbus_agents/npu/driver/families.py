"""Knows the families of chip: how to tell them apart, what resets together, and vNPU names.

The facts follow Huawei's DCMI manual and MindCluster's device plugin.
"""

import re
from collections.abc import Mapping

from ftbus_agents.npu.driver.interface import ChipAddress, ChipInfo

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
    """Return the chip's family, or None if it is not supported.

    An A3 gives its model as a plain 910, so only its board id tells it apart.
    """
    if board_id in _A3_BOARDS:
        return "910A3"
    return next((family for pattern, family in _NAMES if re.match(pattern, model)), None)


def reset_group(chip: ChipAddress, chips: Mapping[ChipAddress, ChipInfo]) -> list[ChipAddress]:
    """Return the chips that a reset of this one takes down. In doubt, return the larger group."""
    info = chips[chip]
    match info["family"]:
        case "910" if len(chips) % _RING_SIZE:  # a lost chip has shifted the logic ids
            return list(chips)
        case "910":
            ring = chip.logic_id // _RING_SIZE
            return [other for other in chips if other.logic_id // _RING_SIZE == ring]
        case "910B" if info.get("board_id") not in _BOARDS_WITHOUT_HCCS:
            return list(chips)
        case "910A3":
            cards = _linked_cards(chip.card, chips)
            return [other for other in chips if cards is None or other.card in cards]
        case "310P":  # of these, only an Atlas 300I Duo has two chips on a card
            return [other for other in chips if other.card == chip.card]
    return [chip]


def _linked_cards(card: int, chips: Mapping[ChipAddress, ChipInfo]) -> set[int | None] | None:
    """Return an A3 card and its partner card, or None if no chip has said which that is."""
    for chip, info in chips.items():
        if "partner_card" in info and card in (pair := {chip.card, info["partner_card"]}):
            return pair
    return None


def vnpu_resource(family: str, template: str) -> str:
    """Return Huawei's resource name for a vNPU template.

    For example, vir10_3c_16g_nm on a 910B is Ascend910-10c.3cpu.16g.ndvpp.
    """
    chip = "Ascend910" if family.startswith("910") else f"Ascend{family}"
    if not (parts := _TEMPLATE.fullmatch(template)):
        return f"{chip}-{template}"
    cores, cpus, memory, media = parts.groups()
    sizes = (f"{int(cores)}c", cpus and f"{cpus}cpu", memory, _MEDIA.get(media, media))
    return f"{chip}-{'.'.join(filter(None, sizes))}"
