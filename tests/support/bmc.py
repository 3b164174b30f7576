"""BMCs for tests, all on loopback: OpenIPMI's ipmi_sim, sushy-tools, and a small Redfish server.

    @pytest.mark.ipmi
    def test_something(tmp_path):
        with IpmiSim(tmp_path / "bmc", on_power_on="touch /some/file") as bmc:
            power_cycle(bmc.settings)             # or put bmc.toml() under [bmc] in a health file
            until_blocking(lambda: bmc.power_calls() == ["power 0", "power 1"])

`Sushy` (marker `redfish`) takes up to 11 s to change its power state. `RedfishServer` answers at
once with what the test gives it, and can misbehave.
"""

import json
import os
import secrets
import socket
import ssl
import subprocess
import threading
from base64 import b64encode
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import httpx2

from ftbus_agents.host.bmc.settings import BmcSettings
from tests.support.needs import ROOT, absent, program
from tests.support.waiting import until_blocking

USER, PASSWORD = "admin", "open-sesame-7"
SYSTEM, CHASSIS = "/redfish/v1/Systems/1", "/redfish/v1/Chassis/1"
RESET, SESSIONS = f"{SYSTEM}/Actions/ComputerSystem.Reset", "/redfish/v1/SessionService/Sessions"


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Bmc:
    """`table` is the [bmc] table that reaches this BMC, and no other."""

    table: dict

    @property
    def settings(self):
        return BmcSettings(**self.table)

    def toml(self):
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.table.items())

    def _account(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "password").write_text(f"{PASSWORD}\n")
        return {"user": USER, "password_file": str(folder / "password")}


class IpmiSim(_Bmc):
    """`on_power_off` and `on_power_on` are shell commands. `sensors` are lines of bmc.emu.

    While it runs, ipmitool is on PATH.
    """

    def __init__(self, folder, *, on_power_off=":", on_power_on=":", sensors="", log_size=100):
        self.folder, self.port = folder, free_port(socket.SOCK_DGRAM)
        address = f"lanplus://127.0.0.1:{self.port}"
        self.table = {"ipmi": address, "cipher_suite": 3, **self._account(folder)}
        (folder / "state").mkdir()
        (folder / "power").write_text("1")
        (folder / "calls").touch()
        (folder / "chassis").write_text(f"""#!/bin/sh
cd '{folder}'
case "$*" in
  *"get power"*) echo "power:$(cat power)" ;;
  *"set power 0"*) echo 0 >power; echo "power 0" >>calls; {on_power_off} ;;
  *"set power 1"*) echo 1 >power; echo "power 1" >>calls; {on_power_on} ;;
esac
""")
        (folder / "chassis").chmod(0o755)
        (folder / "lan.conf").write_text(f"""name "bmc"
set_working_mc 0x20
startlan 1
  addr 127.0.0.1 {self.port}
  priv_limit admin
  allowed_auths_admin md5
  guid a123456789abcdefa123456789abcdef
endlan
chassis_control "{folder}/chassis"
user 2 true "{USER}" "{PASSWORD}" admin 10 md5
""")
        (folder / "bmc.emu").write_text(f"""mc_setbmc 0x20
mc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02
sel_enable 0x20 {log_size} 0x0a
{sensors}
mc_enable 0x20
""")

    def __enter__(self):
        path = f"{Path(program('ipmitool')).parent}{os.pathsep}{os.environ['PATH']}"
        command = [program("ipmi_sim"), "-c", "lan.conf", "-f", "bmc.emu", "-s", "state"]
        self._path = mock.patch.dict(os.environ, PATH=path)
        self._path.start()
        with (self.folder / "output").open("wb") as output:
            self._process = subprocess.Popen(
                command, cwd=self.folder, stdin=subprocess.PIPE, stdout=output, stderr=output
            )
        bound = f"0100007F:{self.port:04X}"
        until_blocking(lambda: self._has_ended() or bound in Path("/proc/net/udp").read_text())
        assert not self._has_ended(), (self.folder / "output").read_text()
        return self

    def __exit__(self, *_):
        self.kill()
        self._path.stop()

    def _has_ended(self):
        return self._process.poll() is not None

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()

    def console(self, line):
        """Give the simulator a command, such as sensor_set_bit. It takes effect a moment later."""
        self._process.stdin.write(f"{line}\n".encode())
        self._process.stdin.flush()

    def ipmitool(self, *words, check=True):
        login = f"-I lanplus -C 3 -H 127.0.0.1 -p {self.port} -U {USER} -f password".split()
        command = ["ipmitool", *login, *map(str, words)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=check)
        return done.stdout

    def log(self, sensor_type, sensor, offset, *, event_type=0x6F, asserted=True, check=True):
        """Add an entry to the event log. log(0x08, 0x51, 1) is a failed power supply."""
        event = (sensor_type, sensor, event_type | (not asserted) << 7, offset, 0xFF, 0xFF)
        self.ipmitool("raw", 0x0A, 0x44, 0, 0, 2, 0, 0, 0, 0, 0x20, 0, 4, *event, check=check)

    def power_calls(self):
        return (self.folder / "calls").read_text().splitlines()


class Sushy(_Bmc):
    """sushy-emulator with one fake system, which is on."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.table = {"redfish": f"http://127.0.0.1:{self.port}", "ipmi": "off"}
        folder.mkdir(parents=True, exist_ok=True)
        uuid = "27946b59-9e44-4fa7-8e91-f3527a1ef094"
        settings = {
            "STATE_DIR": str(folder),
            "FAKE_SYSTEMS": [{"uuid": uuid, "name": "n1", "power_state": "On", "nics": []}],
            "STORAGE": {
                uuid: [{"Id": "1", "Name": "RAID", "StorageControllers": [], "Drives": ["d0"]}]
            },
            "DRIVES": {
                (uuid, "1"): [
                    {"Id": "d0", "Name": "Disk", "CapacityBytes": 2**40, "Protocol": "SAS"}
                ]
            },
        }
        lines = (f"SUSHY_EMULATOR_{name} = {value!r}\n" for name, value in settings.items())
        (folder / "sushy.conf").write_text("".join(lines))

    def __enter__(self):
        python = ROOT / ".tools/environments/sushy/bin/python"
        if not python.exists():
            absent("sushy-tools is not installed; run .ci/install/redfish.sh")
        command = [python, "-m", "sushy_tools.emulator.main", "--fake", "-i", "127.0.0.1"]
        command += ["-p", str(self.port), "--config", self.folder / "sushy.conf"]
        with (self.folder / "output").open("wb") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output)
        until_blocking(self._answers)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "output").read_text()
        with suppress(httpx2.TransportError):
            return httpx2.get(f"{self.table['redfish']}/redfish/v1/", trust_env=False).is_success

    def resets(self):
        """How many reset actions it has accepted."""
        lines = (self.folder / "output").read_text().splitlines()
        return sum("ComputerSystem.Reset" in line and " 204 " in line for line in lines)


def ref(path):
    return {"@odata.id": path}


class RedfishServer(_Bmc):
    """Serves `resources` by path: a dict as JSON, a number as that status, or a function.

    The function gets the request's handler, and may call its `answer`. At first there is one
    system, which is on and can be power-cycled. `requests` lists each (method, path, body).
    `certificate` is a pair of files, the certificate and its key.
    """

    def __init__(self, folder, *, sessions=True, certificate=None):
        action = {"target": RESET, "ResetType@Redfish.AllowableValues": ["On", "PowerCycle"]}
        self.resources = {
            "/redfish/v1/": {
                "Systems": ref("/redfish/v1/Systems"),
                "Links": {"Sessions": ref(SESSIONS)} if sessions else {},
            },
            "/redfish/v1/Systems": {"Members": [ref(SYSTEM)]},
            SYSTEM: {
                "PowerState": "On",
                "Status": {"State": "Enabled", "Health": "OK"},
                "Actions": {"#ComputerSystem.Reset": action},
                "Links": {"Chassis": [ref(CHASSIS)]},
            },
            CHASSIS: {},
            RESET: 204,
        }
        self.requests, self.tokens = [], set()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _RedfishHandler)
        self._server.bmc = self
        self._server.handle_error = lambda *_: None  # clients hang up on what is too long
        address = f"{'https' if certificate else 'http'}://127.0.0.1:{self._server.server_port}"
        self.table = {"redfish": address, "ipmi": "off", **self._account(folder)}
        if certificate:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(*certificate)
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def sent(self, method, path):
        """The bodies of such requests so far."""
        return [body for *request, body in self.requests if request == [method, path]]


class _RedfishHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        bmc, data = self.server.bmc, self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = json.loads(data) if data else None
        bmc.requests.append((self.command, self.path, body))
        basic = f"Basic {b64encode(f'{USER}:{PASSWORD}'.encode()).decode()}"
        is_known = self.headers["X-Auth-Token"] in bmc.tokens
        is_known |= self.headers["Authorization"] == basic
        resource = bmc.resources.get(self.path, 404)
        if self.path == SESSIONS and SESSIONS not in bmc.resources:
            self._open_session(body)
        elif not is_known and self.path not in ("/redfish/v1/", SESSIONS):
            self.answer(401)
        elif self.command == "DELETE":
            bmc.tokens.discard(self.headers["X-Auth-Token"])
            self.answer(204)
        elif callable(resource):
            resource(self)
        elif isinstance(resource, int):
            self.answer(resource)
        else:
            self.answer(200, resource)

    do_POST = do_DELETE = do_GET

    def _open_session(self, body):
        if body != {"UserName": USER, "Password": PASSWORD}:
            return self.answer(401)
        self.server.bmc.tokens.add(token := secrets.token_hex(8))
        return self.answer(201, {}, {"X-Auth-Token": token, "Location": f"{SESSIONS}/1"})

    def answer(self, status, body=b"", headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
