"""Makes Redfish requests of one BMC. It needs the extra `bmc`.

The account can power servers off, so no link, redirect or proxy takes it to another host.
"""

import json
import logging
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import httpx2

from ftbus.errors import InvalidInput
from ftbus.textfile import check_small_files
from ftbus_agents.host.bmc.resources import (
    BadResource,
    NoReply,
    NoSuchResource,
    Resource,
    dig,
    link,
    objects,
)
from ftbus_agents.host.bmc.settings import BmcSettings
from ftbus_agents.host.source import CannotRead

REQUEST_TIMEOUT_S = 30.0
MAX_REPLY_BYTES = 2**21
MAX_MEMBERS = 512  # of one collection
_MAX_REDIRECTS = 3
_ROOT = "/redfish/v1/"
_RETRY_PASSWORD_S = 3600  # a BMC locks an account after a few wrong passwords
_FAILURES: dict[int, type[CannotRead]] = {
    **dict.fromkeys((404, 405, 501), NoSuchResource),
    **dict.fromkeys((429, 503), CannotRead),  # the whole BMC is busy, and is left in peace
}

logging.getLogger("httpx2").setLevel(logging.WARNING)  # it would log every request


class RedfishReply(NamedTuple):
    """An HTTP reply. `body` is None unless it is a JSON object."""

    status: int
    headers: httpx2.Headers
    body: Resource | None


class RedfishClient:
    """Sends one request at a time. Its state is the connection, and the session or password.

    It opens a session if the BMC offers them, since many BMCs are slow to check a password, and log
    each check. Otherwise it uses basic authentication. Every method may raise CannotRead.
    """

    def __init__(self, settings: BmcSettings) -> None:
        self._settings = settings
        try:
            self._origin = httpx2.URL(str(settings.redfish))
            check_small_files(settings.ca_file)
            tls = ssl.create_default_context(cafile=settings.ca_file)
        except httpx2.InvalidURL as error:
            raise CannotRead(f"{settings.redfish}: {error}") from None
        except (OSError, InvalidInput) as error:
            raise CannotRead(f"cannot load the ca_file {settings.ca_file}: {error}") from None
        tls.check_hostname = settings.check_hostname
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the file may be the BMC's certificate
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which few BMCs' certificates would pass
        self._http = httpx2.Client(
            verify=tls,
            trust_env=False,
            timeout=REQUEST_TIMEOUT_S,
            headers={"Accept": "application/json", "Accept-Encoding": "identity"},
        )
        self._password = ""
        self._is_logged_in = False
        self._session: str | None = None  # its address, by which it is ended
        self._refused_until = 0.0  # `_password` is not tried again before then

    def get(self, path: str) -> Resource:
        if self._is_logged_in:
            reply = self._get(path)
            self._is_logged_in = reply.status != 401  # the session has expired
        if not self._is_logged_in:
            self._log_in()
            if (reply := self._get(path)).status == 401:
                raise self._note_refusal()
        if reply.status != 200:
            raise _FAILURES.get(reply.status, BadResource)(
                f"GET {path[:200]}: {self.explain(reply)}"
            )
        if reply.body is None:
            raise BadResource(f"GET {path[:200]}: the reply is not a JSON object")
        return reply.body

    def post(self, path: str, body: Resource) -> RedfishReply:
        """Send an action once, after a `get` has logged in. Only NoReply means that it was sent."""
        return self._send("POST", path, body)

    def members(self, path: str) -> Iterator[Resource]:
        """Yield the entries of a collection, page after page. Most are only links."""
        left, pages = MAX_MEMBERS, {path}
        while left >= 0 and len(pages) <= MAX_MEMBERS:
            page = self.get(path)
            members = objects(page, "Members")
            yield from members[:left]
            left -= len(members)
            following = page.get("Members@odata.nextLink") or page.get("@odata.nextLink")
            if left >= 0 and (not isinstance(following, str) or following in pages):
                return
            pages.add(path := str(following))
        raise BadResource(f"a collection has more than {MAX_MEMBERS} members or pages")

    def system(self) -> Resource:
        """Return the computer system that the settings name, or else the only one."""
        collection = link(self.get(_ROOT), "Systems") or f"{_ROOT}Systems"
        paths = filter(None, map(link, self.members(collection)))
        systems = {path.rstrip("/").rpartition("/")[2]: path for path in paths}
        wanted = self._settings.system or (next(iter(systems)) if len(systems) == 1 else "")
        if wanted not in systems:
            listed = ", ".join(systems)[:200] or "none"
            raise CannotRead(f"set `system` to one of the BMC's systems, which are: {listed}")
        return self.get(systems[wanted])

    def chassis(self, system: Resource) -> list[Resource]:
        """Return the chassis of a system. A BMC's other chassis may belong to other servers."""
        links = objects(system, "Links", "Chassis")
        if not links and not self._settings.system:
            collection = link(self.get(_ROOT), "Chassis")
            links = list(self.members(collection)) if collection else []
        found = []
        for path in filter(None, map(link, links[:MAX_MEMBERS])):
            with suppress(NoSuchResource):
                found.append(self.get(path))
        return found

    def explain(self, reply: RedfishReply) -> str:
        """Return a reply's status, with the BMC's own words for an error."""
        details = objects(reply.body, "error", "@Message.ExtendedInfo")
        words = details[0].get("Message") if details else dig(reply.body, "error", "message")
        return f"HTTP {reply.status}" + (f" ({self._censor(str(words))})" if words else "")

    def close(self) -> None:
        """End the session, since a BMC allows only a few."""
        if self._session and self._is_logged_in:
            self._http.timeout = httpx2.Timeout(3)
            with suppress(CannotRead):
                self._send("DELETE", self._session)
        self._http.close()

    def _log_in(self) -> None:
        if user := self._settings.user:
            password = self._settings.read_password()
            if password == self._password and time.monotonic() < self._refused_until:
                raise self._refusal()
            self._password, self._session, self._refused_until = password, None, 0.0
            self._http.auth = httpx2.Auth()  # none
            self._http.headers.pop("X-Auth-Token", None)
            sessions = link(self._get(_ROOT).body, "Links", "Sessions")
            if not (sessions and self._open_session(sessions, user)):
                self._http.auth = httpx2.BasicAuth(user, password)
        self._is_logged_in = True

    def _open_session(self, sessions: str, user: str) -> bool:
        """Return False if the BMC gives no session, as when all of them are taken."""
        reply = self._send("POST", sessions, {"UserName": user, "Password": self._password})
        if reply.status == 401:
            raise self._note_refusal()
        if reply.status >= 300 or not (token := reply.headers.get("X-Auth-Token")):
            return False
        self._http.headers["X-Auth-Token"] = token
        self._session = reply.headers.get("Location") or link(reply.body)
        return True

    def _note_refusal(self) -> CannotRead:
        self._is_logged_in, self._refused_until = False, time.monotonic() + _RETRY_PASSWORD_S
        return self._refusal()

    def _refusal(self) -> CannotRead:
        if user := self._settings.user:
            return CannotRead(f"{self._origin} refuses the user {user}, or the password")
        return CannotRead(f"{self._origin} wants a login: set `user` and `password_file`")

    def _get(self, path: str) -> RedfishReply:
        for _ in range(_MAX_REDIRECTS):
            reply = self._send("GET", path)
            if not (300 <= reply.status < 400 and "Location" in reply.headers):
                break
            path = reply.headers["Location"]
        return reply

    def _send(self, method: str, path: str, body: Resource | None = None) -> RedfishReply:
        url, data = self._resolve(path), bytearray()
        deadline = time.monotonic() + REQUEST_TIMEOUT_S
        try:
            with self._http.stream(method, url, json=body) as response:
                for chunk in response.iter_raw():
                    data += chunk
                    if len(data) > MAX_REPLY_BYTES or time.monotonic() > deadline:
                        raise NoReply(f"{method} {url.path[:200]}: the reply is too long or slow")
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise CannotRead(f"cannot connect to {self._origin}: {error}") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise NoReply(f"no reply from {self._origin}: {self._censor(str(error))}") from None
        return RedfishReply(response.status_code, response.headers, _json_object(data))

    def _resolve(self, path: str) -> httpx2.URL:
        with suppress(httpx2.InvalidURL, ValueError):
            url, origin = self._origin.join(path), self._origin
            if (url.scheme, url.netloc, url.userinfo) == (origin.scheme, origin.netloc, b""):
                return url
        raise BadResource(f"a link off {self._origin} is not followed: {self._censor(path)}")

    def _censor(self, text: str) -> str:
        """Shorten words from the BMC, and take out the secrets that they may repeat."""
        for secret in filter(None, (self._password, self._http.headers.get("X-Auth-Token"))):
            text = text.replace(secret, "***")
        return text[:200]


def _json_object(data: bytearray) -> Resource | None:
    try:
        value: Any = json.loads(data.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
