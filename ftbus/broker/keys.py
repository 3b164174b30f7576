"""Turns an operator's requests about keys into records, and into the events that tell of them.

While a key is rotated, its holder has two. The state allows one key for each name, so a later one
is stored as `NAME/rotated-1`, and so on, and `Key.holder` gives the name back. That needs no new
record, and so keys can be managed while some brokers of a cluster are not yet upgraded.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from ftbus.broker import records
from ftbus.broker.state import State
from ftbus.errors import Conflict, InvalidInput
from ftbus.events.catalog.bus import KEY_CREATED, KEY_REVOKED, KeyChange
from ftbus.events.event import Draft, Role
from ftbus.events.filters import parse_space_pattern
from ftbus.wire import messages
from ftbus.wire.credentials import ROTATED, Key, is_curve_key
from ftbus.wire.frames import checked_name

KEY_ROLES = (Role.AGENT, Role.CONTROLLER, Role.OPERATOR, Role.PUBLISHER, Role.READER)
_KEYS_PER_PAGE = 1000

KeyRequest = (
    messages.AddKeysRequest
    | messages.RotateKeysRequest
    | messages.RevokeKeysRequest
    | messages.RetireKeysRequest
)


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


def list_keys(state: State, skip: int) -> messages.KeysReply:
    """List the valid keys under their holders' names. Of a holder's two, the older is first."""
    valid = sorted(state.valid_keys().values(), key=lambda key: (key.holder, key.rotation))
    page = [replace(key, name=key.holder) for key in valid[skip : skip + _KEYS_PER_PAGE]]
    return messages.KeysReply(state.header.public_key, page, len(valid))


def to_record(
    request: KeyRequest, state: State, operator: str, in_use: Collection[str | None]
) -> records.AddKeys | records.RevokeKeys:
    """Check a request against the state. `in_use` has the public keys of this broker's clients."""
    held: dict[str, list[Key]] = defaultdict(list)  # by holder, the oldest first
    for key in sorted(state.valid_keys().values(), key=lambda key: key.rotation):
        held[key.holder].append(key)
    if isinstance(request, messages.AddKeysRequest | messages.RotateKeysRequest):
        name = _next_name if isinstance(request, messages.RotateKeysRequest) else _present_name
        keys = (checked_key(each, operator) for each in request.keys)
        return records.AddKeys(tuple(replace(key, name=name(key, held[key.name])) for key in keys))
    revoked: list[Key] = []
    for holder in dict.fromkeys(checked_name(each, "a key's name") for each in request.names):
        if not held[holder]:
            raise InvalidInput(f"there is no key named {holder!r}; nothing was revoked")
        revoked += held[holder][: -1 if isinstance(request, messages.RetireKeysRequest) else None]
    if isinstance(request, messages.RetireKeysRequest):
        _refuse_if_in_use([key.holder for key in revoked if key.public_key in in_use])
    return records.RevokeKeys(tuple(key.name for key in revoked))


def _present_name(key: Key, held: list[Key]) -> str:
    """Return a name under which the state machine sees a repeat, or a conflict, for what it is."""
    same = [each for each in held if each.public_key == key.public_key]
    return next((each.name for each in same or held), key.name)


def _next_name(key: Key, held: list[Key]) -> str:
    if not held:
        raise InvalidInput(f"there is no key named {key.name!r}; nothing was rotated")
    if (held[-1].role, held[-1].spaces) != (key.role, key.spaces):
        raise Conflict(f"the new key of {key.name!r} must have the rights of the old one")
    if held[-1].public_key == key.public_key:
        return held[-1].name
    if len(held) > 1:
        raise Conflict(f"{key.name!r} has two keys already; finish that rotation first")
    return f"{key.name}{ROTATED}{held[-1].rotation + 1}"


def _refuse_if_in_use(holders: list[str]) -> None:
    if holders:
        named = ", ".join(holders[:10]) + f" and {len(holders) - 10} more" * (len(holders) > 10)
        raise Conflict(
            f"still connected with the old key: {named}. Give each its new file and restart it; "
            "nothing was revoked"
        )


def events_for(
    record: records.AddKeys | records.RevokeKeys, state: State, operator: str
) -> Iterator[Draft]:
    """Draft the events that tell of a record which has not been applied yet."""
    if isinstance(record, records.AddKeys):
        kind, keys = KEY_CREATED, [key for key in record.keys if key.public_key not in state.keys]
    else:
        valid = state.valid_keys()
        kind, keys = KEY_REVOKED, [valid[name] for name in record.names]
    for key in keys:
        change = KeyChange(name=key.holder, role=key.role, public_key=key.public_key, by=operator)
        yield kind.draft(change, node=key.node)
