"""Asks the broker for its status, in the form that the console's commands show."""

import msgspec

import ftbus
from ftbus.client.bus import broker_status
from ftbus.wire.messages import LeaseStatus, SubscriberStatus
from ftbus_agents.control.election import ONLY_MARK, PAGES_MARK
from ftbus_agents.fleet.names import RESET_LEASE, SCHEDULER_LEASE

# What is lost without each controller, by the name of its lease.
CONTROLLERS = {RESET_LEASE: "no chip is reset", SCHEDULER_LEASE: "no job is moved"}


class BrokerStatus(msgspec.Struct):
    """What the broker says of itself, and who asked it at which address."""

    url: str
    user: str
    role: str
    first: int
    head: int
    store_bytes: int
    disk_full: bool
    clients: int
    subscribers: list[SubscriberStatus]
    leases: list[LeaseStatus]

    @property
    def blind_spot(self) -> str | None:
        """A warning that this user cannot see everything, or None if they can."""
        if self.role != "local" or self.user == "root":
            return None
        return (
            f"On a node socket, the user {self.user} sees neither other users' jobs nor their "
            "faults. For the whole fleet, ask as root, or give the broker's --url."
        )

    def controllers(self) -> dict[str, str | None]:
        """Return who holds each controller's lease. A lease in another scope does not count."""
        held = {each.name: each.holder for each in self.leases if each.scope == "controller"}
        return {name: held.get(name) for name in CONTROLLERS}

    def acting(self) -> list[str]:
        """Return the controllers that run with --act, by the leases of `control/election.py`."""
        leases = [each.name for each in self.leases if each.scope == "controller"]
        return [
            name
            for name, holder in self.controllers().items()
            if holder and any(lease.startswith(f"{name}/act/") for lease in leases)
        ]

    def scopes(self) -> dict[str, str | None]:
        """Return the --only of each controller, or None for one that has none or does not act."""
        return {name: self._mark(name, ONLY_MARK) for name in CONTROLLERS}

    def mode(self, controller: str) -> str:
        """Say what a controller does, as in "acts only on rack=r1"."""
        if not self.controllers()[controller]:
            return "DOWN"
        if controller in self.acting():
            return f"acts only on {only}" if (only := self.scopes()[controller]) else "acts"
        return "observes" if self._mark(controller, PAGES_MARK) is None else "observes and pages"

    def _mark(self, controller: str, mark: str) -> str | None:
        """Return what follows the mark in the name of a lease that the controller holds."""
        prefix = f"{controller}/{mark}"
        names = (each.name for each in self.leases if each.scope == "controller")
        return next((each.removeprefix(prefix) for each in names if each.startswith(prefix)), None)


async def ask_broker(bus: ftbus.Bus) -> BrokerStatus:
    status, welcome = await broker_status(bus)
    asker = {"url": bus.url, "user": welcome.user, "role": welcome.role}
    return msgspec.convert(msgspec.structs.asdict(status) | asker, BrokerStatus)
