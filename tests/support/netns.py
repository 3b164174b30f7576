"""A network namespace with only loopback, for servers that insist on listening everywhere.

Unix sockets, and so ipc:// URLs, work across it.
"""

import contextlib
import os
import subprocess

from tests.support.needs import absent, program


@contextlib.contextmanager
def private_network():
    """Gives the words to put before a command, to run it inside."""
    as_root = os.getuid() == 0
    ip = program("ip")
    # With 127.0.0.1 alone, getaddrinfo finds no configured address, and Slurm gives up.
    script = f"{ip} link set lo up && {ip} addr add 127.0.0.2/8 dev lo && echo up && exec cat"
    unshare = [program("unshare"), "--net", *([] if as_root else ["--map-root-user"])]
    with subprocess.Popen(
        [*unshare, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if holder.stdout.readline() != b"up\n":
            absent("this user may not create a network namespace")
        user = [] if as_root else ["--user", "--preserve-credentials"]
        yield [program("nsenter"), "--target", str(holder.pid), "--net", *user]
