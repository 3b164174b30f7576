"""No simulator has Huawei's command, so a script in ipmitool's place gives NodeD's layout."""

import json

import pytest
from pydantic import ValidationError

from ftbus_agents.host.bmc.alarms import DEFAULT_GRADES, read_grades
from ftbus_agents.host.bmc.source import BmcSourceSettings
from tests.support.bmc import CHASSIS, PASSWORD, IpmiSim, ref
from tests.support.needs import outside_data

SUPPLY, FAN, SYSTEM, NPU = 0x03, 0x04, 0x2C, 0x56
DEVICE_ID, SEL_INFO = "raw 0x06 0x01", "raw 0x0a 0x40"
ALARMS = "raw 0x30 0x94 0xdb 0x07 0x00 0x40 0x00 {:#04x} 0x00 0x0e 0xff"
REJECTION = "Unable to send RAW command (channel=0x0 netfn=0x30 lun=0x0 cmd=0x94 rsp={})"


class ScriptedIpmitool:
    """Prints the file that is named after the command, or else answers "Invalid command"."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "ipmitool").write_text(f"""#!/bin/sh
cd '{folder}'
echo "$*" >>calls
while [ "$1" != raw ] && [ "$1" != sel ]; do shift; done
[ -e "$*.error" ] && /bin/cat "$*.error" >&2
[ -e "$*" ] && exec /bin/cat "$*"
[ -e "$*.error" ] || echo "{REJECTION.format("0xc1")}" >&2
exit 1
""")
        (folder / "ipmitool").chmod(0o755)
        self.answer(DEVICE_ID, "01 81 03 01 02 bf db 07 00 0f 0f")
        self.set_log()
        self.set_alarms()

    def answer(self, command, text):
        (self.folder / command).write_text(text)

    def set_log(self, *events):
        self.answer(SEL_INFO, f"51 {len(events):02x} 00 ff ff" + " 00" * 9)
        lines = (f"{n:4x} | 01/02/26 | 03:04:05 UTC | {event}\n" for n, event in enumerate(events))
        self.answer("sel list", "".join(lines))

    def set_alarms(self, *alarms):
        for first in range(0, max(1, len(alarms)), 14):
            page = alarms[first : first + 14]
            reply = bytes([0xDB, 7, 0, len(alarms), 0, len(page), 15])
            for code, device_type, number in page:
                reply += (
                    bytes.fromhex(code)[::-1] + b"time" + bytes([2, device_type, number]) + b"rest"
                )
            rows = (reply[at : at + 16].hex(" ") for at in range(0, len(reply), 16))
            self.answer(ALARMS.format(first), "".join(f" {row}\n" for row in rows))

    def calls(self):
        return (self.folder / "calls").read_text()


@pytest.fixture
def tool(tmp_path, monkeypatch):
    for folder in ("bin", "dev"):
        (tmp_path / folder).mkdir()
    (tmp_path / "dev/ipmi0").touch()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))  # so the real one cannot run
    return ScriptedIpmitool(tmp_path / "bin")


def grades_file(folder, **lists):
    (folder / "noded.json").write_text(json.dumps({"FaultTypeCode": lists}), "utf-8-sig")
    return folder / "noded.json"


@pytest.mark.data
def test_the_default_grades_are_those_of_nodeds_file():
    grades = read_grades(outside_data("node-health/ascend/NodeDConfiguration.json"))
    assert [list(grades.values()).count(each) for each in ("note", "hold", "abort")] == [7, 51, 1]
    assert {code: grade for code, grade in grades.items() if grade != "note"} == DEFAULT_GRADES


def test_alarms_are_graded_page_after_page_and_end_when_they_are_gone(tool, watch):
    watched = watch({})
    tool.set_alarms(*(("0300000D", SUPPLY, n) for n in range(14)), ("2C000031", SYSTEM, 255))
    assert watched.read(1) == {"bmc/alarm/0300000D": "note", "bmc/failed/board": "abort"}
    assert watched.fault("bmc/failed/board").description == "Huawei alarm 2C000031 on system 255"
    tool.set_alarms(("01000017", 0x01, 3), ("ABCD0001", 0xEE, 1))
    assert watched.read(1) == {"bmc/failed/memory": "hold", "bmc/alarm/ABCD0001": "note"}
    tool.set_alarms()
    assert watched.read(1) == {}
    assert tool.calls().startswith("-I open ")


def test_one_dead_fan_seen_three_ways_is_one_page(tool, server, watch, tmp_path):
    grades = grades_file(tmp_path, PreSeparateFaultCodes=["0400000f"], NotHandleFaultCodes=None)
    watched = watch(server.table | {"ipmi": "in-band", "noded_config": grades})
    watched.read(1)
    fan = {"Name": "Fan 2", "Status": {"State": "Enabled", "Health": "Critical"}}
    server.resources |= {CHASSIS: {"Thermal": ref("/thermal")}, "/thermal": {"Fans": [fan]}}
    tool.set_log(failure := "Fan #0x32 | Lower Critical going low  | Asserted")
    tool.set_alarms(("0400000F", FAN, 2))
    assert watched.read() == {"bmc/failed/fan": "hold"}
    assert watched.fault("bmc/failed/fan").description == (
        "Fan #0x32: Lower Critical going low; Huawei alarm 0400000F on fan 2; "
        "Fan 2 has health Critical"
    )
    fan["Status"]["Health"] = "OK"
    tool.set_log(failure, failure.replace("Asserted", "Deasserted"))
    assert watched.read() == {"bmc/failed/fan": "hold"}
    tool.set_alarms()
    assert watched.read(1) == {}
    assert watched.pages() == ["bmc/failed/fan"]


def test_an_alarm_does_not_soften_what_the_log_shows(tool, watch):
    (watched := watch({})).read(1)
    tool.set_log("Memory #0x53 | Uncorrectable ECC | Asserted")
    tool.set_alarms(("01000017", 0x01, 3))
    assert watched.read(1) == {"bmc/failed/memory": "drain"}


def test_a_card_that_we_are_resetting_raises_no_new_alarm(tool, watch):
    (watched := watch({})).read(1)
    tool.set_alarms(("08000001", 0x08, 1), ("56000001", NPU, 1))
    watched.host.out_of_service = [0]
    assert watched.read() == {}
    watched.host.out_of_service = []
    assert watched.read() == {"bmc/failed/bus": "hold", "bmc/alarm/56000001": "note"}


def test_another_vendors_bmc_is_never_sent_huaweis_command(tool, watch):
    tool.answer(DEVICE_ID, "20 81 03 01 02 bf a2 02 00 00 01")
    (watched := watch({})).read()
    assert "0x94" not in tool.calls() and not watched.report.unreadable


@pytest.mark.ipmi
def test_invalid_command_means_that_the_bmc_is_not_huaweis(tmp_path, watch):
    with IpmiSim(tmp_path) as bmc:
        watched = watch(bmc.table | {"noded_config": grades_file(tmp_path, SeparateFaultCodes=[])})
        assert watched.read(1) == {} and not watched.report.unreadable


@pytest.mark.parametrize("reply", ["", "db 07 00 01 00 01 0f 31 00 00 2c", "words", "0xc0", "0xc1"])
def test_a_reply_that_is_not_understood_changes_nothing(tool, watch, reply):
    tool.set_alarms(("0D000001", 0x0D, 1))
    (watched := watch({})).read(1)
    tool.answer(ALARMS.format(0), reply)
    if reply.startswith("0x"):
        (tool.folder / ALARMS.format(0)).unlink()
        tool.answer(f"{ALARMS.format(0)}.error", REJECTION.format(reply))
    assert watched.read(1) == {"bmc/failed/board": "hold"}
    assert list(watched.report.unreadable) == ["alarms"]


def test_a_listing_that_breaks_off_is_read_again(tool, watch):
    (watched := watch({})).read(1)
    events = [f"Processor #0x60 | IERR | {each}" for each in ("Asserted", "Deasserted")]
    tool.set_log(events[0])
    tool.answer(SEL_INFO, "51 02 00 ff ff" + " 00" * 9)
    tool.answer("sel list.error", "Get SEL Entry 2 command failed")
    assert watched.read(1) == {}
    assert watched.report.unreadable == {"sel": "ipmitool: Get SEL Entry 2 command failed"}
    tool.set_log(*events)
    assert watched.read(3) == {} and not watched.report.unreadable
    assert tool.calls().count("sel list") == 2, "a log that has not changed was listed"


@pytest.mark.parametrize("reply", ["00 e0 00", "00 80 00", "00", None])
def test_a_sensor_that_cannot_say_ends_no_assertion(tool, watch, reply):
    (watched := watch({})).read(1)
    tool.set_log("Power Supply #0x51 | Failure detected | Asserted")
    if reply:  # its reading is unavailable, it is not scanned, or the reply is cut short
        tool.answer("raw 0x04 0x2d 0x51", reply)
    else:
        tool.answer("raw 0x04 0x2d 0x51.error", REJECTION.format("0xc3"))
    assert watched.read() == {"bmc/failed/power": "avoid"}
    tool.answer("raw 0x04 0x2d 0x51", "00 c0 01 80")  # only its presence
    assert watched.read(1) == {}


def test_the_password_is_on_no_command_line(tool, server, watch):
    watch(server.table | {"ipmi": "lanplus://127.0.0.1:9"}).read(1)
    assert f"-f {server.table['password_file']} " in tool.calls() and PASSWORD not in tool.calls()


def test_a_host_with_no_bmc_or_no_ipmitool_has_no_such_source(tool, watch, tmp_path):
    [source] = watch({}).sources
    assert source.why_absent() is None
    (tool.folder / "ipmitool").unlink()
    assert source.why_absent() == "ipmitool is not installed"
    (tmp_path / "dev/ipmi0").unlink()
    assert "no /dev/ipmi0" in source.why_absent()


@pytest.mark.parametrize(
    ("lists", "reason"),
    [
        ({}, "not a NodeDConfiguration.json"),
        ({"SeparateCodes": []}, "'SeparateCodes' is not one of"),
        ({"SeparateFaultCodes": "2C000031"}, "must be a list"),
        ({"SeparateFaultCodes": [31]}, "8 hex digits"),
    ],
)
def test_a_bad_file_of_grades_is_refused_with_the_health_file(tmp_path, lists, reason):
    with pytest.raises(ValidationError, match=reason):
        BmcSourceSettings(noded_config=grades_file(tmp_path, **lists))
