import json
import logging
import subprocess
import sys

import pytest

from ftbus.errors import InvalidInput
from ftbus_agents.host.bmc import redfish, walk
from ftbus_agents.host.bmc.parts import TypedResource, judge_parts
from ftbus_agents.host.bmc.source import BmcSource
from tests.host.watcher import open_at_end
from tests.support.bmc import CHASSIS, PASSWORD, SESSIONS, SYSTEM, RedfishServer, Sushy, ref
from tests.support.needs import outside_data, program

THERMAL, POWER, MEMORY = f"{CHASSIS}/Thermal", f"{CHASSIS}/Power", f"{SYSTEM}/Memory"


def part(name, health="OK", state="Enabled", **more):
    return {
        "@odata.id": f"/{name}",
        "Name": name,
        "Status": {"State": state, "Health": health},
        **more,
    }


def serve(server, owner, key, resource):
    """Serve a resource, and link to it from its owner."""
    server.resources[owner][key] = ref(path := f"{owner}/{key}")
    server.resources[path] = resource
    return path


def serve_collection(server, owner, key, *members):
    server.resources |= {each["@odata.id"]: each for each in members}
    return serve(server, owner, key, {"Members": [ref(each["@odata.id"]) for each in members]})


def serve_fans(server, *healths, group="OK", needed=1):
    fans = [part(f"Fan{n}", health) for n, health in enumerate(healths)]
    members = [ref(fan["@odata.id"]) for fan in fans]
    redundancy = part("Fans", group, RedundancySet=members, MinNumNeeded=needed)
    serve(server, CHASSIS, "Thermal", {"Fans": fans, "Redundancy": [redundancy]})


@pytest.mark.data
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("huawei-system", {"bmc/summary": "the BMC gives the system's health as Critical"}),
        ("dell-system", {}),
        ("dell-sel-entry", {}),
        ("dmtf-power", {"bmc/warning/power": "Power Supply Bay (0) has health Warning"}),
        ("dmtf-thermal", {}),
        (
            "dmtf-log-entries",
            {
                "bmc/failed/temperature": "Temperature #0x01: Upper Critical going high; "
                "Temperature #0x02: Upper Critical going high"
            },
        ),
    ],
)
def test_each_sample_is_scanned(name, expected):
    found = open_at_end(BmcSource, "redfish", outside_data(f"node-health/redfish/{name}.json"))
    assert {code: fault.description for code, fault in found.items()} == expected


def test_a_folder_is_scanned_as_one_bmc_and_other_files_are_refused(tmp_path):
    (tmp_path / "other.json").write_text("[1]")
    with pytest.raises(InvalidInput, match="no Redfish resource"):
        open_at_end(BmcSource, "redfish", tmp_path)
    for schema in ("ComputerSystem", "Drive"):
        (tmp_path / schema).mkdir()
        resource = part(schema, "Critical") | {"@odata.type": f"#{schema}.v1_0_0.{schema}"}
        (tmp_path / schema / "index.json").write_text(json.dumps(resource))
    assert list(open_at_end(BmcSource, "redfish", tmp_path)) == ["bmc/failed/drive"]


@pytest.mark.data
def test_a_healthy_summary_does_not_hide_the_mockups_power_supply(server, sample, watch):
    serve(server, CHASSIS, "Power", sample("dmtf-power"))
    serve(server, CHASSIS, "Thermal", sample("dmtf-thermal"))
    watched = watch(server.table)
    assert watched.read() == {"bmc/warning/power": "note"}
    assert not watched.report.unreadable


@pytest.mark.redfish
def test_sushy_is_healthy(tmp_path, watch):
    with Sushy(tmp_path) as bmc:
        watched = watch(bmc.table)
        assert watched.read() == {}
        assert not watched.report.unreadable
        requests = (tmp_path / "output").read_text()
        assert "/Thermal" in requests and "/Drives/d0" in requests


def test_a_fan_must_fail_twice_and_its_fault_ends_with_its_repair(server, watch):
    watched = watch(server.table)
    for health in ("Critical", "OK", "Critical"):
        serve_fans(server, "OK", health)
        assert watched.read(1) == {}
    assert watched.read(1) == {"bmc/failed/fan": "avoid"}
    assert watched.fault("bmc/failed/fan").description == "Fan1 has health Critical"
    serve_fans(server, "OK", "OK")
    assert watched.read(1) == {}


@pytest.mark.parametrize(
    ("failed", "needed", "group", "code"),
    [
        (1, 3, "Warning", "bmc/redundancy-lost/fan"),
        (1, 3, "Critical", "bmc/redundancy-lost/fan"),  # enough are left, whatever it is called
        (2, 4, "Critical", "bmc/redundancy-lost/fan"),  # "needed" counts the spares
        (2, None, "Critical", "bmc/redundancy-lost/fan"),
        (2, 3, "Critical", "bmc/insufficient/fan"),
    ],
)
def test_only_a_lost_function_drains(server, watch, failed, needed, group, code):
    serve_fans(server, *["Critical"] * failed, *["OK"] * (4 - failed), group=group, needed=needed)
    impact = "drain" if "insufficient" in code else "avoid"
    assert watch(server.table).read() == {"bmc/failed/fan": "avoid", code: impact}


def test_absent_disabled_and_unknown_parts_take_no_node_out_of_service(server, watch):
    supplies = [part("Bay", "Critical", "Absent"), part("New", None), {"Status": None}, "junk"]
    group = part("Unused", "Critical", "Disabled")
    serve(server, CHASSIS, "Power", {"PowerSupplies": supplies, "Redundancy": [group]})
    serve(server, CHASSIS, "Thermal", {"Temperatures": [part("CPU2", "Critical", "Disabled")]})
    serve_collection(server, SYSTEM, "Memory", part("DIMM1", "Critical", "Disabled"))
    server.resources[SYSTEM]["Storage"] = ref("/nowhere")
    server.resources[SYSTEM]["Links"]["Chassis"].append(ref("/nowhere"))
    watched = watch(server.table)
    assert watched.read() == {"bmc/warning/memory": "note"}
    assert not watched.report.unreadable


def test_the_newer_schemas_are_followed(server, watch):
    supplies = [part(f"PSU{n}", "Critical" if n else "OK") for n in range(3)]
    members = [ref(each["@odata.id"]) for each in supplies]
    group = part("PSUs", "Critical", RedundancyGroup=members, MinNeededInGroup=2)
    power = serve(server, CHASSIS, "PowerSubsystem", {"PowerSupplyRedundancy": [group]})
    serve_collection(server, power, "PowerSupplies", *supplies)
    thermal = serve(server, CHASSIS, "ThermalSubsystem", {})
    serve_collection(server, thermal, "Fans", part("Fan1", "Warning"))
    hot = part("Inlet", "Critical", ReadingType="Temperature")
    serve_collection(server, CHASSIS, "Sensors", hot, part("Energy", "Critical"))
    serve_collection(server, SYSTEM, "Storage", {"@odata.id": "/raid", "Drives": [ref("/Disk0")]})
    server.resources["/Disk0"] = part("Disk0", FailurePredicted=True)
    serve_collection(server, SYSTEM, "Processors", part("CPU0", "Critical"))
    expected = {
        "bmc/failed/power": "avoid",
        "bmc/insufficient/power": "drain",
        "bmc/warning/fan": "note",
        "bmc/failed/temperature": "hold",
        "bmc/warning/drive": "note",
        "bmc/failed/processor": "drain",
    }
    assert watch(server.table).read() == expected
    metrics = {"TemperatureReadingsCelsius": [{"DataSourceUri": "/Inlet"}]}
    serve(server, thermal, "ThermalMetrics", metrics)
    server.requests.clear()
    assert watch(server.table).read(10) == expected | {"bmc/failed/temperature": "drain"}
    assert not server.sent("GET", "/Energy")


@pytest.mark.parametrize("key", ["Members@odata.nextLink", "@odata.nextLink"])
def test_pages_are_followed_but_not_in_a_circle(server, watch, key):
    serve_collection(server, SYSTEM, "Memory", part("DIMM0"))
    server.resources[MEMORY][key] = f"{MEMORY}?$skip=1"
    server.resources[f"{MEMORY}?$skip=1"] = {"Members": [part("DIMM1", "Critical")], key: MEMORY}
    assert watch(server.table).read(1) == {"bmc/failed/memory": "drain"}
    assert len(server.sent("GET", MEMORY)) == 1


def test_the_many_parts_are_read_seldom_and_a_slow_section_rests(server, watch, monkeypatch):
    serve_collection(server, SYSTEM, "Memory", part("DIMM0"))
    serve_fans(server, "OK")
    watch(server.table | {"every": "60s"}).read(3)
    assert (len(server.sent("GET", THERMAL)), len(server.sent("GET", "/DIMM0"))) == (3, 1)
    assert len(server.sent("POST", SESSIONS)) == 1
    monkeypatch.setattr(walk, "_QUICK_S", 0)
    monkeypatch.setattr(walk, "_REST_FACTOR", 1e9)
    watch(server.table).read(3)
    assert len(server.sent("GET", THERMAL)) == 4


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (500, "HTTP 500"),
        (503, "HTTP 503"),
        (lambda request: None, "no reply"),
        (lambda request: request.answer(200, b"<html>"), "not a JSON object"),
        (lambda request: request.answer(200, b"[" * 100_000), "not a JSON object"),
        (lambda request: request.answer(200, b" " * (redfish.MAX_REPLY_BYTES + 1)), "too long"),
        (lambda request: request.answer(302, headers={"Location": THERMAL}), "HTTP 302"),
    ],
)
def test_what_cannot_be_read_neither_opens_nor_closes_a_fault(server, watch, answer, reason):
    watched = watch(server.table)
    serve_fans(server, "Critical")
    watched.read(1)
    server.resources[THERMAL] = answer
    assert watched.read(3) == {}
    assert reason in str(watched.report.unreadable)
    serve_fans(server, "Critical")
    assert watched.read(1) == {"bmc/failed/fan": "avoid"}
    server.resources[THERMAL] = answer
    watched.restart()
    assert watched.read() == {"bmc/failed/fan": "avoid"}
    watched.pardon()
    assert watched.read(1) == {}


def test_one_broken_resource_hides_no_other(server, watch):
    serve_collection(server, SYSTEM, "Memory", part("DIMM0"), part("DIMM1", "Critical"))
    server.resources["/DIMM0"] = 500
    watched = watch(server.table)
    assert watched.read(1) == {"bmc/failed/memory": "drain"}
    assert watched.report.unreadable == {"redfish memory": "GET /DIMM0: HTTP 500"}


def test_an_endless_collection_is_cut_short(server, watch, monkeypatch):
    monkeypatch.setattr(redfish, "MAX_MEMBERS", 3)
    serve_collection(server, SYSTEM, "Memory", *(part(f"DIMM{n}") for n in range(5)))
    watched = watch(server.table)
    watched.read(1)
    assert "more than 3 members" in watched.report.unreadable["redfish memory"]
    assert not server.sent("GET", "/DIMM3")


def test_a_dead_bmc_is_no_fault(tmp_path, watch):
    with RedfishServer(tmp_path) as server:
        watched = watch(server.table)
    assert watched.read() == {}
    assert "cannot connect" in watched.report.unreadable["redfish"]


def test_no_link_redirect_or_proxy_leads_to_another_server(server, watch, tmp_path, monkeypatch):
    with RedfishServer(tmp_path / "other") as other:
        elsewhere = other.table["redfish"]
        monkeypatch.setenv("HTTP_PROXY", elsewhere)
        monkeypatch.setenv("NO_PROXY", "")
        server.resources[CHASSIS]["Power"] = ref(f"{elsewhere}{POWER}")
        server.resources[SYSTEM]["Memory"] = ref(elsewhere.removeprefix("http:") + MEMORY)
        serve(server, CHASSIS, "Thermal", lambda r: r.answer(307, headers={"Location": elsewhere}))
        serve(server, SYSTEM, "Processors", lambda r: r.answer(308, headers={"Location": "/moved"}))
        server.resources["/moved"] = {"Members": [part("CPU0", "Critical")]}
        watched = watch(server.table)
        assert watched.read(1) == {"bmc/failed/processor": "drain"}
        assert set(watched.report.unreadable) == {
            "redfish power",
            "redfish cooling",
            "redfish memory",
        }
        server.resources["/redfish/v1/"]["Links"]["Sessions"] = ref(f"{elsewhere}{SESSIONS}")
        watch(server.table).read(1)
        assert other.requests == []


def test_an_expired_session_is_renewed_and_ended_at_the_close(server, watch):
    watched = watch(server.table)
    watched.read(1)
    server.tokens.clear()
    watched.read(1)
    assert not watched.report.unreadable and len(server.tokens) == 1
    watched.sources[0].close()
    assert not server.tokens


@pytest.mark.parametrize("sessions", ["none", "all taken"])
def test_without_a_session_basic_authentication_is_used(tmp_path, watch, sessions):
    with RedfishServer(tmp_path, sessions=sessions != "none") as server:
        server.resources[SESSIONS] = 503
        serve_fans(server, "Critical")
        assert watch(server.table).read() == {"bmc/failed/fan": "avoid"}


@pytest.mark.parametrize("sessions", [True, False])
def test_a_wrong_password_is_tried_once_until_the_file_changes(tmp_path, watch, sessions):
    with RedfishServer(tmp_path, sessions=sessions) as server:
        (tmp_path / "password").write_text("outdated\n")
        watched = watch(server.table)
        watched.read(1)
        server.requests.clear()
        watched.read(3)
        assert "refuses the user admin" in watched.report.unreadable["redfish"]
        assert server.requests == []
        (tmp_path / "password").write_text(PASSWORD)
        watched.read(1)
        assert not watched.report.unreadable


def test_a_secret_that_the_bmc_repeats_reaches_no_report_or_log(server, watch, caplog):
    caplog.set_level(logging.DEBUG)

    def repeat(request):
        request.answer(400, {"error": {"message": f"{PASSWORD} {request.headers['X-Auth-Token']}"}})

    serve(server, CHASSIS, "Power", repeat)
    watched = watch(server.table)
    watched.read(1)
    assert watched.report.unreadable["redfish power"].endswith("HTTP 400 (*** ***)")
    assert PASSWORD not in caplog.text + repr(watched.report) + repr(watched.sources[0].settings)


def test_tls_needs_the_certificate_to_be_trusted(tmp_path, watch):
    for name in ("bmc", "stranger"):
        request = f"req -x509 -subj /CN={name} -noenc -newkey ec -keyout {name}.key -out {name}.pem"
        command = [program("openssl"), *request.split(), "-pkeyopt", "ec_paramgen_curve:P-256"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    with RedfishServer(
        tmp_path, certificate=(tmp_path / "bmc.pem", tmp_path / "bmc.key")
    ) as server:

        def failure(**table):
            (watched := watch(server.table | table)).read(1)
            return watched.report.unreadable.get("redfish")

        assert "CERTIFICATE_VERIFY_FAILED" in failure()
        assert "mismatch" in failure(ca_file=tmp_path / "bmc.pem")
        assert "VERIFY_FAILED" in failure(ca_file=tmp_path / "stranger.pem", check_hostname=False)
        assert "cannot load the ca_file" in failure(ca_file=tmp_path / "missing.pem")
        assert server.requests == []
        assert failure(ca_file=tmp_path / "bmc.pem", check_hostname=False) is None


def test_without_the_extra_the_source_says_what_to_install(server, watch, monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx2", None)
    monkeypatch.delitem(sys.modules, redfish.__name__)
    (watched := watch(server.table)).read(1)
    assert "pip install 'ftbus[bmc]'" in watched.report.unreadable["redfish"]


def spoilt(value):
    """Yield copies of a JSON value, each with one thing in it replaced by another type."""
    yield from (None, 1.5, "", [None], {"Status": []})
    if isinstance(value, dict):
        yield from (value | {key: odd} for key in value for odd in spoilt(value[key]))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from ([*value[:at], odd, *value[at + 1 :]] for odd in spoilt(item))


def test_no_field_of_the_wrong_type_hides_more_than_its_own_part(server):
    serve_fans(server, "Critical", "Critical", "OK", group="Critical", needed=2)
    supply = TypedResource("PowerSupply", part("PSU", "Critical"))
    for odd in spoilt(server.resources[THERMAL]):
        found = judge_parts([TypedResource("Thermal", odd), supply])
        assert "bmc/failed/power" in [each.code for each in found]
