"""Turns clients' requests into records, with the checks that need no state."""

from typing import Any

from ftbus import limits
from ftbus.broker import records
from ftbus.broker.access import Principal
from ftbus.broker.state import Key
from ftbus.errors import InvalidInput, NotPermitted, Rejected
from ftbus.events.event import Role
from ftbus.events.filters import parse_space_pattern
from ftbus.events.raw import RawEvent
from ftbus.wire import events as wire
from ftbus.wire.credentials import is_curve_key
from ftbus.wire.frames import Message, checked_name, optional, required

KEY_ROLES = (Role.AGENT, Role.CONTROLLER, Role.OPERATOR, Role.PUBLISHER, Role.READER)
_LONGEST_LEASE_S = 3600


def publish(principal: Principal, message: Message) -> records.Publish:
    bodies = required(message, "events", list)
    if len(bodies) > limits.BATCH_EVENTS:
        raise InvalidInput(f"a batch has at most {limits.BATCH_EVENTS} events")
    user = optional(message, "as", str)
    author = principal if user is None else principal.on_behalf_of(checked_name(user, "a user"))
    # The scope keeps one client from spending another's numbers.
    producer = f"{principal.scope}/{checked_name(required(message, 'producer', str), 'a producer')}"
    number, floor = required(message, "n", int), required(message, "floor", int)
    return records.Publish(
        producer, author, number, floor, [_offer(author, each) for each in bodies]
    )


def _offer(author: Principal, item: Any) -> records.Offer | records.Refusal:
    try:
        if type(item) is not dict:
            return records.Offer(admissible_event(author, item))
        offer = records.Offer(admissible_event(author, item.get("event")))
        offer.expect = optional(item, "expect", int)
        if offer.expect is not None and offer.event.condition is None:
            raise InvalidInput("bad event: it expects something of a condition, but names none")
        if (lease := optional(item, "lease", str)) is not None:
            offer.lease = (checked_name(lease, "a lease's name"), required(item, "fence", int))
        return offer
    except Rejected as error:
        return records.Refusal(error.code, str(error))


def admissible_event(author: Principal, body: object) -> RawEvent:
    event = wire.from_publisher(body)
    if event.node is None:
        event.node = author.node
    author.check_publish(event)
    return event


def lease(principal: Principal, message: Message) -> records.TakeLease | records.ReleaseLease:
    if principal.role is Role.READER:
        raise NotPermitted(f"{principal} may not hold a lease")
    name = checked_name(required(message, "name", str), "a lease's name")
    if message["t"] == "release":
        return records.ReleaseLease(principal.scope, name, required(message, "fence", int))
    ttl_s = required(message, "ttl", float)
    if not 0 < ttl_s <= _LONGEST_LEASE_S:
        raise InvalidInput(f"a lease lasts more than 0 and at most {_LONGEST_LEASE_S} seconds")
    holder = checked_name(required(message, "holder", str), "a lease's holder")
    return records.TakeLease(principal.scope, name, holder, ttl_s, optional(message, "fence", int))


def require_operator(principal: Principal) -> None:
    if principal.role is not Role.OPERATOR:
        raise NotPermitted(f"{principal} may not manage keys: that is for operators")


def key_change(principal: Principal, message: Message) -> records.AddKeys | records.RevokeKeys:
    require_operator(principal)
    if message["t"] == "revoke_keys":
        names = required(message, "names", list)
        return records.RevokeKeys(tuple(checked_name(each, "a key's name") for each in names))
    keys = required(message, "keys", list)
    return records.AddKeys(tuple(checked_key(each, principal.user) for each in keys))


def checked_key(fields: object, creator: str) -> Key:
    if not isinstance(fields, dict) or not is_curve_key(fields.get("public_key")):
        raise InvalidInput("a key is a map, with a public_key of 40 characters of Z85")
    name = checked_name(required(fields, "name", str), "a key's name")
    role = required(fields, "role", str)
    if role not in KEY_ROLES:
        raise InvalidInput(f"unknown role {role!r}; use {', '.join(KEY_ROLES)}")
    spaces = tuple(checked_name(each, "a space") for each in optional(fields, "spaces", list) or ())
    if bool(spaces) != (role == Role.PUBLISHER):
        raise InvalidInput("a publisher's key, and no other, names the spaces that it may use")
    for space in spaces:
        parse_space_pattern(space)
    node = name if role == Role.AGENT else None
    return Key(name, fields["public_key"], role, node, spaces, created_by=creator)
