"""hccn_tool comes with the driver, so a script in its place prints what MindCluster documents."""

import asyncio
from dataclasses import dataclass, field

import pytest

from ftbus.errors import InvalidInput
from ftbus.events.catalog.npu import Chip
from ftbus_agents.host.engine import RuleEngine
from ftbus_agents.host.file import read_health_file
from ftbus_agents.host.links import source as links
from ftbus_agents.host.links.output import optics_trouble
from ftbus_agents.host.links.source import ROUNDS_BETWEEN_DETAILS, LinkSource
from ftbus_agents.host.local import LocalHost
from ftbus_agents.host.trial import read_sources_once
from ftbus_agents.npu.driver.config import RealChips, SimulatedChips
from ftbus_agents.npu.driver.interface import DriverError, HccsPort
from tests.host.watcher import NO_PAUSE, Watcher, open_at_end
from tests.support.needs import outside_data

CYCLE = ROUNDS_BETWEEN_DETAILS  # in this many rounds, each detail is read once
LINK_DOWN = 0x81078603
THRESHOLDS = """
TxPower High Thres   : 3.5481 mW
TxPower Low Thres    : 0.2818 mW
RxPower High Thres   : 3.5481 mW
RxPower Low Thres    : 0.1445 mW
Temp High Thres      : 70 C
Temp Low Thres       : -5 C
"""
PORTS_OF_950 = """
+--------+--------+--------+----------+-------------+------------+
| UdieID | PortID | Speed  | PortType | Link Status | Media Type |
+--------+--------+--------+----------+-------------+------------+
| 0      | 4      | 400    | UB       | {}          | Optical    |
| 1      | 5      | 200    | UB       | DOWN        | Electrical |
+--------+--------+--------+----------+-------------+------------+
"""
OPTICS_OF_950 = """
| NPU | Optical | Items              | Value  | HighAlarm | HighWarn | LowWarn | LowAlarm |
+-----+---------+--------------------+--------+-----------+----------+---------+----------+
| 7   | 0       | TxPower Lane0(dBm) | 1.20   | 5.00      | 4.00     | -4.00   | -6.00    |
|     |         | RxPower Lane0(dBm) | -14.50 | 5.00      | 4.00     | -8.00   | -10.00   |
|     |         | RxPower Lane1(dBm) | -40.00 | 5.00      | 4.00     | -8.00   | -10.00   |
|     |         | RxPower Lane2(dBm) | -      | -         | -        | -       | -        |
"""


@dataclass(eq=False)
class HostWithChips(LocalHost):
    """Stands for the agent and its monitor."""

    codes: dict = field(default_factory=dict)
    hccs: dict = field(default_factory=dict)
    hccs_readings: int = 0

    def ask_driver(self, call, timeout_s):
        return asyncio.run(call(self))

    async def active_codes(self):
        return self.codes

    async def hccs_ports(self, devices):
        self.hccs_readings += 1
        return {device: self.hccs.get(device, []) for device in devices}


class Node(Watcher):
    """Its hccn_tool runs the file that is named after the arguments. Every link is up at first."""

    def __init__(self, folder, count=2, family="910B"):
        super().__init__(folder, LinkSource, table=NO_PAUSE, host=HostWithChips, round_s=120)
        self.folder, group = folder, tuple(range(count))
        self.host.known_chips = [
            Chip(device=n, logic_id=n + 7, card=n, family=family, reset_group=group) for n in group
        ]
        self.host.codes = dict.fromkeys(group, frozenset())
        (folder / "hccn_tool").write_text(f"""#!/bin/sh
cd '{folder}'
echo "$*" >>calls
if [ -e "./$*" ]; then . "./$*"; else echo "not supported"; exit 1; fi
""")
        (folder / "hccn_tool").chmod(0o755)
        for device in group:
            self.link("UP", device)

    def prints(self, arguments, text):
        (self.folder / arguments).write_text(f"echo '{text}'")

    def says(self, option, text, device=0):
        self.prints(f"-i {device} {option} -g", text)

    def link(self, status, device=0):
        self.says("-link", f"link status: {status}", device)

    def came_up(self, times):
        self.says("-link_stat", f"[devid 0]link up count       : {times}")

    def calls(self):
        """Those since this was last asked."""
        (log := self.folder / "calls").touch()
        lines = log.read_text().splitlines()
        log.unlink()
        return lines


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.mark.data
def test_the_sample_is_scanned():
    found = open_at_end(
        LinkSource, "hccn", outside_data("node-health/ascend/hccn-optics-fault.txt")
    )
    assert {code: (fault.device, fault.impact) for code, fault in found.items()} == {
        "link/optics": (0, "avoid"),
        "link/flap": (0, "note"),
        "link/unreachable": (0, "note"),
    }
    assert found["link/optics"].description == (
        "Tx Power0 is 4.4035 mW (most 3.5481); Rx Power1 is 0.0054 mW (least 0.1445); "
        "Rx Los Flag is 0xff; Rx LoL Flag is 0xff"
    )
    assert found["link/flap"].count == 1
    assert "Socket failed" in found["link/unreachable"].description


def test_a_transcript_is_judged_by_its_changes(tmp_path):
    (tmp_path / "saved").write_text(f"""
$ hccn_tool -i 1 -link_stat -g
[device 1]link up count : 1
[device 1]    Tue Jun  6 16:32:12 2023    LINK DOWN
[device 1]    Tue Jun  6 16:31:55 2023    LINK UP
$ hccn_tool -i 2 -link_stat -g
[device 2]link up count : 0
$ hccn_tool -i 2 -optical -g
Rx Power0 : 0.002 mW {THRESHOLDS}
$ hccn_tool -i 3 -stat -g
mac_rx_bad_pkt_num:5000
$ hccn_tool -i 4 -stat -g
mac_rx_bad_pkt_num:5000
$ hccn_tool -i 4 -stat -g
mac_rx_bad_pkt_num:7000
""")
    found = open_at_end(LinkSource, "hccn", tmp_path / "saved")
    assert {code: f.device for code, f in found.items()} == {"link/down": 1, "link/bad-frames": 4}
    (tmp_path / "saved").write_text("link status: DOWN\n")
    with pytest.raises(InvalidInput, match="no command line"):
        open_at_end(LinkSource, "hccn", tmp_path / "saved")


@pytest.mark.parametrize(
    ("text", "troubles"),
    [
        ("Rx Power0 : 0.1445 mW\nTx Power7 : 3.5481 mW\ntemperature : -3 C", []),
        ("Rx Power0 : NA\nTx Power0 : not supported\ntemperature :", []),
        ("Rx Power3 : 0.0001 mW\nTx Power3 : 0.0000 mW\nRx Los Flag : 0xc", []),  # unused lanes
        ("Tx Power7 : 0.1 mW\nRx Los Flag : 0x0", ["Tx Power7 is 0.1 mW (least 0.2818)"]),
        ("temperature : 81 C", ["temperature is 81 C (most 70)"]),
        ("Vcc : 3262.90 mV\nVcc High Thres : 0.00 mV\nVcc Low Thres : 0.00 mV", []),  # copper
        (OPTICS_OF_950, ["RxPower Lane0 is -14.5 dBm (least -10)"]),
    ],
)
def test_each_lane_is_judged_by_the_modules_own_thresholds(text, troubles):
    assert optics_trouble(text + THRESHOLDS) == troubles


def test_only_a_link_that_was_up_can_be_down(node):
    node.link("DOWN", device=1)
    node.says("-optical", f"Rx Power0 : 0.002 mW {THRESHOLDS}", device=1)
    assert node.read() == {}
    node.restart(rebooted=True)
    node.link("DOWN")
    assert node.read(1) == {}
    assert node.read(1) == {"link/down": "hold"}
    assert (node.fault("link/down").device, node.fault("link/down").component) == (0, "chip0/roce")
    node.link("UP")
    assert node.read(1) == {}
    node.link("DOWN")
    assert node.read() == {"link/down": "hold"}
    node.pardon()  # it was unplugged on purpose
    assert node.read() == {} and not node.report.unreadable


def test_the_chips_own_code_speaks_for_a_dead_link(node):
    node.says("-optical", f"Rx Power0 : 0.01 mW {THRESHOLDS}")
    assert node.read() == {"link/optics": "avoid"}
    node.link("DOWN")
    node.host.codes[0] = frozenset({LINK_DOWN})
    assert node.read(3) == {}
    assert node.pages() == []


def test_flaps_and_errors_are_judged_by_their_rise(node):
    node.came_up(40)
    node.says("-stat", "packet statistics:\nmac_rx_bad_pkt_num:90000\nroce_tx_err_pkt_num:90000")
    assert node.read(CYCLE) == {}
    node.came_up(41)
    node.says("-stat", "mac_rx_bad_pkt_num:90999\nroce_tx_err_pkt_num:5")
    assert node.read(CYCLE) == {"link/flap": "note"}
    node.came_up(43)
    node.says("-stat", "mac_rx_bad_pkt_num:91000\nroce_tx_err_pkt_num:50000")
    expected = {"link/flap": "avoid", "link/bad-frames": "avoid", "link/roce-errors": "note"}
    assert node.read(CYCLE) == expected
    node.ahead_s += 6 * 3600
    assert node.read(1) == {}


def test_a_probe_address_that_was_never_reached_is_no_fault(node):
    for status, expected in [("Fail", {}), ("Success", {}), ("Fail", {"link/unreachable": "note"})]:
        node.says("-net_health", f"net health status: {status}")
        assert node.read(CYCLE) == expected


@pytest.mark.parametrize("why", ["reset", "dropped"])
def test_a_chip_that_is_away_is_not_asked_or_blamed(node, why):
    node.came_up(1)
    node.read(1)
    node.calls()
    node.link("DOWN")
    if why == "reset":
        node.host.out_of_service = [0]
    else:
        del node.host.codes[0]
    assert node.read(CYCLE) == {}
    assert {call.split()[1] for call in node.calls()} == {"1"}
    node.link("UP")
    node.came_up(9)
    node.host.out_of_service, node.host.codes[0] = [], frozenset()
    assert node.read(CYCLE) == {}


@pytest.mark.parametrize(
    ("script", "reason"),
    [("echo Failed >&2; exit 3", "status 3: Failed"), ("echo what", "no link status")],
)
def test_a_tool_that_fails_neither_opens_nor_closes_a_fault(node, script, reason):
    node.read(1)
    node.link("DOWN")
    node.read()
    node.link("DOWN", device=1)
    node.read(1)
    for device in (0, 1):
        (node.folder / f"-i {device} -link -g").write_text(script)
    node.read()
    assert node.fault("link/down").device == 0
    assert reason in node.report.unreadable["chip1"]


def test_a_chip_on_which_the_tool_hangs_is_left_alone_for_a_while(node, monkeypatch):
    node.sources[0].every_s = 120
    (node.folder / "-i 0 -link -g").write_text("exec /bin/sleep 600")
    node.host.known_chips, both = node.host.known_chips[:1], node.host.known_chips
    with monkeypatch.context() as patch:
        patch.setattr(links, "TOOL_TIMEOUT_S", 0.1)
        node.read(1)
    node.host.known_chips = both
    node.calls()
    assert node.read() == {}
    assert "did not answer" in node.report.unreadable["chip0"]
    assert {call.split()[1] for call in node.calls()} == {"1"}


def test_sixteen_chips_cost_a_bounded_number_of_processes_and_all_get_their_turn(tmp_path):
    node, asked = Node(tmp_path, 16, "910A3"), []
    for _ in range(CYCLE):
        node.read(1)
        calls = node.calls()
        assert len(calls) <= 32
        asked += (call for call in calls if " -link " not in call)
    assert len(asked) == len(set(asked)) == 16 * 4
    assert node.host.hccs_readings == 1


def test_a_950_is_asked_by_logic_id_die_and_port(tmp_path):
    node = Node(tmp_path, 1, "950")
    node.prints("-g -dev_info -i 7", PORTS_OF_950.format("UP"))
    node.prints("-g -optical -i 7 -u 0 -p 4", OPTICS_OF_950)
    assert node.read() == {"link/optics": "avoid"}
    assert "-g -stat -i 7 -u 0 -p 4" in node.calls()
    node.prints("-g -dev_info -i 7", PORTS_OF_950.format("DOWN"))
    node.host.out_of_service = [5]  # its neighbour
    assert "link/down" not in node.read()
    node.host.out_of_service = []
    assert node.read() == {"link/down": "hold"}
    assert node.fault("link/down").component == "chip0/u0p4"
    node.host.codes[0] = frozenset({0x81B18603})
    assert node.read(1) == {}
    node.prints("-g -dev_info -i 7", PORTS_OF_950.format("UP"))
    assert node.read(1) == {"link/flap": "note"}
    assert node.host.hccs_readings == 0


def test_hccs_ports_are_compared_with_their_best(node):
    node.host.hccs[1] = [HccsPort(1, 4, 10**6), HccsPort(2, 4, None), HccsPort(3, 0, 0)]
    assert node.read(CYCLE) == {}
    node.host.hccs[1] = [HccsPort(1, 2, 10**6 + 1000), HccsPort(2, 0, None), HccsPort(3, 0, 10**6)]
    node.host.out_of_service = [0]  # the chip at the far end
    assert node.read(CYCLE) == {}
    node.host.out_of_service = []
    del node.host.codes[0]  # it has dropped
    assert node.read(CYCLE) == {}
    node.host.codes[0] = frozenset()
    expected = {"link/hccs-narrow": "avoid", "link/hccs-down": "hold"}
    assert node.read() == expected
    assert node.fault("link/hccs-narrow").component == "chip1/hccs1"
    node.host.hccs[1] = DriverError("dcmi_get_device_info", "no answer in 10 s")
    assert node.read() == expected and "no answer" in node.report.unreadable["chip1 hccs"]
    node.host.hccs[1] = [HccsPort(1, 4, 10**7), HccsPort(2, None, None)]
    assert node.read(1) == {"link/hccs-errors": "avoid"}


def test_the_source_is_absent_without_the_tool_or_such_chips(tmp_path, monkeypatch):
    assert Node(tmp_path).sources[0].why_absent() is None
    assert "no links" in Node(tmp_path, family="310P").sources[0].why_absent()
    monkeypatch.setattr(links, "find_tool", lambda: None)
    assert "no hccn_tool" in Node(tmp_path).sources[0].why_absent()


async def test_health_check_loads_the_driver_for_the_links(node, tmp_path):
    (tmp_path / "health.toml").write_text('root = "."\nsources = ["links", "mounts"]')
    file = read_health_file(tmp_path / "health.toml")
    node.says("-optical", f"present : present\nRx Power0 : 0.0054 mW{THRESHOLDS}")
    engine = RuleEngine(file.rules, snapshot=True)
    await read_sources_once(file, engine, SimulatedChips("910B", tmp_path / "chips", "n1"))
    assert list(engine.faults()) == [("link/optics", "chip0/roce")]
    outcomes = await read_sources_once(file, engine, RealChips(tmp_path / "none.so"))
    assert [name for name, outcome in outcomes.items() if outcome.failure] == ["links"]
