"""The API and who may use it, against a real `ftbus web`."""

import json
import ssl
import subprocess
from datetime import UTC, datetime

import httpx2
import pytest

import ftbus
from ftbus.cli.options import ListenAddress
from ftbus_agents.web import api, pages
from ftbus_agents.web.settings import WebSettings
from tests.console.rig import allocation, fault, node_fault
from tests.support.needs import program
from tests.support.waiting import PATIENCE_S, until_blocking
from tests.web.rig import ALERT_TOKEN, page, racked

pytestmark = pytest.mark.xdist_group("web-api")

PATHS = [*pages.PAGES, *(f"/api/{name}" for name in api.ANSWERS)]


@pytest.fixture(scope="module", autouse=True)
def fleet(web):
    web.send(racked("n1", "r1"), racked("n2", "r2"), racked("节点", "r2"))
    web.send(allocation("n1", "llama", range(4)), fault("n1", 3), node_fault("n2"))
    web.send(page("n2", "a disk fails", "replace it"))
    until_blocking(lambda: web.get("/api/status").json()["pages"])


def printed(web, *arguments):
    return json.loads(web.cluster.run(*arguments, "--json").stdout)


def test_the_api_gives_the_report_that_the_command_prints(web):
    until = datetime.now(UTC).isoformat()
    theirs = printed(web, "report", "--since", "2020-01-01", "--until", until)

    def whole_period():
        """A report ends at the present, and the server's idea of the bus's time may lag ours."""
        report = web.get("/api/report", since="2020-01-01", until=until).json()
        return report["until"] == theirs["until"] and report

    ours = until_blocking(whole_period)
    assert ours == theirs
    assert ours["figures"]["failures"] == 2 and ours["no_data"]
    refused = web.get("/api/report", month="March")
    assert refused.status_code == 400 and "such as 2027-03" in refused.json()["error"]


def test_the_api_gives_what_the_commands_print(web):
    assert web.get("/api/nodes").json() == printed(web, "node", "list")
    assert web.get("/api/nodes", select="rack=r2").json() == printed(web, "node", "list", "rack=r2")

    def steady(answer, *moving):
        return {key: type(value) if key in moving else value for key, value in answer.items()}

    ours, theirs = web.get("/api/status").json(), printed(web, "status")
    assert steady(ours, "time", "broker") == steady(theirs, "time", "broker")
    assert ours["broker"].keys() == theirs["broker"].keys()
    ours, theirs = web.get("/api/explain", node="n1").json(), printed(web, "explain", "--node=n1")
    assert steady(ours, "duration_s", "chip_hours") == steady(theirs, "duration_s", "chip_hours")


def test_nothing_is_told_without_the_viewers_token(web):
    wrong = ["", "Bearer", f"Bearer {web.token}x", f"Basic {web.token}", f"Bearer {ALERT_TOKEN}"]
    for path in PATHS:
        for given in [*wrong, b"Bearer \xff"]:
            headers = {"Authorization": given, "Cookie": f"token={web.token}"}
            answer = web.http.get(path, headers=headers, params={"token": web.token})
            assert answer.status_code == 401 and "n1" not in answer.text, (path, given)


def test_a_viewer_can_write_nothing(web):
    headers = {"Authorization": f"Bearer {web.token}"}
    for method in ("POST", "PUT", "DELETE"):
        assert {web.http.request(method, each, headers=headers).status_code for each in PATHS} == {
            405
        }
    assert web.http.post("/api/alertmanager", headers=headers, json={}).status_code == 401


def test_every_answer_has_a_strict_policy(web):
    for path in ("/", "/login", "/nowhere", "/api/nodes", "/api/nowhere", "/static/app.js"):
        headers = web.get(path).headers
        policy = headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert headers["referrer-policy"] == "no-referrer"


def test_only_its_own_names_and_addresses_are_answered(web):
    def status(host):
        return web.get("/api/nodes", {"Host": host}).status_code

    assert {*map(status, ["localhost:9", "[::1]:7440", "10.0.0.1", "FTBUS.example."])} == {200}
    assert {*map(status, ["evil.example", "localhost.evil.example:7440", "1.1.1.1.x"])} == {421}


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("/api/nodes?select=n9", 400, "no node named n9"),
        ("/api/explain", 400, "give one of"),
        ("/api/explain?event=999999", 400, "has no event"),
        ("/api/events?filter=a", 400, "bad filter"),
        ("/api/top", 404, "status, nodes"),
        ("/node?name=n9", 404, "no node named n9"),
        ("/node?name=%00", 400, "name"),
        ("/node", 400, "name"),
        ("/jobs?part=-1", 400, "whole number"),
        ("/jobs?part=99", 200, "llama"),
        ("/incident?node=n1&chip=x", 400, "whole number"),
        ("/nodes?find=n[1-", 200, "Nothing matches"),
        ("/nodes?find=rack%3Dr1", 200, "1 node<"),
        ("/open?section=x", 404, "No such page"),
        ("/static/%2e%2e/app.py", 404, "Not Found"),
    ],
)
def test_a_bad_request_is_told_its_cause(web, path, status, said):
    answer = web.get(path)
    assert answer.status_code == status and said in answer.text


def test_the_event_stream_is_filtered_and_resumes(web):
    def stream(**headers):
        headers["Authorization"] = f"Bearer {web.token}"
        return web.http.stream("GET", "/api/events?filter=name=WANTED", headers=headers)

    def next_event(lines):
        seq = int(next(line for line in lines if line.startswith("id: "))[4:])
        assert json.loads(next(lines).removeprefix("data: "))["seq"] == seq
        return seq

    wanted, other = ftbus.Draft("site.a.b", "WANTED"), ftbus.Draft("site.a.b", "OTHER")
    with stream() as answer:
        lines = answer.iter_lines()
        assert [next(lines), next(lines)] == ["event: bus", 'data: {"connected": true}']
        _, first, second = web.send(other, wanted, wanted)
        assert [next_event(lines), next_event(lines)] == [first.seq, second.seq]
    with stream(**{"Last-Event-ID": str(first.seq)}) as answer:
        assert next_event(answer.iter_lines()) == second.seq
    with stream(**{"Last-Event-ID": "999999"}) as answer:  # of a log that has been replaced
        assert "event: gap" in answer.iter_lines()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--token-file /nowhere", "cannot read --token-file"),
        ("--token-file /dev/null", "must hold one word"),
        ("--token-file {token} --alertmanager-token-file {token}", "a token of its own"),
        ("--tls-cert {token}", "cannot load --tls-cert"),
    ],
)
def test_unsafe_or_broken_settings_are_refused(web, flags, said):
    words = flags.format(token=web.cluster.folder / "alert.token").split()
    done = web.cluster.run("web", "--listen", "127.0.0.1:0", *words)
    assert done.returncode == 2 and said in done.stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.0.0.1", "head", "localhost.example"])
def test_beyond_loopback_it_needs_tls_or_a_proxy(host):
    with pytest.raises(ftbus.InvalidInput, match="give --tls-cert"):
        WebSettings(ListenAddress(host, 7440), "token")
    WebSettings(ListenAddress(host, 7440), "token", behind_tls_proxy=True)


def test_it_serves_tls_with_a_given_token_and_no_webhook_and_stops_under_a_stream(web):
    cert, key = web.cluster.folder / "cert.pem", web.cluster.folder / "key.pem"
    subprocess.run(
        [program("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test",
         "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key],
        check=True, capture_output=True,
    )  # fmt: skip
    server = web.cluster.start(
        "web", "--listen", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", key,
        "--token-file", web.cluster.folder / "alert.token",
    )  # fmt: skip
    with httpx2.Client(
        base_url=server.wait_for(r"listening on (https\S+)")[1],
        headers={"Authorization": f"Bearer {ALERT_TOKEN}"},
        verify=ssl.create_default_context(cafile=cert),
        timeout=PATIENCE_S,
        trust_env=False,
    ) as client:
        until_blocking(lambda: client.get("/api/nodes").status_code == 200)
        assert client.post("/api/alertmanager", json={"alerts": []}).status_code == 404
        with client.stream("GET", "/api/events") as answer:
            server.popen.terminate()
            assert answer.read().startswith(b"event: bus")
    assert server.popen.wait(PATIENCE_S) == 0, server.output
    assert ALERT_TOKEN not in server.output and "Traceback" not in server.output


def test_an_incidents_page_tells_its_recovery(web):
    about, kinds = {"job": "qwen", "condition": "recovery/a/1"}, ftbus.catalog.recovery
    start = kinds.RecoveryStart(reason="rank 1 died", generation=1, deadline=0)
    web.send(kinds.JOB_RECOVERING.draft(start, **about))
    web.send(kinds.JOB_RECOVERED.draft(kinds.Resumption(generation=1), closes=True, **about))
    told = "Recovery 1 of qwen: rank 1 died."
    until_blocking(lambda: told in web.get("/incident", job="qwen").text)
