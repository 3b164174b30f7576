"""Builds libftb and the test programs, plain and under each sanitizer, and runs them."""

import platform
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from ftbus.libftb.install import install
from tests.support.needs import program
from tests.support.waiting import PATIENCE_S

PROGRAMS = Path(__file__).parent / "programs"
NODE = "127.0.0.1"  # as in the results that were observed with the original
SANITIZERS = {
    "plain": [],
    "address": ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-O1", "-fsanitize=thread"],
}
_ENVIRONMENT = {"TSAN_OPTIONS": "atexit_sleep_ms=0"}
_STRICT = ["-Wall", "-Wextra", "-Werror"]


class Build:
    """The library and every test program, compiled with one of SANITIZERS into a folder."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        compiler, flags = program("gcc"), [*_STRICT, *SANITIZERS[name]]
        self.library = install(folder, [compiler], [*flags, "-Wshadow"]).library
        lib = self.library.parent
        for source in PROGRAMS.glob("*.c"):
            linking = ["-ldl"] if source.stem == "plugin" else [f"-Wl,-rpath,{lib}", "-lftb"]
            paths = [f"-I{folder}/include", f"-L{lib}", "-o", folder / source.stem]
            command = [compiler, "-D_GNU_SOURCE", "-pthread", *flags, "-O0", "-g", *paths, source]
            subprocess.run([*command, *linking], check=True)

    def command(self, name, *arguments):
        # The sanitizers of older compilers cannot cope with a newer kernel's address randomization.
        fixed = [] if self.name == "plain" else [program("setarch"), platform.machine(), "-R"]
        return [*fixed, self.folder / name, *map(str, arguments)]

    def run(self, url, name, *arguments):
        """Runs a program to its end, and returns what it wrote on standard error."""
        done = subprocess.run(
            self.command(name, *arguments),
            env={**_ENVIRONMENT, "FTBUS_URL": url},
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE_S,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stderr


class Received(NamedTuple):
    """An event as a C subscriber saw it."""

    space: str
    name: str
    severity: str
    job: str
    client: str
    host: str
    seqnum: int
    payload: bytes  # less the NULs at its end


class Shell:
    """Drives programs/shell.c, which makes one FTB call for each line that it reads.

    Leaving the `with` lets the program exit, and checks that it does so cleanly.
    """

    def __init__(self, build, url):
        self._errors = tempfile.NamedTemporaryFile(dir=build.folder)  # noqa: SIM115
        self.popen = subprocess.Popen(
            build.command("shell"),
            env={**_ENVIRONMENT, "FTBUS_URL": url},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            errors="surrogateescape",
        )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self._errors, self.popen:
            if failure:
                self.popen.kill()
            self.popen.stdin.close()
            self.popen.wait(PATIENCE_S)
            assert failure or self.popen.returncode == 0, self.warnings

    @property
    def warnings(self):
        return Path(self._errors.name).read_text().splitlines()

    def _exchange(self, *words):
        print(*words, sep="\t", file=self.popen.stdin, flush=True)
        *fields, code = self.popen.stdout.readline().split("\t")
        assert code.strip().lstrip("-").isdigit(), (code, self.warnings)
        return fields, int(code)

    def code(self, verb, number=0, *words):
        return self._exchange(verb, number, *words)[1]

    def do(self, verb, number=0, *words):
        assert self.code(verb, number, *words) == 0, self.warnings

    def connect(self, space, *, client=0, job="", **severities):
        self.do("connect", client, space, f"shell{client}", job)
        for name, severity in severities.items():
            self.do("declare", client, name, severity)

    def publish(self, name, payload=b"", *, client=0, count=1):
        self.do("publish", client, name, payload.hex(), count)

    def subscribe(self, filter, *, client=0, subscription=0):
        self.do("subscribe", subscription, client, filter)

    def next(self, subscription=0):
        (*texts, seqnum, payload), _ = self._exchange("next", subscription)
        return Received(*texts, int(seqnum), bytes.fromhex(payload).rstrip(b"\0"))
