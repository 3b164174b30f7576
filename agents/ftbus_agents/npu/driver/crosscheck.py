"""Polls and callbacks, each checked against the other. Pure."""

from ftbus_agents.npu.observations import Alarm, Assertion, Reading

CALLBACK_GRACE_S = 1.0  # a poll can overtake a callback that is on its way


class CrossCheck:
    def __init__(self) -> None:
        self._polled: int | None = None
        self._during_poll: dict[int, Alarm] = {}
        self._quiet_since: dict[int, set[int]] = {}  # the last codes of chips with no alarm since
        self._untold: tuple[float, int] | None = None

    def begin_poll(self, device: int) -> None:
        self._polled, self._during_poll = device, {}

    def heard(self, alarm: Alarm) -> None:
        # One lost callback is no dead source, and some listed codes never have a callback.
        self._untold = None
        self._quiet_since.pop(alarm.device, None)
        if alarm.device == self._polled and alarm.assertion is not Assertion.ONCE:
            self._during_poll[alarm.code] = alarm

    def end_poll(self, polled: Reading, now: float) -> Reading:
        """The reading, brought up to date with the alarms that came while it was taken."""
        health, codes = polled.health, dict(polled.codes)
        for code, alarm in self._during_poll.items():
            if alarm.assertion is Assertion.OCCUR:
                codes.setdefault(code, alarm.description)
                health = max(health, alarm.severity)
            elif codes.pop(code, None) is not None and not codes:
                health = 0
        self._polled, self._during_poll = None, {}
        if self._quiet_since.get(polled.device, set(codes)) != set(codes):
            self._untold = self._untold or (now, polled.device)
        self._quiet_since[polled.device] = set(codes)
        return Reading(polled.device, health, codes)

    def forget(self, device: int) -> None:
        """The chip was reset, dropped or swapped: its codes may rightly change in silence."""
        self._quiet_since.pop(device, None)

    def restart(self) -> None:
        """A new subscription owes nothing for the past."""
        self._quiet_since.clear()
        self._untold = None

    def silently_changed(self, now: float) -> int | None:
        """A chip whose codes changed, with no callback about it before, and none at all since."""
        if self._untold and now - self._untold[0] >= CALLBACK_GRACE_S:
            return self._untold[1]
        return None
