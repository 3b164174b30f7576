"""Checks clients' requests as far as that needs no state.

A command changes the state, so it becomes a record for the log. A query is answered at once.
"""

from typing import get_args

from ftbus import limits
from ftbus.access import UNTRUSTED, Principal
from ftbus.broker import records
from ftbus.broker.keys import KeyRequest
from ftbus.broker.state import State
from ftbus.errors import InvalidInput, NotPermitted, Rejected
from ftbus.events.event import Role
from ftbus.wire import messages
from ftbus.wire.frames import checked_name

_LEASE_COMMANDS = {messages.LeaseRequest, messages.ReleaseRequest}
COMMANDS: set[type] = {*_LEASE_COMMANDS, messages.DeleteSubscriberRequest}
KEY_COMMANDS: set[type] = set(get_args(KeyRequest))
QUERIES: set[type] = {messages.KeysRequest, messages.StatusRequest, messages.SyncRequest}
RESTRICTED = {*COMMANDS, *KEY_COMMANDS, messages.KeysRequest}
_NEAR_QUOTA = 0.8


def authorize(principal: Principal, kind: type[messages.Message]) -> None:
    """Refuse a RESTRICTED request that the sender's role may not make, whatever its fields are."""
    if kind in _LEASE_COMMANDS:
        if principal.role is Role.READER:
            raise NotPermitted(f"{principal} may not hold a lease")
    elif principal.role is not Role.OPERATOR:
        what = "subscribers" if kind is messages.DeleteSubscriberRequest else "keys"
        raise NotPermitted(f"{principal} may not manage {what}: that is for operators")


def publish(principal: Principal, batch: messages.PublishBatch) -> records.Publish:
    """Turn a batch into a record. A bad event in it is refused alone, with its own receipt."""
    if len(batch.events) > limits.BATCH_EVENTS:
        raise InvalidInput(f"a batch has at most {limits.BATCH_EVENTS} events")
    user = batch.user
    author = principal if user is None else principal.on_behalf_of(checked_name(user, "a user"))
    # The scope keeps one client from spending another's numbers.
    producer = f"{principal.scope}/{checked_name(batch.producer, 'a producer')}"
    items: list[records.CheckedEvent | records.RefusedEvent]
    try:
        items = [*map(records.CheckedEvent, author.admit_all(batch.events))]
    except Rejected:  # some event is bad, or has terms
        items = [_check_event(author, each) for each in batch.events]
    return records.Publish(producer, author, batch.n, batch.floor, items)


def needs_growing_quota(author: Principal, state: State) -> bool:
    """Whether this author's batch must follow a `GrowQuotas`, as it nears the fixed quota.

    The first is for a job of many nodes. It is then repeated, so that an older broker which never
    met it, as after loading a snapshot, stops before it would refuse what the others store.
    """
    if author.role is not Role.LOCAL:
        return False
    conditions, scope = state.conditions, author.scope
    is_near = conditions.opened_by[scope] > _NEAR_QUOTA * limits.CONDITIONS_PER_USER
    if not state.header.quotas_grow:
        return is_near and conditions.count_nodes(scope) > 1
    return is_near or conditions.bytes_of[scope] > _NEAR_QUOTA * limits.CONDITION_BYTES_PER_USER


def _check_event(author: Principal, item: object) -> records.CheckedEvent | records.RefusedEvent:
    try:
        if type(item) is not dict:
            return records.CheckedEvent(author.admit(item))
        terms = messages.read(item, messages.EventTerms)
        checked = records.CheckedEvent(author.admit(terms.event), terms.expect)
        if checked.expect is not None and checked.event.condition is None:
            raise InvalidInput("bad event: it expects something of a condition, but names none")
        if terms.lease is not None:
            if terms.fence is None:
                raise InvalidInput("the field 'fence' is missing")
            checked.lease = (checked_name(terms.lease, "a lease's name"), terms.fence)
        return checked
    except Rejected as error:
        return records.RefusedEvent(error.code, str(error))


def to_record(principal: Principal, request: messages.BaseRequest) -> records.Record:
    """Turn one of the COMMANDS, or a cancel that wants a reply, into a record."""
    scope = principal.scope
    match request:
        case messages.LeaseRequest(name, holder, ttl_s, fence):
            checked_name(name, "a lease's name")
            if not 0 < ttl_s <= (most := limits.LEASE_SECONDS):
                raise InvalidInput(f"a lease lasts more than 0 and at most {most} seconds")
            checked_name(holder, "a lease's holder")
            return records.TakeLease(scope, name, holder, ttl_s, fence)
        case messages.ReleaseRequest(name, fence):
            return records.ReleaseLease(scope, checked_name(name, "a lease's name"), fence)
        case messages.DeleteSubscriberRequest(owner, name):
            owner = checked_name(owner, "a subscriber's scope")
            return records.DeleteCursor(
                owner, checked_name(name, "a subscriber's name"), principal.user
            )
    # A cancel changes nothing itself, but is answered only after its cursor's record.
    return records.BARRIER


def status(
    state: State, asker: Principal, now: float, used: int, full: bool, clients: int
) -> messages.StatusReply:
    """Describe the broker. Local users and publishers are not shown one another's names."""
    header = state.header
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
    first = header.trimmed + 1
    return messages.StatusReply(
        header.log, asker.scope, first, header.head, used, full, subscribers, leases, clients
    )
