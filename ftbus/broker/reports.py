"""The answers to `status` and `keys`, as far as the one who asks may know them."""

from ftbus.access import UNTRUSTED, Principal
from ftbus.broker.replica import Replica
from ftbus.broker.state import State
from ftbus.events.event import Role
from ftbus.wire import messages

_KEYS_PER_PAGE = 1000


def status(replica: Replica, asker: Principal, now: float, clients: int) -> messages.StatusReply:
    state, header = replica.state, replica.state.header
    own_only = asker.role in UNTRUSTED and asker.role is not Role.READER
    subscribers = [
        messages.SubscriberStatus(
            name, scope, cursor.filter, header.head - cursor.seq, cursor.holder is not None
        )
        for (scope, name), cursor in state.cursors.items()
        if scope == asker.scope or not own_only
    ]
    leases = [
        messages.LeaseStatus(name, scope, lease.holder)
        for (scope, name), lease in state.leases.items()
        if lease.expires > now and (scope in (asker.scope, Role.CONTROLLER) or not own_only)
    ]
    first, used, full = header.trimmed + 1, replica.store.used_bytes(), replica.full is not None
    return messages.StatusReply(
        header.log, asker.scope, first, header.head, used, full, subscribers, leases, clients
    )


def keys(state: State, skip: int) -> messages.KeysReply:
    valid = sorted(state.valid_keys().values(), key=lambda key: key.name)
    page = valid[skip : skip + _KEYS_PER_PAGE]
    return messages.KeysReply(state.header.public_key, page, len(valid))
