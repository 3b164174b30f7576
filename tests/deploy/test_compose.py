import json
import re
import subprocess

import pytest

from ftbus.broker.cluster import safety
from ftbus.broker.cluster.replies import ServerInfo
from tests.deploy.composed import Composed, read_services
from tests.deploy.probes import samples
from tests.support.nats import Network
from tests.support.needs import ROOT, program
from tests.support.waiting import until_blocking

LOOP = ("NPU_FAULT", "FTB_MPI_PROCS_ABORTED", "JOB_RESCHEDULED", "RESET_DONE", "NODE_RELEASED")
PROGRAMS = ("mosquitto", "mosquitto_sub", "mount", "wget")


@pytest.fixture(scope="module")
def services():
    return read_services("--profile", "cluster")


def test_nothing_is_published_beyond_loopback_and_every_server_is_checked(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    unchecked = {name for name, service in services.items() if "healthcheck" not in service}
    assert unchecked == {"keys", "cluster-keys", "nats-passwords"}


def test_no_unprivileged_agent_opens_real_chips(services):
    commands = {name: str(service.get("command")) for name, service in services.items()}
    agents = [name for name, command in commands.items() if re.match(r"\W*agent\b", command)]
    assert agents
    assert all("--simulate" in commands[name] or services[name]["privileged"] for name in agents)


def test_the_nats_image_is_one_that_a_broker_does_not_warn_of(services):
    server = ServerInfo("nats1", services["nats1"]["image"].partition(":")[2])
    assert not list(safety.server_risks("url", server.version, [server]))


def test_the_image_has_a_folder_of_its_users_for_each_volume(services):
    [folders] = re.findall(r"install -d .* -g ftbus (.*)", (ROOT / "Dockerfile").read_text())
    ours = (service for service in services.values() if "build" in service)
    volumes = (each for service in ours for each in service["volumes"] if each["type"] == "volume")
    assert {each["target"] for each in volumes} == set(folders.split())


def metrics_of(stack, name):
    return stack.execute(name, "wget", "-qO-", "http://127.0.0.1:7430/metrics").stdout


def go_round_the_loop(stack, broker, node, topic):
    listener = stack.spawn("mosquitto", "mosquitto_sub", "-F", "%t %p", "-t", f"{topic}/#")
    listener.wait_for(f"{topic}/status online")
    submit = ("job", "submit", "--name", "trial", "--ranks", "2", "--host", node, "--chdir", "/")
    stack.execute(broker, "ftbus", *submit, "--", "sleep", "120")
    try:
        listener.wait_for(r"(?s)(/events/[^/]+/RANK_BOUND/.*){2}")
        stack.execute(broker, "ftbus", "inject", node, "0", "80E18005")
        for name in LOOP:
            listener.wait_for(f"{topic}/events/[^/]+/{name}/")
    finally:
        stack.execute(broker, "ftbus", "job", "kill", "trial")
        listener.wait_for("/JOB_FINISHED/")


@pytest.mark.mqtt
def test_a_fault_goes_round_the_loop_out_to_mqtt_and_into_the_metrics(cluster):
    with Network() as network:
        stack = Composed(cluster, network, read_services(), PROGRAMS)
        stack.up()
        stack.start("keys")  # as at every later start
        stack.settle("keys")
        go_round_the_loop(stack, "broker", "n1", "ftbus")

        daemons = ("broker", "n1", "scheduler", "reset-controller", "mqtt-bridge", "notify")
        counted = {
            "scheduler": "ftbus_fault_to_reschedule_seconds_count",
            "reset-controller": "ftbus_fault_to_reset_seconds_count",
        }
        until_blocking(
            lambda: all(samples(metrics_of(stack, at))[name] == 1 for at, name in counted.items())
        )
        token = stack.execute("web", "cat", "/var/lib/ftbus-keys/web.token").stdout.strip()
        ask = ("wget", "-qO-", "--header", f"Authorization: Bearer {token}")
        nodes = stack.execute("web", *ask, "http://127.0.0.1:7440/api/nodes").stdout
        assert [each["node"] for each in json.loads(nodes)] == ["n1", "n2"]
        pages = [metrics_of(stack, name) for name in daemons]

    seen = samples("".join(pages))
    assert seen["ftbus_fault_to_abort_seconds_count"] >= 1  # the scheduler may end the other
    assert seen["ftbus_resets_total", "done"] == 1
    assert (seen["ftbus_nodes"], seen["ftbus_agent_chips"]) == (2, 8)
    assert seen["ftbus_mqtt_events_total"] >= len(LOOP)
    for page in pages:
        subprocess.run([program("promtool"), "check", "metrics"], input=page.encode(), check=True)
    exported = set(re.findall(r"# TYPE (ftbus_\w+)", "".join(pages)))
    assert names_in("docs/reference/metrics.md") == exported
    assert names_in("deploy/prometheus/alerts.yaml") <= exported
    assert names_in("deploy/grafana/ftbus.json") <= exported


def names_in(path):
    found = re.findall(r"\bftbus_\w+", (ROOT / path).read_text())
    return {name.removesuffix("_bucket") for name in found}


@pytest.mark.mqtt
@pytest.mark.nats
def test_the_cluster_profile_does_the_same_with_a_broker_killed(cluster, services):
    chosen = {name: each for name, each in services.items() if "profiles" in each}
    chosen["mosquitto"] = services["mosquitto"]
    with Network() as network:
        stack = Composed(cluster, network, chosen, (*PROGRAMS, "nats-server"))
        stack.up()
        stack.kill("broker1")
        go_round_the_loop(stack, "broker2", "c1", "cluster")
        assert samples(metrics_of(stack, "broker2"))["ftbus_nodes"] == 2
