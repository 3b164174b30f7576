"""A fault-tolerance event bus for Ascend NPU clusters.

The names in `__all__` are the public API, with those of `ftbus.testing` and
`ftbus_agents.scheduler`. Every other module is internal.

The subpackages are layers, listed here from the bottom. None imports from a layer above it.

    events            the event, filters, and the catalog of built-in events
    wire, health      the protocol's messages and sockets; the model of a problem
    incidents         how events group into incidents, and what each has cost
    broker, client    the two ends of the protocol
    workload, libftb  what runs in or around a rank, in Python and in C
    cli, testing      the `ftbus` command; a private bus for tests

The modules beside this file serve several layers:

    errors, limits, arguments    what is refused, and how a caller's arguments are checked
    access                       who may publish, change and read what
    database, watermark, locks   a daemon's files
    textfile, hostlist           reading input
    launches, launcher_names     the launches of one job, and the programs that start them
    attempts, exits, codes       the names of attempts, ranks' exit statuses, and chips' fault codes
    backoff, gauges, linux       retries, metrics, and the system calls that `os` lacks
"""

from typing import TYPE_CHECKING

from ftbus.errors import (
    BatchFailed,
    BusError,
    Conflict,
    EventsMissed,
    InvalidInput,
    LeaseLost,
    NotPermitted,
    OutcomeUnknown,
    Rejected,
    StoreFull,
    Unreachable,
)

if TYPE_CHECKING:
    from ftbus.client.blocking import BlockingBus, connect_blocking
    from ftbus.client.bus import Bus, connect
    from ftbus.client.declared import DeclaredEvents
    from ftbus.client.lease import Lease
    from ftbus.client.packed import PackedEvent, PackedWatch
    from ftbus.client.subscription import Subscription
    from ftbus.client.watch import Change, Watch
    from ftbus.events import catalog
    from ftbus.events.event import ConditionKey, Draft, Event, Severity
    from ftbus.events.filters import quote
    from ftbus.workload.guarding import Job, guard

__all__ = [
    "BatchFailed",
    "BlockingBus",
    "Bus",
    "BusError",
    "Change",
    "ConditionKey",
    "Conflict",
    "DeclaredEvents",
    "Draft",
    "Event",
    "EventsMissed",
    "InvalidInput",
    "Job",
    "Lease",
    "LeaseLost",
    "NotPermitted",
    "OutcomeUnknown",
    "PackedEvent",
    "PackedWatch",
    "Rejected",
    "Severity",
    "StoreFull",
    "Subscription",
    "Unreachable",
    "Watch",
    "catalog",
    "connect",
    "connect_blocking",
    "guard",
    "quote",
]

# These are imported on first use, so that the driver's worker and `ftbus --help` do not pay for
# importing pydantic.
_LAZY_NAMES = {
    "ftbus.client.blocking": ("BlockingBus", "connect_blocking"),
    "ftbus.client.bus": ("Bus", "connect"),
    "ftbus.client.declared": ("DeclaredEvents",),
    "ftbus.client.lease": ("Lease",),
    "ftbus.client.packed": ("PackedEvent", "PackedWatch"),
    "ftbus.client.subscription": ("Subscription",),
    "ftbus.client.watch": ("Change", "Watch"),
    "ftbus.events": ("catalog",),
    "ftbus.events.event": ("ConditionKey", "Draft", "Event", "Severity"),
    "ftbus.events.filters": ("quote",),
    "ftbus.workload.guarding": ("Job", "guard"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY_NAMES.items():
            if name in names:
                globals()[name] = getattr(__import__(module, fromlist=[name]), name)
                return globals()[name]
        raise AttributeError(f"module 'ftbus' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
