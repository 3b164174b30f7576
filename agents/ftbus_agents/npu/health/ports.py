"""Derives the codes that say how serious a dead port of an Ascend 950 is.

The driver raises one code for any dead UB port and one for any dead UBoE port, and Huawei's table
lists both as harmless. Its device plugin adds a second code, by what else is down, and so does
this module. The policy then grades that code like any other.
"""

from collections.abc import Collection, Container

from ftbus import codes
from ftbus_agents.npu.health.chip import ChipHealth

# When a UB switch fails or returns, the chips report it one after another. Waiting this long keeps
# the first, or the last, from being taken for a chip with a dead port of its own.
SETTLE_S = 2.0

_DESCRIPTIONS = {
    codes.UB_CHIP_CUT_OFF: "a UB port of this chip is down (derived from 81B18603)",
    codes.UB_NODE_DEGRADED: "a UB port is down on every chip of the node (derived from 81B18603)",
    codes.UBOE_DEGRADED: "a bonded UBoE port is down (derived from 81078607)",
    codes.UBOE_CUT_OFF: "both bonded UBoE ports are down (derived from 81078607)",
}
_UB_CODES = frozenset({codes.UB_CHIP_CUT_OFF, codes.UB_NODE_DEGRADED})


class PortFaults:
    """Keeps a node's derived codes up to date. Its state is when each waiting chip has settled."""

    def __init__(self) -> None:
        self.settles_at: dict[int, float] = {}  # by device

    def update(
        self, chips: Collection[ChipHealth], unreadable: Container[int | None], now: float
    ) -> None:
        """Raise and clear the derived codes. Nothing changes on a chip whose state is not known."""
        waiting, self.settles_at = self.settles_at, {}
        all_answered = all(chip.read or chip.device in unreadable for chip in chips)
        # A reset takes down the far end of the chip's links too, which is no fault of those chips.
        can_judge_ub = all_answered and not any(chip.resetting for chip in chips)
        on_every_chip = _is_down_on_every_chip(chips, unreadable)
        for chip in chips:
            if not chip.is_confirmed(codes.UB_PORT_DOWN, codes.UBOE_PORT_DOWN):
                continue
            ub = chip.derived & _UB_CODES if chip.has(codes.UB_PORT_DOWN) else set()
            if chip.has(codes.UB_PORT_DOWN) and can_judge_ub:
                due = waiting.get(chip.device, now + SETTLE_S)
                if on_every_chip:
                    ub = {codes.UB_NODE_DEGRADED}
                elif now >= due or codes.UB_CHIP_CUT_OFF in ub:
                    ub = {codes.UB_CHIP_CUT_OFF}
                else:
                    self.settles_at[chip.device] = due
            chip.set_derived({code: _DESCRIPTIONS[code] for code in ub | _uboe_codes(chip)}, now)


def _is_down_on_every_chip(
    chips: Collection[ChipHealth], unreadable: Container[int | None]
) -> bool:
    """Say whether a UB port is down on all chips that can tell, as when their switch has failed.

    A chip that has dropped or cannot be read reports no port. Counting it as connected would make
    all the others look broken. But one chip alone cannot speak for a node of several.
    """
    answering = [
        chip for chip in chips if not (chip.has(codes.CARD_DROP) or chip.device in unreadable)
    ]
    are_enough = len(answering) > 1 or len(chips) == 1
    return are_enough and all(chip.has(codes.UB_PORT_DOWN) for chip in answering)


def _uboe_codes(chip: ChipHealth) -> set[int]:
    down = chip.bonded_ports_down
    if not chip.has(codes.UBOE_PORT_DOWN) or down == 0:
        return set()
    if down is None:  # the ports have not been counted, but the code says that one at least is down
        return chip.derived - _UB_CODES or {codes.UBOE_DEGRADED}
    return {codes.UBOE_DEGRADED if down == 1 else codes.UBOE_CUT_OFF}
