"""Turns clients' requests into records, with the checks that need no state."""

from ftbus import limits
from ftbus.access import Principal
from ftbus.broker import records
from ftbus.errors import InvalidInput, NotPermitted, Rejected
from ftbus.events.event import Role
from ftbus.events.filters import parse_space_pattern
from ftbus.wire import messages
from ftbus.wire.credentials import Key, is_curve_key
from ftbus.wire.frames import checked_name

KEY_ROLES = (Role.AGENT, Role.CONTROLLER, Role.OPERATOR, Role.PUBLISHER, Role.READER)
_LONGEST_LEASE_S = 3600
_KEY_REQUESTS = (messages.KeysRequest, messages.AddKeysRequest, messages.RevokeKeysRequest)
_LEASE_REQUESTS = (messages.LeaseRequest, messages.ReleaseRequest)


def authorize(principal: Principal, kind: type[messages.Message]) -> None:
    """Refuse a request that the sender's role may not make, whatever its fields are."""
    if kind in _KEY_REQUESTS and principal.role is not Role.OPERATOR:
        raise NotPermitted(f"{principal} may not manage keys: that is for operators")
    if kind in _LEASE_REQUESTS and principal.role is Role.READER:
        raise NotPermitted(f"{principal} may not hold a lease")


def publish(principal: Principal, batch: messages.PublishBatch) -> records.Publish:
    if len(batch.events) > limits.BATCH_EVENTS:
        raise InvalidInput(f"a batch has at most {limits.BATCH_EVENTS} events")
    user = batch.user
    author = principal if user is None else principal.on_behalf_of(checked_name(user, "a user"))
    # The scope keeps one client from spending another's numbers.
    producer = f"{principal.scope}/{checked_name(batch.producer, 'a producer')}"
    items = [_offer(author, each) for each in batch.events]
    return records.Publish(producer, author, batch.n, batch.floor, items)


def _offer(author: Principal, item: object) -> records.CheckedEvent | records.RefusedEvent:
    try:
        if type(item) is not dict:
            return records.CheckedEvent(author.admit(item))
        terms = messages.read(item, messages.EventTerms)
        offer = records.CheckedEvent(author.admit(terms.event), terms.expect)
        if offer.expect is not None and offer.event.condition is None:
            raise InvalidInput("bad event: it expects something of a condition, but names none")
        if terms.lease is not None:
            if terms.fence is None:
                raise InvalidInput("the field 'fence' is missing")
            offer.lease = (checked_name(terms.lease, "a lease's name"), terms.fence)
        return offer
    except Rejected as error:
        return records.RefusedEvent(error.code, str(error))


def to_record(principal: Principal, request: messages.Request) -> records.Record:
    match request:
        case messages.LeaseRequest(name, holder, ttl_s, fence):
            checked_name(name, "a lease's name")
            if not 0 < ttl_s <= _LONGEST_LEASE_S:
                raise InvalidInput(
                    f"a lease lasts more than 0 and at most {_LONGEST_LEASE_S} seconds"
                )
            checked_name(holder, "a lease's holder")
            return records.TakeLease(principal.scope, name, holder, ttl_s, fence)
        case messages.ReleaseRequest(name, fence):
            checked_name(name, "a lease's name")
            return records.ReleaseLease(principal.scope, name, fence)
        case messages.AddKeysRequest(keys):
            return records.AddKeys(tuple(checked_key(each, principal.user) for each in keys))
        case messages.RevokeKeysRequest(names):
            return records.RevokeKeys(tuple(checked_name(each, "a key's name") for each in names))
    # A cancel changes nothing itself, but is answered only after its cursor's record.
    return records.BARRIER


def checked_key(key: messages.NewKey, creator: str) -> Key:
    if not is_curve_key(key.public_key):
        raise InvalidInput("a key is a map, with a public_key of 40 characters of Z85")
    name = checked_name(key.name, "a key's name")
    if key.role not in KEY_ROLES:
        raise InvalidInput(f"unknown role {key.role!r}; use {', '.join(KEY_ROLES)}")
    spaces = tuple(checked_name(each, "a space") for each in key.spaces or ())
    if bool(spaces) != (key.role == Role.PUBLISHER):
        raise InvalidInput("a publisher's key, and no other, names the spaces that it may use")
    for space in spaces:
        parse_space_pattern(space)
    node = name if key.role == Role.AGENT else None
    return Key(name, key.public_key, key.role, node, spaces, created_by=creator)
