"""How quickly `ftbus web` paints and updates with 10,000 nodes, in Chromium.

The broker and the server are processes of their own. A rack has 16 nodes, each node has 8 chips and
a job, and one node in 50 has a fault. Each first paint is in a new browser profile, with nothing
cached, and just after a change, so that the server draws the page anew. It lasts from the start of
the navigation until the frame after the map has appeared. An update lasts from the moment at which
the broker has stored a fault until the same point. Then a hundred other clients poll as tabs do.
"""

import asyncio
import time

import httpx2

from benchmarks.processes import child
from benchmarks.report import figure, heading, milliseconds, percentile
from tests.console.rig import allocation, fault
from tests.support.waiting import until_blocking
from tests.web.rig import chromium, racked, running_web

SAMPLES, OTHER_TABS = 10, 100
TARGET_S = 1.0

# Notes when each text has first been drawn, in the browser itself.
_WATCHER = """
window.drawn = (text) => new Promise((resolve) => {
  const look = () => document.getElementById("totals")?.textContent.includes(text)
    ? setTimeout(() => resolve([performance.now() / 1000, Date.now() / 1000]))
    : requestAnimationFrame(look);
  requestAnimationFrame(look);
});
window.firstPaint = drawn("ready");
"""


def run(size=10_000) -> None:
    heading(f"The web view, with {size:,} nodes")
    nodes = [f"n{number:05}" for number in range(size)]
    with running_web() as web, chromium() as browser:
        web.send(*(racked(node, f"r{at // 16:03}") for at, node in enumerate(nodes)))
        web.send(*(allocation(node, f"job-{node[:5]}", range(8)) for node in nodes))
        web.send(*map(fault, nodes[::50]))
        until_blocking(lambda: _faulty(web) == len(nodes[::50]), 100)
        healthy = (node for at, node in enumerate(nodes) if at % 50)

        paints = []
        for _ in range(SAMPLES):
            with browser.new_context() as profile:
                profile.add_init_script(_WATCHER)
                tab = profile.new_page()
                web.send(fault(next(healthy)))
                tab.goto(web.link)
                paints.append(tab.evaluate("firstPaint")[0])
        _report("first paint of the fleet", paints)

        tab = browser.new_page()
        tab.add_init_script(_WATCHER)
        tab.goto(web.link)
        _report("until a fault is shown", _updates(web, tab, healthy))
        with child(_poll, web.url, web.token) as others:
            others.recv()
            _report(f"the same, beside {OTHER_TABS} other tabs", _updates(web, tab, healthy))


def _faulty(web):
    return web.get("/api/status").json()["chips"]["faulty"]


def _updates(web, tab, healthy):
    delays = []
    for count in range(first := _faulty(web) + 1, first + SAMPLES):
        tab.evaluate("text => { window.next = drawn(text); }", f"{count:,} faulty")
        time.sleep(0.037 * (count % SAMPLES))  # so that faults meet every phase of the polling
        [stored] = web.send(fault(next(healthy)))
        delays.append(tab.evaluate("next")[1] - stored.stored.timestamp())
    return delays


def _report(name, samples):
    met = percentile(samples, 0.99) < TARGET_S
    figure(name, milliseconds(samples), target="under 1 s", met=met)


def _poll(pipe, url, token):
    async def tab(client):
        headers = {"Authorization": f"Bearer {token}"}
        while True:
            headers["If-None-Match"] = (await client.get(url, headers=headers)).headers["etag"]
            await asyncio.sleep(0.3)

    async def main():
        clients = [httpx2.AsyncClient(timeout=None, verify=False) for _ in range(OTHER_TABS)]
        pipe.send("polling")
        await asyncio.gather(*map(tab, clients))

    asyncio.run(main())
