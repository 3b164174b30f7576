"""`ftbus keys`: creates, lists, rotates and revokes the keys of clients over TCP."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec
import typer
import zmq

from ftbus.broker.keys import checked_key
from ftbus.cli.options import AsJson, CredentialsFile, Url, option
from ftbus.cli.output import print_json, print_table, say
from ftbus.client.bus import CONNECT_TIMEOUT_S
from ftbus.client.connection import Connection
from ftbus.errors import BusError, Conflict, InvalidInput
from ftbus.hostlist import expand_all
from ftbus.wire import messages
from ftbus.wire.credentials import Credentials, Key, read_credentials
from ftbus.wire.messages import BaseRequest, Envelope, KeysReply, KeysRequest

keys = typer.Typer()

_KEYS_PER_REQUEST = 500
_ROLES = "agent (named after its node), controller, operator, publisher or reader."

Names = Annotated[
    list[str], typer.Argument(metavar="NAME...", help="Names, or host lists such as 'n[001-500]'.")
]


def _ask(url: str | None, credentials: Path | None, *requests: BaseRequest) -> list[Envelope]:
    """Connect as an operator, make the requests in order, and return their replies."""

    async def ask() -> list[Envelope]:
        connection = Connection(url, credentials, "keys", "operator")
        async with connection.running():
            await connection.wait_up(CONNECT_TIMEOUT_S)
            return [await connection.request(request) for request in requests]

    return asyncio.run(ask())


def _all_keys(url: str | None, credentials: Path | None) -> tuple[list[Key], str]:
    """Return the keys that the bus admits, and the bus's own public key."""
    first = _ask(url, credentials, KeysRequest())[0].read(KeysReply)
    skips = range(len(first.keys), first.count, len(first.keys) or 1)
    rest = _ask(url, credentials, *map(KeysRequest, skips)) if skips else []
    return first.keys + [key for page in rest for key in page.read(KeysReply).keys], first.bus_key


@keys.command()
def create(
    names: Names,
    role: Annotated[str, typer.Option(help=_ROLES)],
    space: Annotated[
        list[str] | None, typer.Option(help="A space that a publisher may use, such as site.disk.*")
    ] = None,
    out: Annotated[Path, option("DIR", "Where each NAME.key is written.")] = Path(),
    url: Url = None,
    credentials: CredentialsFile = None,
    as_json: AsJson = False,
) -> None:
    """Write a credentials file for each name, and admit it to the bus.

    It is safe to repeat: a file that is already there is kept.

    Example: ftbus keys create --role agent --out keys 'n[001-500]'
    """
    listed, bus_key = _all_keys(url, credentials)
    known = {key.name for key in listed}
    files = {name: _file_for(out, name) for name in expand_all(names)}
    made = {name: _credentials_for(name, path, bus_key, known) for name, path in files.items()}
    wanted = [
        messages.NewKey(name, each.public_key, role.lower(), space) for name, each in made.items()
    ]
    for key in wanted:
        checked_key(key, "")
    added = _write_and_admit(messages.AddKeysRequest, wanted, made, files, url, credentials)
    if as_json:
        print_json({"added": added, "files": {name: str(path) for name, path in files.items()}})
    else:
        where = next(iter(files.values())) if len(files) == 1 else out / "NAME.key"
        say(f"{added} added, {len(files) - added} already there: {where}")


def _write_and_admit(
    request: Callable[[list[messages.NewKey]], BaseRequest],
    wanted: list[messages.NewKey],
    made: dict[str, Credentials],
    files: dict[str, Path],
    url: str | None,
    credentials: Path | None,
) -> int:
    """Write the files that are missing, admit the keys, and return how many of them were new.

    The files come first: a key that the bus admits, but whose secret is lost, would block its name.
    """
    try:
        for name, path in files.items():
            if not path.exists():
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                made[name].write(path)
    except OSError as error:
        raise BusError(f"cannot write {error.filename}: {error.strerror}") from None
    starts = range(0, len(wanted), _KEYS_PER_REQUEST)
    replies = _ask(
        url, credentials, *(request(wanted[at : at + _KEYS_PER_REQUEST]) for at in starts)
    )
    return sum(each.read(messages.AddKeysReply).added for each in replies)


def _file_for(folder: Path, name: str) -> Path:
    if "/" in name or name.startswith("."):
        raise InvalidInput(f"a key's name is also its file's, so it cannot be {name!r}")
    return folder / f"{name}.key"


def _credentials_for(name: str, path: Path, bus_key: str, known: Collection[str]) -> Credentials:
    """Return the credentials in the file, or new ones if neither it nor the key exists."""
    if not path.exists():
        if name in known:
            raise Conflict(f"the key {name!r} exists, but {path} does not; rotate or revoke it")
        return Credentials(name, bus_key, zmq.curve_keypair()[1].decode())
    existing = read_credentials(path)
    if existing.bus_key != bus_key:
        raise Conflict(f"{path} is for another bus; move it away to make a new key")
    return existing


@keys.command()
def rotate(
    names: Names,
    out: Annotated[Path | None, option("DIR", "Where each new NAME.key is written.")] = None,
    finish: Annotated[
        bool, typer.Option("--finish", help="Revoke the old keys, once none is in use.")
    ] = False,
    url: Url = None,
    credentials: CredentialsFile = None,
) -> None:
    """Give each name a new key. The old one works too, until you run this again with --finish.

    In between, give each holder its new file and restart it. Both steps are safe to repeat.

    Example: ftbus keys rotate --out new-keys 'n[001-500]'
    """
    if (out is None) != finish:
        raise InvalidInput("give --out DIR to begin a rotation, or --finish to end one")
    holders = expand_all(names)
    listed, bus_key = _all_keys(url, credentials)
    newest, counts = {key.name: key for key in listed}, Counter(key.name for key in listed)
    if unknown := [name for name in holders if name not in newest]:
        raise InvalidInput(f"there is no key named {unknown[0]!r}; nothing was changed")
    rotating = {name for name in holders if counts[name] > 1}
    if out is None:
        _ask(url, credentials, messages.RetireKeysRequest(holders))
        say(f"{len(rotating)} old revoked, {len(holders) - len(rotating)} had only one key")
        return
    files = {name: _file_for(out, name) for name in holders}
    for name, path in files.items():
        if name in rotating and not path.exists():
            raise Conflict(f"{name!r} has two keys already; finish that rotation first")
    made = {name: _credentials_for(name, path, bus_key, ()) for name, path in files.items()}
    for name in set(holders) - rotating:
        if made[name].public_key == newest[name].public_key:
            raise Conflict(f"{files[name]} is the key in use; give --out another folder")
    wanted = [
        messages.NewKey(name, each.public_key, newest[name].role, list(newest[name].spaces))
        for name, each in made.items()
    ]
    added = _write_and_admit(messages.RotateKeysRequest, wanted, made, files, url, credentials)
    say(f"{added} added, {len(files) - added} already there: {out / 'NAME.key'}")
    say("Give each holder its file and restart it. Then run this again with --finish.")


@keys.command("list")
def list_keys(
    url: Url = None, credentials: CredentialsFile = None, as_json: AsJson = False
) -> None:
    """List the keys that the bus admits.

    Example: ftbus keys list --json
    """
    listed, _ = _all_keys(url, credentials)
    if as_json:
        print_json(msgspec.to_builtins(listed))
        return
    newest = {key.name: key for key in listed}
    rows = (
        [
            key.name if key is newest[key.name] else f"{key.name} (old)",
            *(key.role, " ".join(key.spaces), _day(key.created), key.created_by),
        ]
        for key in listed
    )
    print_table(["NAME", "ROLE", "SPACES", "CREATED", "BY"], rows)


def _day(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d}"


@keys.command()
def revoke(names: Names, url: Url = None, credentials: CredentialsFile = None) -> None:
    """Revoke keys, for good. Their clients are disconnected at once.

    Example: ftbus keys revoke n042
    """
    revoked = expand_all(names)
    _ask(url, credentials, messages.RevokeKeysRequest(revoked))
    say(f"{len(revoked)} revoked")
