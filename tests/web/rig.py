"""A broker and `ftbus web` as real processes, with a made-up fleet."""

import asyncio
import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx2

from ftbus import catalog
from tests.console.rig import inventory
from tests.support.cluster import Cluster
from tests.support.leftovers import MARK
from tests.support.needs import program
from tests.support.waiting import PATIENCE_S, until_blocking

ALERT_TOKEN = "the-token-of-alertmanager"


def racked(node, rack):
    draft = inventory(node)
    return replace(draft, payload={**draft.payload, "labels": {"rack": rack}})


def page(node, reason, remedy, **fields):
    payload = catalog.bus.Page(reason=reason, remedy=remedy, **fields)
    return catalog.bus.OPERATOR_NEEDED.draft(payload, node=node, condition="page/test")


class WebRig:
    def __init__(self, cluster):
        self.cluster, self.broker = cluster, cluster.broker()
        (token_file := cluster.folder / "alert.token").write_text(f"{ALERT_TOKEN}\n")
        self.server = cluster.start(
            "web", "--listen", "127.0.0.1:0", "--allow-host", "ftbus.example",
            "--alertmanager-token-file", token_file,
        )  # fmt: skip
        printed = self.server.wait_for(r"Open ((\S+)/login#token=(\S+))\n")
        self.link, self.url, self.token = printed[1], printed[2], printed[3]
        self.http = httpx2.Client(base_url=self.url, timeout=PATIENCE_S, trust_env=False)
        until_blocking(lambda: self.get("/api/status").status_code == 200)

    def get(self, path, headers=(), **query):
        headers = {"Authorization": f"Bearer {self.token}", **dict(headers)}
        return self.http.get(path, params=query or None, headers=headers)

    def send(self, *drafts):
        """Publish in a thread, since Playwright has this one's event loop."""

        async def main():
            connect = self.cluster.connect
            async with connect(role="controller") as controller, connect() as operator:
                sending = (_bus_for(each, controller, operator).send(each) for each in drafts)
                return await asyncio.gather(*sending)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, main()).result()


def _bus_for(draft, controller, operator):
    is_controllers = draft.space in (catalog.scheduling.NODE_HELD.space, "ftb.reset.ftbus")
    return controller if is_controllers else operator


@contextlib.contextmanager
def running_web():
    with (
        tempfile.TemporaryDirectory(prefix=f"{MARK}-") as folder,
        contextlib.closing(Cluster(folder)) as cluster,
    ):
        rig = WebRig(cluster)
        with contextlib.closing(rig.http):
            yield rig
        assert "Traceback" not in rig.server.output


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = program("chromium")
    with sync_playwright() as playwright:
        # A browser calls home unless it is told that no name resolves.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        with playwright.chromium.launch(executable_path=path, args=[rules]) as browser:
            yield browser
