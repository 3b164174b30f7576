import os
import select
import socket
import threading
from contextlib import contextmanager

import pytest
from pydantic import ValidationError

from ftbus.errors import InvalidInput
from ftbus_agents.host.bmc.power import PowerOutcomeUnknown, PowerRefused, power_cycle
from ftbus_agents.host.bmc.settings import BmcSettings
from tests.support.bmc import RESET, SYSTEM, IpmiSim, RedfishServer, Sushy, ref
from tests.support.waiting import until_blocking

ACCOUNT = {"user": "admin", "password_file": "password"}


def reset_action(server):
    return server.resources[SYSTEM]["Actions"]["#ComputerSystem.Reset"]


@pytest.mark.redfish
def test_sushy_is_restarted_by_the_only_type_that_it_allows(tmp_path):
    with Sushy(tmp_path) as bmc:
        assert power_cycle(bmc.settings) == "Redfish accepted ForceRestart"
        assert until_blocking(bmc.resets) == 1


@pytest.mark.data
def test_dell_lists_its_reset_types_inline(server, sample):
    server.resources[SYSTEM] = sample("dell-system")
    server.resources[target := reset_action(server)["target"]] = 204
    power_cycle(server.settings)
    assert server.sent("POST", target) == [{"ResetType": "PowerCycle"}]


@pytest.mark.data
def test_huawei_lists_its_reset_types_in_an_action_info(server, sample):
    server.resources[SYSTEM] = sample("huawei-system")
    allowed = ["On", "ForceOff", "ForceRestart", "Nmi", "ForcePowerCycle"]
    info = {"Parameters": [{"Name": "ResetType", "AllowableValues": allowed}]}
    server.resources[f"{SYSTEM}/ResetActionInfo"] = info
    power_cycle(server.settings)
    assert server.sent("POST", RESET) == [{"ResetType": "ForcePowerCycle"}]
    assert not server.tokens, "a session was left open"


def test_a_bmc_that_lists_no_types_is_asked_for_a_restart(server):
    del reset_action(server)["ResetType@Redfish.AllowableValues"]
    power_cycle(server.settings)
    assert server.sent("POST", RESET) == [{"ResetType": "ForceRestart"}]


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (400, PowerRefused),
        (401, PowerRefused),
        (409, PowerRefused),
        (501, PowerRefused),
        (lambda request: request.answer(307, headers={"Location": RESET}), PowerRefused),
        (500, PowerOutcomeUnknown),
        (504, PowerOutcomeUnknown),
        (lambda request: None, PowerOutcomeUnknown),  # it hangs up
    ],
)
def test_a_failed_action_is_not_sent_again_and_says_whether_it_may_have_happened(
    server, answer, outcome
):
    server.resources[RESET] = answer
    with pytest.raises(outcome):
        power_cycle(server.settings)
    assert len(server.sent("POST", RESET)) == 1


@pytest.mark.parametrize(
    ("path", "change", "reason"),
    [
        (SYSTEM, {"PowerState": "Off"}, "switched off"),
        (SYSTEM, {"PowerState": "PoweringOn"}, "PoweringOn"),
        (SYSTEM, {"Actions": None}, "no action"),
        ("/redfish/v1/Systems", {"Members": [ref(SYSTEM), ref(f"{SYSTEM}b")]}, "are: 1, 1b"),
    ],
)
def test_in_doubt_nothing_is_sent(server, path, change, reason):
    server.resources[path] |= change
    with pytest.raises(PowerRefused, match=reason):
        power_cycle(server.settings)
    assert not server.sent("POST", RESET)


def test_a_graceful_restart_or_a_shutdown_is_no_power_cycle(server):
    reset_action(server)["ResetType@Redfish.AllowableValues"] = ["ForceOff", "GracefulRestart"]
    with pytest.raises(PowerRefused, match="only ForceOff, GracefulRestart"):
        power_cycle(server.settings)


def test_the_named_one_of_several_systems_is_cycled(server):
    server.resources["/redfish/v1/Systems"]["Members"].insert(0, ref("/redfish/v1/Systems/0"))
    power_cycle(BmcSettings(**server.table, system="1"))
    assert len(server.sent("POST", RESET)) == 1


def test_a_dead_bmc_is_a_refusal(tmp_path):
    with RedfishServer(tmp_path) as server:
        pass
    with pytest.raises(PowerRefused, match="cannot connect"):
        power_cycle(server.settings)


@pytest.mark.ipmi
def test_ipmi_sim_is_cycled_once_unless_it_is_off_or_the_password_is_wrong(tmp_path):
    with IpmiSim(tmp_path) as bmc:
        assert power_cycle(bmc.settings) == "IPMI accepted a power cycle"
        until_blocking(lambda: bmc.power_calls() == ["power 0", "power 1"])
        (tmp_path / "power").write_text("0")
        with pytest.raises(PowerRefused, match="switched off"):
            power_cycle(bmc.settings)
        (tmp_path / "password").write_text("wrong")
        with pytest.raises(PowerRefused, match="Unable to establish"):
            power_cycle(bmc.settings)
        assert bmc.power_calls() == ["power 0", "power 1"]


@contextmanager
def relay_losing_one_reply(bmc):
    """Passes packets to and from the simulator, but for the reply that follows the power-off."""
    with socket.socket(type=socket.SOCK_DGRAM) as relay:
        relay.bind(("127.0.0.1", 0))
        done, simulator = threading.Event(), ("127.0.0.1", bmc.port)

        def forward(client=None, lost=False):
            while not done.is_set():
                if select.select([relay], [], [], 0.02)[0]:
                    packet, sender = relay.recvfrom(2048)
                    if sender != simulator:
                        client = sender
                        relay.sendto(packet, simulator)
                    elif lost or not bmc.power_calls():
                        relay.sendto(packet, client)
                    else:
                        lost = True

        (thread := threading.Thread(target=forward)).start()
        try:
            yield f"lanplus://127.0.0.1:{relay.getsockname()[1]}"
        finally:
            done.set()
            thread.join()


@pytest.mark.ipmi
def test_ipmitool_does_not_repeat_a_power_cycle_whose_reply_was_lost(tmp_path):
    with IpmiSim(tmp_path) as bmc, relay_losing_one_reply(bmc) as address:
        with pytest.raises(PowerOutcomeUnknown):
            power_cycle(BmcSettings(**bmc.table | {"ipmi": address}))
        assert bmc.power_calls().count("power 0") == 1


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        ("Set Chassis Power Control to Cycle failed: Insufficient privilege level", PowerRefused),
        ("Set Chassis Power Control to Cycle failed: Timeout", PowerOutcomeUnknown),
        ("Unable to set Chassis Power Control to Cycle", PowerOutcomeUnknown),
    ],
)
def test_in_band_failures_are_told_apart(tmp_path, monkeypatch, error, outcome):
    (tmp_path / "ipmitool").write_text(f"""#!/bin/sh
[ "$*" = "-I open chassis power status" ] && echo "Chassis Power is on" && exit
echo "{error}" >&2; exit 1
""")
    (tmp_path / "ipmitool").chmod(0o755)
    monkeypatch.setitem(os.environ, "PATH", str(tmp_path))  # so the real one cannot run
    with pytest.raises(outcome, match=error):
        power_cycle(BmcSettings())


def test_one_table_serves_every_node():
    table = BmcSettings(redfish="https://{node}-bmc/", ipmi="lanplus://{node}.bmc:624", **ACCOUNT)
    settings = table.for_node("n7")
    assert (settings.redfish, settings.ipmi) == ("https://n7-bmc", "lanplus://n7.bmc:624")
    assert settings.is_remote and not BmcSettings().is_remote
    with pytest.raises(InvalidInput, match="cannot be part"):
        table.for_node("elsewhere/")


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ({"redfish": "bmc"}, "https://HOST"),
        ({"redfish": "https://admin:secret@bmc"}, "no user, password or path"),
        ({"redfish": "https://bmc/redfish/v1"}, "no user, password or path"),
        ({"redfish": "https://{rack}-bmc"}, "https://HOST"),
        ({"redfish": "https://bmc:99999"}, "out of range"),
        ({"redfish": "http://bmc", **ACCOUNT}, "in the clear"),
        ({"redfish": "https://bmc", "check_hostname": False}, "needs a ca_file"),
        ({"ipmi": "inband"}, "in-band"),
        ({"ipmi": "lanplus://bmc"}, "needs user and password_file"),
        ({"user": "admin"}, "both user and password_file"),
        ({"password": "secret"}, "Extra inputs"),
    ],
)
def test_bad_settings_are_refused(table, reason):
    with pytest.raises(ValidationError, match=reason):
        BmcSettings(**table)
