"""The answers to `status` and `keys`, as far as the one who asks may know them."""

from dataclasses import asdict

from ftbus.broker.access import UNTRUSTED, Principal
from ftbus.broker.ledger import Ledger
from ftbus.broker.requests import require_operator
from ftbus.broker.state import State
from ftbus.events.event import Role
from ftbus.wire.frames import Message

_KEYS_PER_PAGE = 1000


def status(ledger: Ledger, asker: Principal, now: float) -> Message:
    state, header = ledger.state, ledger.state.header
    own_only = asker.role in UNTRUSTED and asker.role is not Role.READER
    return {
        "log": header.log,
        "scope": asker.scope,
        "first": header.trimmed + 1,
        "head": header.head,
        "store_bytes": ledger.store.used_bytes(),
        "disk_full": ledger.full is not None,
        "subscribers": [
            {
                "name": name,
                "scope": scope,
                "filter": cursor.filter,
                "lag": header.head - cursor.seq,
                "connected": cursor.holder is not None,
            }
            for (scope, name), cursor in state.cursors.items()
            if scope == asker.scope or not own_only
        ],
        "leases": [
            {"name": name, "scope": scope, "holder": lease.holder}
            for (scope, name), lease in state.leases.items()
            if lease.expires > now and (scope in (asker.scope, Role.CONTROLLER) or not own_only)
        ],
    }


def keys(state: State, asker: Principal, skip: int) -> Message:
    require_operator(asker)
    valid = sorted(
        (key for key in state.keys.values() if not key.revoked), key=lambda key: key.name
    )
    page = [asdict(key) for key in valid[skip : skip + _KEYS_PER_PAGE]]
    return {"bus_key": state.header.public_key, "keys": page, "count": len(valid)}
