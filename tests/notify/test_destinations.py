"""What each service is sent. Apprise's real plugins post to a receiver on loopback."""

import apprise
import pytest
from apprise.plugins import pagerduty

from ftbus import catalog
from ftbus.broker.memory import MemoryBus
from ftbus.events.event import Role
from ftbus_agents.gateways.notify.http import Alertmanager
from ftbus_agents.gateways.notify.messaging import MessagingService, PagerDuty
from ftbus_agents.gateways.notify.notice import Notice


def notices(node, reason="broken"):
    """A page on that node, and its end."""
    bus, page = MemoryBus(), catalog.bus.Page(reason=reason)
    draft = catalog.bus.OPERATOR_NEEDED.draft(page, node=node, condition="c")
    opened = bus.publish(draft, 1, Role.OPERATOR)
    closing = catalog.bus.INCIDENT_CLOSED.closing(opened, catalog.Note())
    return Notice(opened, opened), Notice(bus.publish(closing, 2, Role.OPERATOR), opened)


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


def service(url, receiver, kind=MessagingService):
    plugin, clock = apprise.Apprise.instantiate(url), Clock()
    plugin.request_rate_per_sec = 0
    plugin.notify_url = plugin.webhook_url = receiver.url
    return kind(url, plugin, clock), clock


async def send_all(destination, waiting):
    while waiting:
        waiting = waiting[await destination.send(waiting) :]


@pytest.mark.parametrize(
    "url",
    [
        "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ",
        "feishu://abc123",
        "dingtalk://abc123",
    ],
)
async def test_a_pages_text_mentions_and_links_nobody_in_a_chat(receiver, url):
    destination, _ = service(url, receiver)
    opened, _ = notices("n1", 'job <!channel> <at user_id="all"> @everyone \x1b[2J failed')
    await destination.send([opened])
    sent = str(receiver.bodies)
    assert "n1: job" in sent and "failed" in sent
    assert not any(each in sent for each in ("<!channel", "<at ", "@everyone", "\x1b"))


async def test_a_storm_is_one_message_each_half_minute_and_then_calm_returns(receiver):
    destination, clock = service(f"json://{receiver.address}", receiver)
    await send_all(destination, [notices(f"n{n}")[0] for n in range(3)])
    assert (len(receiver.bodies), destination.gather_s()) == (3, 0)
    await send_all(destination, [notices(f"r{n}")[0] for n in range(500)] + [notices("r7")[1]])
    [storm] = receiver.bodies[3:]
    assert storm["title"] == "ftbus pages: 499 opened, 1 ended"
    assert "r0: broken" in storm["message"] and "and 485 more" in storm["message"]
    assert destination.gather_s() == 30
    clock.now += 61
    await send_all(destination, [notices("n8")[0], notices("n9")[0]])
    assert [body["title"] for body in receiver.bodies[4:]] == ["n8: broken", "n9: broken"]


async def test_pagerduty_resolves_each_incident_and_a_storms_with_its_last_page(
    receiver, monkeypatch
):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, pagerduty.PagerDutyRegion.US, receiver.url)
    destination, _ = service("pagerduty://routing@api", receiver, PagerDuty)

    def incidents():
        last = {body["dedup_key"]: body["event_action"] for body in receiver.bodies}
        return sum(action == "trigger" for action in last.values())

    await destination.remind([])
    first, storm = notices("n1"), [notices(f"r{n}") for n in range(9)]
    await send_all(destination, [first[0]])
    await send_all(destination, [opened for opened, _ in storm])
    assert incidents() == 2
    await send_all(destination, [ended for _, ended in storm[1:]])
    assert incidents() == 2
    await send_all(destination, [storm[0][1]])
    assert incidents() == 1
    await send_all(destination, [first[1]])
    assert incidents() == 0


async def test_alertmanager_is_reminded_of_open_pages_and_told_of_those_that_went(receiver):
    destination = Alertmanager(f"{receiver.url}/api/v2/alerts/")
    (first, _), (second, _) = notices("n1"), notices("n2")
    await destination.remind([first, second])
    await destination.remind([second])
    await destination.remind([second])
    before, after, last = (
        {alert["labels"]["node"]: alert["endsAt"] for alert in body} for body in receiver.bodies
    )
    assert after["n1"] < before["n1"] <= after["n2"]
    assert list(last) == ["n2"]
