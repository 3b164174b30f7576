"""Alertmanager's webhook: what a notification means, and the way from an alert to a NODE_FAULT."""

import asyncio
import json
import socket
from datetime import UTC, datetime, timedelta

import httpx2
import msgspec
import pytest

from ftbus import Event, catalog
from ftbus.testing import local_bus
from ftbus_agents.web import alerts
from ftbus_agents.web.live import LiveFleet
from ftbus_agents.web.webhook import AlertWebhook
from tests.support.cluster import first, history
from tests.support.needs import outside_data, program
from tests.support.waiting import until_blocking
from tests.web.rig import ALERT_TOKEN

pytestmark = pytest.mark.xdist_group("web-alerts")

EXPIRY_S = 1000
NODES = ["n1", "N2", "n3.a.example", "n4.a.example", "n4.b.example", "10", "odd:9"]


def alert(name="FanFailed", status="firing", fingerprint="f1", **labels):
    labels = {"alertname": name, **(labels or {"node": "n1"})}
    return {"status": status, "labels": labels, "fingerprint": fingerprint}


class OpenAlerts:
    """Plays the bus: it keeps the conditions that the drafts open."""

    def __init__(self):
        self.open, self.nodes = {}, NODES

    def notify(self, *listed, at=0, **fields):
        group = msgspec.convert({"alerts": listed, "groupKey": "g", **fields}, alerts.AlertGroup)
        nodes = alerts.NodeNames(self.nodes)
        return self._store(alerts.changes(group, self.open.values(), nodes, at, EXPIRY_S), at)

    def sweep(self, at):
        return self._store(alerts.expiries(self.open.values(), at, EXPIRY_S), at)

    def _store(self, drafts, at):
        drafts, now = list(drafts), datetime.fromtimestamp(at, UTC)
        for each in drafts:
            fields = ("space", "name", "severity", "node", "condition", "payload")
            values = {name: getattr(each, name) for name in fields}
            self.open[each.key] = Event(id="id", time=now, stored=now, **values)
            if each.closes:
                del self.open[each.key]
        return [each.name for each in drafts]


@pytest.mark.parametrize(
    ("labels", "node"),
    [
        ({"instance": "n1:9100"}, "n1"),
        ({"instance": "n1.cluster.example:9100"}, "n1"),
        ({"instance": "n2:9100"}, "N2"),
        ({"instance": "n3:9100"}, "n3.a.example"),
        ({"instance": "n3.b.example:9100"}, "n3.b.example"),
        ({"instance": "n4:9100"}, "n4"),  # either of two, so neither
        ({"instance": "10.0.0.1:9100"}, "10.0.0.1"),
        ({"node": "odd:9"}, "odd:9"),
        ({"node": "elsewhere", "instance": "n1:8080"}, "elsewhere"),
        ({"node": "a\nb"}, None),
        ({"job": "backup"}, None),
    ],
)
def test_an_alert_is_about_the_node_that_its_labels_name(labels, node):
    (bus := OpenAlerts()).notify(alert(**labels))
    assert [each.node for each in bus.open.values()] == [node]


def test_ftbus_drops_its_own_alerts_and_takes_no_built_in_name():
    listed = [alert(name) for name in ("FtbusAgentsLost", "npu_fault", "disk: 满", "")]
    assert OpenAlerts().notify(*listed) == ["ALERT_npu_fault", "disk___", "ALERT"]


def test_an_alert_lasts_while_it_is_repeated_and_then_expires():
    bus = OpenAlerts()
    assert bus.notify(alert(), alert(fingerprint="f2")) == ["FanFailed"] * 2
    assert bus.notify(alert(), at=99) == []  # too soon to be worth an event
    assert bus.sweep(at=99 + EXPIRY_S) == []
    assert bus.notify(alert(), at=900) == ["FanFailed"]
    assert bus.sweep(at=1100) == ["ALERT_EXPIRED"]
    assert [each.condition for each in bus.open.values()] == ["FanFailed/f1"]


def test_what_a_truncated_group_leaves_out_stays_until_the_whole_group_is_resolved():
    bus = OpenAlerts()
    bus.notify(alert(), alert("Cut"))
    bus.notify(alert("Other"), groupKey="another")
    assert bus.notify(alert(), truncatedAlerts=1, at=900) == ["FanFailed", "Cut"]
    resolved = alert(status="resolved")
    assert bus.notify(resolved, truncatedAlerts=1, status="resolved") == ["ALERT_RESOLVED"] * 2
    assert [each.name for each in bus.open.values()] == ["Other"]


def test_an_alert_follows_a_node_that_joins_later():
    bus = OpenAlerts()
    bus.notify(alert(instance="n9.example:9100"))
    bus.nodes = ["n9"]
    assert bus.notify(alert(instance="n9.example:9100")) == ["ALERT_MOVED", "FanFailed"]
    assert [each.node for each in bus.open.values()] == ["n9"]


async def test_the_server_closes_an_alert_that_is_not_repeated():
    async with local_bus() as bus, asyncio.TaskGroup() as tasks:
        group = msgspec.convert({"alerts": [alert()]}, alerts.AlertGroup)
        [draft] = alerts.changes(group, [], alerts.NodeNames([]), 0, 0.1)
        opened, live = await bus.send(draft), LiveFleet(bus)
        running = [tasks.create_task(each.run()) for each in (live.feed, AlertWebhook(live, 0.1))]
        closed = await first(bus, "name=ALERT_EXPIRED")
        assert (closed.key, closed.closes) == (opened.key, True)
        for each in running:
            each.cancel()


def post(web, body):
    headers = {"Authorization": f"Bearer {ALERT_TOKEN}"}
    content = body if isinstance(body, str | bytes) else json.dumps(body)
    return web.http.post("/api/alertmanager", content=content, headers=headers)


@pytest.mark.data
async def test_the_sample_bodies_open_and_close_by_each_alerts_own_status(web):
    bodies = outside_data("node-health/alertmanager/webhooks.jsonl").read_text().splitlines()
    stored = [post(web, body).json()["stored"] for body in bodies for _retry in range(2)]
    assert stored == [2, 0, 1, 0, 1, 0]
    async with web.cluster.connect() as bus:
        events = await history(bus, f"space={alerts.SPACE},node=n1")
    assert [(each.condition, each.severity, each.closes) for each in events] == [
        ("FanFailed/438110169d08dda4", "warning", False),
        ("LinkDown/84487f5b24565037", "error", False),
        ("FanFailed/438110169d08dda4", "info", True),
        ("LinkDown/84487f5b24565037", "info", True),
    ]


def test_a_bad_body_is_refused_and_a_huge_alert_is_cut_to_fit(web):
    odd = ["", "[]", "{}", b'{"alerts": "\xff"}', '{"a":' + "[" * 10**5, {"alerts": [{}]}]
    for body in [*odd, {"alerts": [], "version": "3"}, {"alerts": [alert(fingerprint="a\n")]}]:
        answer = post(web, body)
        assert answer.status_code == 400 and "not an Alertmanager webhook" in answer.text
    assert post(web, b" " * (16 * 2**20 + 1)).status_code == 413
    text = "😀" * 2000
    huge = alert("Huge", node="big", **{f"{at}{text}": text for at in range(100)})
    huge["annotations"] = dict.fromkeys(("summary", "description", "message"), text)
    assert post(web, {"alerts": [huge]}).json() == {"stored": 1, "dropped": 0, "truncated": 0}


@pytest.mark.alertmanager
async def test_an_alert_of_real_alertmanager_becomes_a_node_fault_and_ends(web):
    cluster = web.cluster
    (health := cluster.folder / "health.toml").write_text(
        f'sources = []\n[[rule]]\nevent = "space={alerts.SPACE},name=FanFailed"\n'
        'code = "fan/failed"\ncomponent = "fan/{fan}"\nimpact = "hold"\n'
    )
    cluster.agent("n7", "--health", health)
    hook = {
        "url": f"{web.url}/api/alertmanager",
        "http_config": {"authorization": {"credentials_file": f"{cluster.folder}/alert.token"}},
    }
    route = {"receiver": "r", "group_wait": "0s", "group_interval": "1s"}
    (config := cluster.folder / "alertmanager.yml").write_text(
        json.dumps({"route": route, "receivers": [{"name": "r", "webhook_configs": [hook]}]})
    )
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    cluster.spawn(
        program("prometheus-alertmanager"), "--config.file", config, "--cluster.listen-address=",
        "--storage.path", cluster.folder / "alerts", "--web.listen-address", address,
    ).wait_for("Listening on")  # fmt: skip
    until_blocking(lambda: web.get("/api/nodes", select="n7").status_code == 200)

    def tell_alertmanager(**times):
        labels = {"alertname": "FanFailed", "instance": "n7.example:9100", "fan": "3"}
        body = [{"labels": labels, "annotations": {"summary": "fan 3 stopped"}, **times}]
        httpx2.post(f"http://{address}/api/v2/alerts", json=body).raise_for_status()

    async with cluster.connect() as bus:
        tell_alertmanager(startsAt=(began := (datetime.now(UTC) - timedelta(hours=1)).isoformat()))
        fault = catalog.node.NODE_FAULT.read(await first(bus, "name=NODE_FAULT,node=n7"))
        assert (fault.code, fault.component, fault.impact) == ("fan/failed", "fan/3", "hold")
        assert fault.description.endswith("fan 3 stopped")
        tell_alertmanager(startsAt=began, endsAt=datetime.now(UTC).isoformat())
        await first(bus, "name=NODE_RECOVERED,node=n7")
