"""What a running bridge knows of itself."""

from dataclasses import dataclass

from ftbus.cli.serving import NO_BROKER


@dataclass(slots=True)
class BridgeState:
    """The bridge's connections and counters. Its parts update them, and metrics read them."""

    bus_connected: bool = False
    out_connected: bool = False
    in_connected: bool | None = None  # None while inbound is off
    conditions_retained: int = 0
    # Counts since the start.
    events_out: int = 0  # that the MQTT server has acknowledged
    gaps: int = 0
    alarms_in: int = 0  # that the bus has stored
    alarms_rejected: int = 0

    def why_not_ready(self) -> str | None:
        if not self.bus_connected:
            return NO_BROKER
        if not self.out_connected or self.in_connected is False:
            return "waiting for the MQTT server"
        return None
