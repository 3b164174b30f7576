"""What both controllers must agree on about a fault. No I/O."""

from ftbus import catalog

_CARD_DROP = "40F84E00"


def job_can_cause(fault: catalog.npu.Fault) -> bool:
    """No job pulls a card off the bus, or takes a link or a switch down."""
    return fault.track == "chip" and fault.code != _CARD_DROP
