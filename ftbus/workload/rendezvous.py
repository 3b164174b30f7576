"""Where the ranks of a new generation meet: a fresh port of the wrapper that holds rank 0.

The old store cannot serve again. It holds the dead processes' addresses, and if it is torchrun's
own, it outlives every rank.
"""

import contextlib
import ipaddress
import socket
from collections.abc import Mapping

_ADDRESS, _PORT = "MASTER_ADDR", "MASTER_PORT"
_LAUNCHERS_STORE = "TORCHELASTIC_USE_AGENT_STORE"
VARIABLES = (_ADDRESS, _PORT, _LAUNCHERS_STORE)


def reserve_port() -> socket.socket:
    """Return a socket that is bound to a free port on all addresses, as PyTorch's store is."""
    dual = socket.has_dualstack_ipv6()
    reserved = socket.socket(socket.AF_INET6 if dual else socket.AF_INET)
    if dual:
        reserved.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    reserved.bind(("", 0))
    return reserved


def own_host(variables: Mapping[str, str], began_as_first: bool) -> str | None:
    """Return this host as the other ranks can reach it, or None if MASTER_ADDR names it.

    Each node may know that host by another name, such as localhost. This can wait for DNS.
    """
    if _ADDRESS not in variables:
        return socket.gethostname()
    if began_as_first:
        return None
    with contextlib.suppress(OSError, UnicodeError):
        family, kind, _, _, master = socket.getaddrinfo(
            variables[_ADDRESS], 1, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(master)  # which sends nothing, and only picks the route
            own = probe.getsockname()[0]
        return None if own == master[0] or ipaddress.ip_address(own).is_loopback else own
    return socket.gethostname()


def host_to_dial(variables: Mapping[str, str], host: str | None) -> str:
    return host or variables.get(_ADDRESS, "localhost")


def changed_variables(
    variables: Mapping[str, str], host: str | None, port: int | None
) -> dict[str, str]:
    """Return what sends a program to the new rendezvous. One that was told of none is not now."""
    if port is None or _PORT not in variables:
        return {}
    changed = {_ADDRESS: host, _PORT: str(port), _LAUNCHERS_STORE: "False"}
    return {name: value for name, value in changed.items() if value and name in variables}
