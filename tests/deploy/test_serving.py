"""Probes and systemd's notifications, against real daemons."""

import contextlib
import secrets
import signal
import socket
import sys

import pytest
import typer

from tests.deploy.probes import METRICS, get, parsed, port_of, scrape
from tests.support.cluster import history
from tests.support.waiting import PATIENCE_S, until, until_blocking


@contextlib.contextmanager
def systemd(address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(address.replace("@", "\0"))
        listener.settimeout(PATIENCE_S)
        yield listener, {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "200000"}


def hear(listener, state):
    with contextlib.suppress(TimeoutError):
        for _ in range(PATIENCE_S * 20):
            if listener.recv(100) == state:
                return
    pytest.fail(f"never heard {state}")


def waiting(listener):
    listener.setblocking(False)
    heard = []
    with contextlib.suppress(BlockingIOError):
        while True:
            heard.append(listener.recv(100))
    return heard


def agent(cluster, *flags):
    return ("agent", "--node", "n1", "--socket", cluster.socket("n1"), *flags)


@pytest.mark.parametrize("daemon", ["agent", "scheduler", "reset-controller", "mqtt-bridge"])
def test_with_no_broker_a_daemon_starts_and_lives_but_is_not_ready(cluster, daemon):
    command = agent(cluster, "--simulate", "310") if daemon == "agent" else (daemon,)
    with systemd(f"{cluster.folder}/notify") as (listener, variables):
        process = cluster.start(*command, *METRICS, env=variables)
        for state in (b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"):
            hear(listener, state)
        assert get(process, "/healthz") == (200, "alive\n")
        assert get(process, "/readyz") == (503, "waiting for a broker\n")
        assert scrape(process)["ftbus_ready"] == 0
        assert process.stop() == 0
    assert "Traceback" not in process.output


def test_a_broker_has_started_only_when_it_listens(cluster):
    with systemd(f"@ftbus-{secrets.token_hex(8)}") as (listener, variables):
        cluster.start("serve", "--listen", cluster.url, env=variables)
        hear(listener, b"READY=1")
        assert (cluster.folder / "broker.sock").is_socket()


def test_an_agent_with_no_driver_never_says_that_it_has_started(cluster):
    with systemd(f"{cluster.folder}/notify") as (listener, variables):
        variables["WATCHDOG_USEC"] = "600000000"
        done = cluster.run(*agent(cluster, "--dcmi", cluster.folder / "absent.so"), env=variables)
        assert done.returncode == 2
        assert waiting(listener) == [b"WATCHDOG=1"]


def test_a_stuck_loop_starves_the_watchdog_and_children_cannot_feed_it(cluster):
    program = """if True:
        import os, sys, time
        from ftbus.cli.daemon import run_daemon
        from ftbus.cli.serving import Service
        async def main():
            os.system("echo inherited: $NOTIFY_SOCKET$WATCHDOG_USEC.")
            time.sleep(0.5)
            print("prometheus:", "prometheus_client" in sys.modules, flush=True)
            time.sleep(600)
        run_daemon(Service("stuck", None).run(main))
    """
    with systemd(f"{cluster.folder}/notify") as (listener, variables):
        process = cluster.spawn(sys.executable, "-c", program, env=variables)
        process.wait_for("prometheus: False")
        assert waiting(listener) == [b"WATCHDOG=1"]
    assert "inherited: .\n" in process.output


def test_no_command_loads_prometheus_unasked(cluster):
    program = """if True:
        import sys
        from ftbus.cli.commands import all_commands
        from ftbus.cli.app import load
        for name, command in all_commands().items():
            command.daemon and load(name, command)
        print("loaded:", "prometheus_client" in sys.modules)
    """
    assert cluster.spawn(sys.executable, "-c", program).wait_for(r"loaded: (\w+)\n")[1] == "False"


async def test_readiness_and_the_spool_follow_the_broker_and_a_standby_is_ready(cluster):
    node = cluster.agent("n1", *METRICS)
    copies = [cluster.start("reset-controller", *METRICS) for _ in range(2)]
    node.wait_for("has 8 chips")
    cluster.hardware("n1").raise_fault(0, 0x4C1F8608)  # a harmless code, to have an event waiting
    await until(lambda: scrape(node).get("ftbus_agent_spool_events"))

    broker = cluster.broker(*METRICS)
    await cluster.ready("n1")
    await until(lambda: all(get(each, "/readyz")[0] == 200 for each in (broker, node, *copies)))
    await until(lambda: scrape(node)["ftbus_agent_spool_events"] == 0)
    await until(lambda: scrape(broker)["ftbus_lease_held", "reset-controller"] == 1)
    assert scrape(broker)["ftbus_lease_held", "scheduler"] == 0
    async with cluster.connect() as bus:
        assert await history(bus, "name=NPU_INVENTORY")

    assert broker.stop() == 0
    await until(lambda: all(get(each, "/readyz")[0] == 503 for each in (node, *copies)))
    assert [get(each, "/healthz")[0] for each in (node, *copies)] == [200] * 3
    assert [each.stop() for each in copies] == [0, 0]


def test_odd_and_idle_requests_keep_no_probe_out(cluster):
    broker = cluster.broker(*METRICS)
    address = ("127.0.0.1", port_of(broker))
    with contextlib.ExitStack() as stack:
        for request in (b"\xff\r\n\r\n", b"GET /" + b"x" * 40_000, *[b""] * 40):
            stack.enter_context(socket.create_connection(address)).sendall(request)
        until_blocking(lambda: get(broker, "/healthz?verbose") == (200, "alive\n"))
        assert get(broker, "/healthz", "HEAD") == (200, "")
        assert get(broker, "/")[0] == 404
        assert get(broker, "/metrics", "POST")[0] == 501

        second = cluster.run("scheduler", "--metrics", f"127.0.0.1:{address[1]}")
        assert second.returncode == 1
        assert "cannot serve --metrics on 127.0.0.1" in second.stderr
        assert broker.stop(signal.SIGTERM) == 0
    assert "Traceback" not in broker.output


@pytest.mark.parametrize("text", ["[::1]:7430", "::1:7430"])
def test_an_ipv6_address_needs_no_brackets_since_kubernetes_gives_none(text):
    assert parsed(["agent", "--metrics", text])["metrics"] == ("::1", 7430)


@pytest.mark.parametrize("text", ["7430", ":7430", "host", "host:70000", "http://host:7430"])
def test_a_bad_address_is_named(text):
    with pytest.raises(typer.BadParameter, match="is not HOST:PORT"):
        parsed(["serve", "--metrics", text])


def test_the_address_is_a_setting(tmp_path):
    (file := tmp_path / "ftbus.toml").write_text('[serve]\nmetrics = "localhost:7430"\n')
    assert parsed(["serve", "--config", str(file)])["metrics"] == ("localhost", 7430)
