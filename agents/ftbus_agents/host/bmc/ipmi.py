"""Sends IPMI commands to a BMC through ipmitool, in band or over the network."""

import re
from urllib.parse import urlsplit

from ftbus_agents.host.bmc.settings import BmcSettings
from ftbus_agents.host.programs import ProgramResult, run_program
from ftbus_agents.host.source import CannotRead

# Where ipmitool looks for the kernel's driver, under /.
DEVICE_FILES = ("dev/ipmi0", "dev/ipmi/0", "dev/ipmidev/0")
TIMEOUT_S = 45


class CommandRejected(CannotRead):
    """The BMC has answered a command with this completion code."""

    def __init__(self, message: str, completion_code: int) -> None:
        super().__init__(message)
        self.completion_code = completion_code


class Ipmitool:
    """Runs ipmitool against one BMC. It keeps no state: each call is a session of its own."""

    def __init__(self, settings: BmcSettings) -> None:
        self._settings = settings

    def run(self, *words: str, timeout_s: float = TIMEOUT_S, tries: int = 2) -> ProgramResult:
        """Run a command, however it ends. Over the network, a packet is sent up to `tries` times.

        CannotRead means that ipmitool was not started.
        """
        command = ["ipmitool", *self._interface(tries), *words]
        # ipmitool prints dates by the locale and time zone, and they must not differ between calls.
        environment = {"LC_ALL": "C", "TZ": "UTC"}
        return run_program(command, timeout_s, environment=environment, max_bytes=2**23)

    def raw(self, *request: int) -> bytes:
        """Send a network function, a command and its data, and return the reply's data."""
        result = self.run("raw", *(f"{byte:#04x}" for byte in request))
        if result.status != 0:
            if code := re.search(r"rsp=(0x[0-9a-f]+)", result.stderr):
                raise CommandRejected(why_failed(result), int(code[1], 16))
            raise CannotRead(why_failed(result))
        try:
            return bytes.fromhex(result.stdout)
        except ValueError:
            raise CannotRead(f"ipmitool printed {result.stdout[:80]!r}, not bytes") from None

    def _interface(self, tries: int) -> list[str]:
        settings = self._settings
        if not settings.uses_lanplus:
            return ["-I", "open"]
        settings.read_password()  # ipmitool would prompt for one that it cannot read
        address = urlsplit(settings.ipmi)
        return [
            *("-I", "lanplus", "-H", str(address.hostname), "-p", str(address.port or 623)),
            *("-U", str(settings.user), "-f", str(settings.password_file)),
            *("-N", "3", "-R", str(tries)),
            *(("-C", str(settings.cipher_suite)) if settings.cipher_suite else ()),
        ]


def why_failed(result: ProgramResult) -> str:
    if result.status is None:
        return "ipmitool: the BMC did not answer in time"
    lines = result.stderr.strip().splitlines()
    return f"ipmitool: {lines[-1][:200] if lines else f'exit status {result.status}'}"
