"""Knows the families of chip: how to tell them apart, what resets together, and vNPU names.

The facts follow Huawei's DCMI manual and MindCluster's device plugin.
"""

import re
from collections.abc import Mapping

from ftbus_agents.npu.driver.interface import ChipAddress, ChipInfo

FAMILIES = ("910", "910B", "910A3", "950", "310", "310B", "310P")

_A3_BOARDS = {0xB0, 0xB1, 0xB2, 0xB3, 0xB4, 0x81, 0x83, 0xD1, 0xD3}
_910B_CARDS = {0x10, 0x11, 0x12, 0x13, 0x28, 0x29}  # the Atlas 300T A2 and 300I A2
BOARDS_WITHOUT_HCCS = _910B_CARDS | {0x33, 0x37, 0x3C}  # and some Atlas 800I A2 servers
_310B_MODULES = {*range(0x64, 0xA1), *range(0xC8, 0x12D)}  # those that hang on a host's PCIe bus
_310P_SYSTEMS_ON_CHIP = {0x191, 0x1C2, 0x1C7, 0x1DB}
_RING_SIZE = 4
# The first match wins. A bare "910B", with no digit, is a first-generation 910.
_NAMES = (
    (r"310P|I2", "310P"),
    (r".*310B", "310B"),
    (r".*310", "310"),
    (r"910B\d|A2G\d", "910B"),
    (r"910", "910"),
    (r"(Ascend)?950", "950"),
)
_TEMPLATE = re.compile(r"vir(\d+)(?:_(\d+)c)?(?:_(\d+g))?(?:_(n?m|n?dvpp))?")
_MEDIA = {"m": "dvpp", "nm": "ndvpp"}


def family_of(model: str, board_id: int | None) -> str | None:
    """Return the chip's family, or None if it is not supported.

    An A3 gives its model as a plain 910, so only its board id tells it apart. Other generations
    number their boards afresh, and some 310B modules have the ids of A3 boards.
    """
    named = next((family for pattern, family in _NAMES if re.match(pattern, model)), None)
    return "910A3" if board_id in _A3_BOARDS and named in (None, "910", "910B") else named


def is_910b_card(family: str, board_id: int | None) -> bool:
    return family == "910B" and board_id in _910B_CARDS


def is_system_on_chip(family: str, board_id: int | None) -> bool:
    """Say whether the chip itself runs the operating system, as in an Atlas 500 A2."""
    if family == "310B":
        return board_id is not None and board_id not in _310B_MODULES
    return family == "310P" and board_id in _310P_SYSTEMS_ON_CHIP


def reset_group(chip: ChipAddress, chips: Mapping[ChipAddress, ChipInfo]) -> list[ChipAddress]:
    """Return the chips that a reset of this one takes down. In doubt, return the larger group."""
    info = chips[chip]
    match info["family"]:
        case "910" if len(chips) % _RING_SIZE:  # a lost chip has shifted the logic ids
            return list(chips)
        case "910":
            ring = chip.logic_id // _RING_SIZE
            return [other for other in chips if other.logic_id // _RING_SIZE == ring]
        case "910B" if info.get("board_id") not in BOARDS_WITHOUT_HCCS:
            return list(chips)
        case "910B" if any(other.get("has_hccs") for other in chips.values()):
            return list(chips)  # libdcmi goes by the links, whatever the board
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
