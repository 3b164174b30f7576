"""A process with a tiny file system of its own, which the test can fill and free."""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.support.cluster import FTBUS
from tests.support.needs import absent, program


class SmallDisk:
    def __init__(self, cluster, folder, *arguments):
        """Runs `ftbus ARGUMENTS` with 8 MB mounted on `folder`."""
        folder.mkdir()
        unshare = [program("unshare"), "--mount", *(["--map-root-user"] if os.getuid() else [])]
        mount = f"mount -t tmpfs -o size=8M tmpfs {folder}"
        if subprocess.run([*unshare, "sh", "-c", mount], capture_output=True).returncode:
            absent("this user may not mount a tmpfs")
        self.process = cluster.spawn(
            *unshare, "sh", "-c", f'{mount} && exec "$@"', "sh", *FTBUS, *arguments
        )
        self._ballast = Path(f"/proc/{self.process.pid}/root{folder}/ballast")

    def fill(self):
        with contextlib.suppress(OSError), self._ballast.open("wb", buffering=0) as ballast:
            while True:
                ballast.write(bytes(4096))

    def free(self):
        self._ballast.unlink()
