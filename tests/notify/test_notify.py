"""`ftbus notify` as a process, between a real broker and real receivers."""

import base64
import re
import socket

import httpx2
import pytest

from ftbus import catalog
from tests.deploy.probes import METRICS, get, scrape
from tests.notify.receivers import HttpReceiver, MailReceiver
from tests.support.needs import program
from tests.support.waiting import until

events = catalog.bus


def page(bus, node, reason="a card is broken", condition="reset/chip/3", **fields):
    payload = events.Page(reason=reason, remedy="replace it", **fields)
    return bus.send(events.OPERATOR_NEEDED.draft(payload, node=node, condition=condition))


def end(bus, opened, kind=events.INCIDENT_CLOSED):
    return bus.send(kind.closing(opened, catalog.Note(reason="it is mended")))


def notifier(cluster, *flags):
    process = cluster.start("notify", *flags)
    process.wait_for("sending pages")
    return process


def waiting_notices(process):
    return sorted(n for key, n in scrape(process).items() if key[0] == "ftbus_notify_waiting")


async def caught_up(cluster):
    await until(lambda: '"lag":0' in cluster.run("status", "--json").stdout.replace(" ", ""))


async def test_each_page_and_its_end_arrive_once_through_restarts(cluster, bus, receiver):
    before = await page(bus, "n1")
    process = notifier(cluster, "--webhook", receiver.url)
    await page(bus, "n1")  # a publisher may restate a page
    await page(bus, None, condition="breaker")
    await until(lambda: len(receiver.bodies) == 2)
    await caught_up(cluster)
    assert process.stop() == 0

    unseen = await page(bus, "n2", "it came and went")
    await end(bus, unseen)
    await bus.publish(
        before.space, "CLOSED_BY_HAND", node="n1", condition=before.condition, closes=True
    )
    notifier(cluster, "--webhook", receiver.url)
    await end(bus, await page(bus, "n3"), events.NODE_FORGOTTEN)
    await until(lambda: len(receiver.bodies) == 7)
    assert receiver.told() == [
        ("firing", "n1/reset/chip/3"), ("firing", "breaker"),
        ("firing", "n2/reset/chip/3"), ("resolved", "n2/reset/chip/3"),
        ("resolved", "n1/reset/chip/3"),
        ("firing", "n3/reset/chip/3"), ("resolved", "n3/reset/chip/3"),
    ]  # fmt: skip
    assert receiver.bodies[0]["event"] == before.model_dump(mode="json")
    assert receiver.bodies[4]["title"] == "Resolved: n1: a card is broken"


async def test_a_failing_destination_loses_nothing_delays_no_other_and_leaks_no_secret(
    cluster, bus, receiver
):
    with HttpReceiver() as failing:
        failing.answer = lambda body: 503
        flags = (
            "--webhook", f"http://ops:hunter22@{failing.address}/T0KEN-IN-PATH?k=T0KEN-IN-QUERY",
            "--apprise", f"json://ops:hunter22@{failing.address}/T0KEN-IN-PATH",
            "--webhook", receiver.url, *METRICS,
        )  # fmt: skip
        process = notifier(cluster, *flags)
        await until(lambda: process.output.count("sending pages") == 3)
        await end(bus, await page(bus, "n1"))
        await until(lambda: len(receiver.bodies) == 2)
        await until(lambda: len(re.findall(r"(?:status |error=)503", process.output)) == 2)
        status, why = get(process, "/readyz")
        assert status == 503 and "webhook-" in why
        await until(lambda: waiting_notices(process) == [0, 2, 2])
        shown = process.output + why + get(process, "/metrics")[1] + cluster.run("status").stdout
        assert "hunter22" not in shown and "T0KEN" not in shown
        process.kill()

        notifier(cluster, *flags)
        failing.answer = lambda body: 200  # only now, when no request of the first is on its way
        await until(lambda: len(failing.bodies) == 4)
    assert [body["status"] for body in failing.bodies if "status" in body] == ["firing", "resolved"]
    assert [body["type"] for body in failing.bodies if "type" in body] == ["failure", "success"]
    assert failing.headers["Authorization"] == f"Basic {base64.b64encode(b'ops:hunter22').decode()}"


async def test_a_page_that_is_refused_holds_up_no_other(cluster, bus, receiver):
    receiver.answer = lambda body: 413 if body["key"].startswith("n1") else 200
    process = notifier(cluster, "--webhook", receiver.url)
    await page(bus, "n1")
    await page(bus, "n2")
    assert await until(receiver.told) == [("firing", "n2/reset/chip/3")]
    assert "HTTP status 413" in process.output


async def test_a_mail_has_all_that_its_reader_needs_and_a_storm_is_one_mail(cluster, bus):
    fault = events.PagedFault(code="80E18005", meaning="AI Core error", device=3, die_id="D1E")
    details = {"devices": (3,), "faults": (fault,), "jobs": ("风洞",), "tried": ("a reset",)}
    with MailReceiver() as smtp:
        url = f"mailto://{smtp.address}?from=ftbus@example.org&to=ops@example.org"
        notifier(cluster, "--apprise", url)
        opened = await page(bus, "n1", "broken\nBcc: all@example.org", **details)
        [mail] = await until(lambda: smtp.mails)
        for number in range(40):
            await page(bus, f"r{number}")
        await until(lambda: any("opened" in each["Subject"] for each in smtp.mails))
    assert (mail["Subject"], mail["Bcc"]) == ("n1: broken", None)
    text = mail.get_body(["plain"]).get_content()
    for line in (
        "Next: replace it", "Node: n1", "Chips: 3", "Jobs: 风洞", "Tried: a reset",
        "Fault: 80E18005 (chip 3, die D1E): AI Core error", f"ftbus explain --event {opened.seq}",
    ):  # fmt: skip
        assert line in text
    assert len(smtp.mails) <= 6


@pytest.mark.alertmanager
async def test_alertmanager_gets_an_alert_for_each_page_and_its_end(cluster, bus, receiver):
    config = cluster.folder / "alertmanager.yml"
    config.write_text(
        "route: {receiver: r, group_by: [key], group_wait: 0s, group_interval: 1s}\n"
        f"receivers: [{{name: r, webhook_configs: [{{url: '{receiver.url}'}}]}}]\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    old = await page(bus, "n1")
    process = cluster.start("notify", "--alertmanager", f"http://{address}")
    process.wait_for("Connection refused; trying again")
    cluster.spawn(
        program("prometheus-alertmanager"), "--config.file", config, "--cluster.listen-address=",
        "--storage.path", cluster.folder / "alerts", "--web.listen-address", address,
    )  # fmt: skip

    def alerts():
        found = (alert for body in receiver.bodies for alert in body["alerts"])
        return {(alert["status"], alert["labels"]["node"]) for alert in found}

    await until(lambda: ("firing", "n1") in alerts())
    await page(bus, "n2.rack-7")
    await end(bus, old)
    await until(lambda: alerts() >= {("resolved", "n1"), ("firing", "n2.rack-7")})
    [active] = httpx2.get(f"http://{address}/api/v2/alerts").json()
    assert active["annotations"]["summary"] == "n2.rack-7: a card is broken"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "say where pages go"),
        (("--webhook", "hooks.example.org/T0KEN"), "--webhook takes a URL"),
        (("--apprise", "slack://T0KEN!"), "cannot read the slack:// URL"),
    ],
)
def test_a_bad_url_is_refused_and_not_shown(cluster, flags, message):
    done = cluster.run("notify", *flags)
    assert done.returncode == 2 and message in done.stderr and "T0KEN" not in done.stderr
