"""What a running bridge knows of itself."""

from dataclasses import dataclass


@dataclass(slots=True)
class BridgeState:
    bus_connected: bool = False
    out_connected: bool = False
    in_connected: bool | None = None  # None while inbound is off
    conditions_retained: int = 0
    # Counts since the start.
    events_out: int = 0  # that the MQTT server has acknowledged
    gaps: int = 0
    alarms_in: int = 0  # that the bus has stored
    alarms_rejected: int = 0
