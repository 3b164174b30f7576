"""Parses and spells the fault codes of chips and switches, and names those with a meaning here.

The driver's worker imports this module, so it must stay light.
"""

import re
from typing import Literal

CARD_DROP = 0x40F84E00  # ftbus raises this itself for a chip that has dropped or gone missing
LINK_DOWN = 0x81078603
RESET_FINISHED = 0x8C2FA009
NOT_FAULTS = frozenset({0, RESET_FINISHED})
# An Ascend 950 raises the first code of each line, and the agent derives the other two.
UB_PORT_DOWN, UB_CHIP_CUT_OFF, UB_NODE_DEGRADED = 0x81B18603, 0x20001002, 0x20000002
UBOE_PORT_DOWN, UBOE_CUT_OFF, UBOE_DEGRADED = 0x81078607, 0x110001024, 0x110000002
DERIVED_CODES = frozenset({UB_CHIP_CUT_OFF, UB_NODE_DEGRADED, UBOE_CUT_OFF, UBOE_DEGRADED})
NETWORK_CODES = frozenset({LINK_DOWN, UBOE_PORT_DOWN, UBOE_CUT_OFF, UBOE_DEGRADED})

SWITCH_CODE_CHARS = 50

_HEX = re.compile(r"(?:0x)?([0-9a-f]+)", re.IGNORECASE)


def parse_code(text: str) -> int | None:
    """Parse a chip's code from hex digits, with or without 0x. Return None if it is not one."""
    digits = _HEX.fullmatch(text.strip())
    # MindCluster makes up codes of more than 32 bits, and holds them in an int64.
    return code if digits and (code := int(digits[1], 16)) < 2**63 else None


def format_code(code: int) -> str:
    return f"{code:08X}"


def is_card_drop(code: str) -> bool:
    """Say whether a code, as an event spells it, is that of a chip that has dropped."""
    return code == format_code(CARD_DROP)


def track_of(code: int) -> Literal["chip", "network"]:
    """Say whether a chip's code is about the chip itself or about its network port."""
    return "network" if code in NETWORK_CODES else "chip"


def parse_switch_code(text: str) -> str | None:
    """Return `[alarmId,faultId,peer,port]` as MindCluster spells it, or None for other text."""
    code = "".join(text.split()).lower()
    if len(code) > SWITCH_CODE_CHARS or code[:1] + code[-1:] != "[]" or code.count(",") != 3:
        return None
    return code.replace(",l2,", ",L2,")
