import pytest

from ftbus.errors import InvalidInput
from ftbus_agents.host.bmc.eventlog import SelInfo, SelState
from ftbus_agents.host.bmc.sel import SelEntry, parse_sel
from ftbus_agents.host.bmc.source import BmcSource
from tests.host.watcher import open_at_end
from tests.support.bmc import PASSWORD, IpmiSim
from tests.support.needs import outside_data
from tests.support.waiting import until_blocking

PROCESSOR, SUPPLY, MEMORY, BUS = 0x07, 0x08, 0x0C, 0x13


@pytest.fixture
def scanned(tmp_path):
    def descriptions(*events):
        lines = (f"{n:4x} | 01/02/26 | 03:04:05 UTC | {event}\n" for n, event in enumerate(events))
        (tmp_path / "sel").write_text("".join(lines))
        found = open_at_end(BmcSource, "sel", tmp_path / "sel")
        return {code: fault.description for code, fault in found.items()}

    return descriptions


@pytest.mark.data
def test_the_samples_are_scanned():
    found = open_at_end(BmcSource, "sel", outside_data("node-health/sel/ipmi-sim.txt"))
    assert {code: fault.description for code, fault in found.items()} == {
        "bmc/failed/power": "Power Supply #0x51: Failure detected",
        "bmc/failed/fan": "Fan #0x30: Lower Critical going low",
        "bmc/redundancy-lost/fan": "Fan #0x31: Redundancy Lost",
        "bmc/failed/memory": "Memory #0x53: Uncorrectable ECC",
        "bmc/failed/bus": "Critical Interrupt #0x90: Bus Fatal Error",
        "bmc/failed/processor": "Processor #0x60: IERR",
    }
    found = open_at_end(BmcSource, "sel", outside_data("node-health/sel/gcm.txt"))
    impacts = {code: fault.impact for code, fault in found.items()}
    assert impacts == {"bmc/warning/voltage": "note", "bmc/failed/bus": "hold"}


@pytest.mark.parametrize(
    "events",
    [
        ["Power Supply #0x51 | Presence detected | Asserted"],
        ["Power Supply #0x51 | Failure detected | Deasserted"],
        ["Power Unit #0x01 | AC lost | Asserted", "Power Unit #0x01 | Power off/down | Asserted"],
        ["Event Logging Disabled #0x07 | Log area reset/cleared | Asserted"],
        ["Physical Security #0x73 | General Chassis intrusion | Asserted"],
        ["Processor #0x60 | State Asserted | Asserted", "Unknown #0xff |  | Asserted"],
        ["OEM record c1 | 000157 | 0102030405"],
        ["Fan #0x31 | Redundancy Lost | Asserted", "Fan #0x31 | Fully Redundant | Asserted"],
        [
            "Voltage #0x02 | Transition to Critical from less severe | Asserted",
            "Voltage #0x02 | Transition to OK | Asserted",
        ],
        [
            "Temperature #0x32 | Upper Critical going high | Asserted",
            "Temperature #0x32 | Upper Critical going low  | Asserted",
        ],
        [
            "Fan FAN3 | Lower Critical going low  | Asserted | Reading 0 < Threshold 500 RPM",
            "Fan FAN3 | Lower Critical going low  | Asserted | Reading 0 < Threshold 500 RPM",
            "Fan FAN3 | Lower Critical going low  | Deasserted | Reading 900 > Threshold 500 RPM",
        ],
        ["Memory #0x53 | Correctable ECC | Asserted"] * 9,
    ],
)
def test_these_leave_no_fault(scanned, events):
    assert scanned(*events) == {}


@pytest.mark.parametrize(
    ("events", "code"),
    [
        (["Memory | Uncorrectable ECC (DIMMA1) | Asserted | CPU 0 DIMM 1"], "bmc/failed/memory"),
        (["Memory #0x53 | Correctable ECC | Asserted"] * 10, "bmc/corrected/memory"),
        (["Critical\xa0Interrupt #0x90\t|  Bus Fatal  Error | Asserted"], "bmc/failed/bus"),
        (["Drive Slot / Bay #0xa0 | Drive Fault () | Asserted"], "bmc/failed/drive"),
        (["Fan #0x30 | Upper Critical going high | Asserted"], "bmc/warning/fan"),
        (["Temperature #0x01 | Lower Critical going low  | Asserted"], "bmc/warning/temperature"),
        (
            [
                "Power Unit #0x02 | Redundancy Lost | Asserted",
                "Power Unit #0x02 | Non-Redundant: Insufficient Resources | Asserted",
                "Power Unit #0x02 | Redundancy Lost | Deasserted",
                "Power Unit #0x02 | Fully Redundant | Deasserted",
            ],
            "bmc/insufficient/power",
        ),
        (
            [
                "Power Supply #0x51 | Failure detected | Asserted",
                "Power Supply #0x51 | Power Supply AC lost | Deasserted",
                "Power Supply #0x52 | Failure detected | Deasserted",
            ],
            "bmc/failed/power",
        ),
    ],
)
def test_these_leave_one_fault(scanned, events, code):
    assert list(scanned(*events)) == [code]


def test_corrected_errors_are_counted_by_their_dates(tmp_path):
    line = "{0:4x} | 01/{0:02}/2026 | 03:04:05 | Memory #0x53 | Correctable ECC | Asserted\n"
    (tmp_path / "sel").write_text("".join(map(line.format, range(1, 21))))
    assert open_at_end(BmcSource, "sel", tmp_path / "sel") == {}


def test_an_empty_log_is_no_error_but_another_file_is(tmp_path):
    (tmp_path / "sel").write_text("SEL has no entries\n")
    assert open_at_end(BmcSource, "sel", tmp_path / "sel") == {}
    (tmp_path / "sel").write_text("[    0.0] Linux version 6.1\n")
    with pytest.raises(InvalidInput, match="ipmitool sel list"):
        open_at_end(BmcSource, "sel", tmp_path / "sel")


def test_a_record_with_no_date_is_an_entry_too():
    assert [each.id for each in parse_sel(["  1f | Linux kernel panic: Fatal excep"])] == [0x1F]


def entries(*ids, when="then"):
    return [SelEntry(number, when, "Memory", "Uncorrectable ECC") for number in ids]


@pytest.mark.parametrize(
    ("listed", "erased_at", "new"),
    [
        (entries(1, 2, 3, 4), 7, [4]),
        (entries(1, 2, 3, 4, when="in another time zone"), 7, [4]),
        (entries(3, 4, 5), 7, [4, 5]),  # it has wrapped
        (entries(3, 4, 5), 8, [4, 5]),  # and this BMC calls that an erasure
        (entries(1, 2, 3, when="later"), 8, [1, 2, 3]),  # cleared, and the same happened again
        (entries(1, when="later"), 7, [1]),  # cleared, on a BMC that keeps no time of it
        (entries(11, 12, 13), 7, None),  # there is no telling
    ],
)
def test_the_place_in_the_log_is_found_again(listed, erased_at, new):
    state = SelState(SelInfo(3, 0, 7, 0), entries(3)[0])
    unread = state.unread(SelInfo(len(listed), 0, erased_at, 0), listed)
    assert (unread and [each.id for each in unread]) == new


def supply_sensor(number, failed):
    no_events = f" {'0' * 15}" * 4
    return (
        f"sensor_add 0x20 0 {number} {SUPPLY} 0x6f\n"
        f"sensor_set_event_support 0x20 0 {number} enable scanning none{no_events}\n"
        f"sensor_set_bit 0x20 0 {number} 1 {failed:d} 0\n"
    )


@pytest.mark.ipmi
def test_an_assertion_lasts_until_its_end_a_reboot_or_a_release(tmp_path, watch):
    with IpmiSim(tmp_path) as bmc:
        watched = watch(bmc.table)
        assert watched.read(1) == {}
        assert not watched.report.unreadable, "an empty log, and no Huawei BMC, are no errors"
        bmc.log(SUPPLY, 0x51, 1)
        bmc.log(SUPPLY, 0x52, 1)
        assert watched.read() == {"bmc/failed/power": "avoid"}
        bmc.log(SUPPLY, 0x51, 1, asserted=False)
        watched.restart()
        watched.read(1)
        assert (
            watched.fault("bmc/failed/power").description == "Power Supply #0x52: Failure detected"
        )
        bmc.ipmitool("sel", "clear")
        bmc.log(PROCESSOR, 0x60, 0)
        assert watched.read(1) == {"bmc/failed/power": "avoid", "bmc/failed/processor": "drain"}
        ways = [watched.fault(f"bmc/failed/{part}").closes_by for part in ("power", "processor")]
        assert ways == ["probe", "reboot"]
        bmc.log(MEMORY, 0x53, 1)  # it crashes the node, and is first read in the next boot
        watched.restart(rebooted=True)
        assert watched.read(1) == {"bmc/failed/memory": "drain"}
        watched.pardon()
        assert watched.read(1) == {}
        assert len(bmc.ipmitool("sel", "list").splitlines()) == 2
        assert watched.pages() == ["bmc/failed/power", "bmc/failed/processor", "bmc/failed/memory"]


@pytest.mark.ipmi
def test_old_entries_count_only_if_their_sensors_agree(tmp_path, watch):
    with IpmiSim(tmp_path, sensors=supply_sensor(0x51, True) + supply_sensor(0x52, False)) as bmc:
        for event in [(SUPPLY, 0x51, 1), (SUPPLY, 0x52, 1), (PROCESSOR, 0x60, 0)]:
            bmc.log(*event)
        watched = watch(bmc.table)
        assert watched.read() == {"bmc/failed/power": "avoid", "bmc/log-history": "note"}
        assert (
            watched.fault("bmc/failed/power").description == "Power Supply #0x51: Failure detected"
        )
        assert watched.fault("bmc/log-history").description.endswith(": Processor #0x60: IERR")
        watched.pardon()
        watched.restart(rebooted=True)
        watched.ahead_s += 86400
        assert watched.read(1) == {"bmc/failed/power": "avoid"}
        bmc.console("sensor_set_bit 0x20 0 0x51 1 0 0")  # mended, and nothing is logged
        until_blocking(lambda: watched.read(1) == {})


@pytest.mark.ipmi
def test_a_full_log_is_a_note_and_our_own_reset_is_no_bus_error(tmp_path, watch):
    with IpmiSim(tmp_path, log_size=2) as bmc:
        watched = watch(bmc.table)
        watched.host.out_of_service = [3]
        watched.read(1)
        watched.host.out_of_service = []
        for _ in range(3):
            bmc.log(BUS, 0x90, 0x0A, check=False)
        assert watched.read() == {"bmc/log-full": "note"}
        assert "Bus Fatal Error" in bmc.ipmitool("sel", "list")


@pytest.mark.ipmi
def test_a_bmc_that_refuses_us_keeps_its_faults_and_is_not_hammered(tmp_path, watch):
    with IpmiSim(tmp_path) as bmc:
        watched = watch(bmc.table | {"every": "60s"})
        watched.read(1)
        bmc.log(MEMORY, 0x53, 1)
        watched.read(1)
        (tmp_path / "password").write_text("outdated")
        assert watched.read(1) == {"bmc/failed/memory": "drain"}
        assert "Unable to establish" in watched.report.unreadable["sel"]
        (tmp_path / "password").write_text(PASSWORD)
        watched.read(1)
        assert "sel" in watched.report.unreadable
