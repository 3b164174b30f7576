import contextlib
import os
import re
import signal
import subprocess

import ftbus
from ftbus import Draft, catalog
from ftbus.testing import local_bus
from ftbus_agents.console.overview import TITLES
from ftbus_agents.console.top import feed, screens
from ftbus_agents.console.top.app import Top
from tests.console.picture import picture
from tests.console.rig import allocation, fault, fault_of_no_chip, inventory, screen_text, send
from tests.support.cluster import FTBUS
from tests.support.needs import ROOT
from tests.support.waiting import PATIENCE_S, until


@contextlib.asynccontextmanager
async def top(bus):
    app = Top(bus)

    async def sees(*texts, without=()):
        def is_so():
            text = screen_text(app)
            return all(each in text for each in texts) and not any(each in text for each in without)

        try:
            await until(is_so)
        finally:
            print(screen_text(app))

    async with app.run_test(size=(80, 24)) as pilot:
        await sees("ftbus top  live")
        yield pilot, sees


async def test_it_follows_the_fleet_and_drills_down_to_the_incident():
    async with local_bus() as bus, ftbus.connect(bus.url, role="controller") as controller:
        await send(bus, inventory("n1"), inventory("n2"))
        async with top(bus) as (pilot, sees):
            await sees("n1 ........  n2 ........", "No scheduler is running", "q Quit")
            await send(controller, allocation("n2", "llama", range(4)))
            await send(bus, fault("n2", 1, job="llama", attempt="1", ranks=[1]))
            await sees("n2 #F##....  n1 ........", "1 degraded", "NPU_FAULT n2 [llama rank 1]")
            await pilot.press("enter")
            await sees("n2: degraded", "F chip 1  910B3 fatal", "llama rank 3")
            await pilot.press("enter")
            await sees("The log has no incident here.")
            await pilot.press("escape", "down", "enter")
            await sees("80E18005 on n2 chip 1 is RestartNPU", "Timeline")
            await pilot.press("escape", "escape", "tab", "enter")
            await sees("80E18005 on n2 chip 1 is RestartNPU")
            await pilot.press("q")
            assert pilot.app.return_code == 0


async def test_a_row_of_any_section_has_a_label():
    assert screens._LABELS.keys() == TITLES.keys()
    start = catalog.recovery.RecoveryStart(generation=1, why="hang", deadline=0)
    async with local_bus() as bus:
        await bus.send(catalog.recovery.JOB_RECOVERING.draft(start, job="llama", condition="r"))
        async with top(bus) as (_, sees):
            await sees("recov ", "[llama] recovery 1: hang")


async def test_a_fault_that_names_no_chip_marks_every_chip_of_its_node():
    async with local_bus() as bus:
        await send(bus, inventory("n1"), inventory("n2"), fault_of_no_chip("n2"))
        async with top(bus) as (pilot, sees):
            await sees("n2 FFFFFFFF  n1 ........", "n2 the node: 80E18005 RestartNPU")
            await pilot.press("enter")
            await sees("n2: held", "F chip 7  910B3 fatal     80E18005 RestartNPU")
            await pilot.press("enter")
            await sees("80E18005 on n2 is RestartNPU")


async def test_many_nodes_get_a_sign_each_and_the_cursor_keeps_its_node():
    async with local_bus() as bus:
        await send(bus, *(inventory(f"n{at:03}", 2) for at in range(400)), fault("n399"))
        async with top(bus) as (pilot, sees):
            await sees("worst first: n399 F. degraded", "║F" + "." * 76)
            await pilot.press("down")
            await sees("worst first: n076 .. ready")
            await bus.send(fault("n300", level="PreSeparateNPU"))
            await sees("║FE...", "worst first: n076")
            await pilot.press("end")
            await sees("worst first: n398")


async def test_the_filter_narrows_the_events_and_a_bad_one_is_explained():
    async with local_bus() as bus, top(bus) as (pilot, sees):
        reason = {"reason": "[red]x[/] \x1b[2J"}
        await send(bus, Draft("a.b.c", "CALM"), Draft("a.b.c", "Q", "error", payload=reason))
        await sees("CALM", r"Q [red]x[/] \x1b[2J")
        await pilot.press("slash", *"name", "enter")
        await sees("bad filter: expected key=value", "CALM")
        await pilot.press(*"=q", "enter")
        await sees("Q [red]", without=["CALM", "bad filter"])


async def test_in_a_flood_it_skips_to_the_present_and_says_so(monkeypatch):
    monkeypatch.setattr(feed, "_MOST_DELAY_S", -1)
    async with local_bus() as bus, top(bus) as (_, sees):
        await bus.publish("a.b.c", "FIRST")
        await sees("FIRST")
        await send(bus, *[Draft("a.b.c", "NOISE")] * 3000, fault("n1"))
        await sees("some were skipped", "NPU_FAULT n1", "fault fatal")


async def test_it_says_when_the_bus_is_away_and_catches_up(cluster):
    broker = cluster.broker()
    async with cluster.connect() as bus, top(bus) as (_, sees):
        await bus.send(inventory("n1"))
        await sees("n1 ........")
        broker.kill()
        await sees("THE BUS IS AWAY", "n1 ........")
        broker.start()
        await bus.send(fault("n1"), timeout=None)
        await sees("live", "n1 F.......", "NPU_FAULT", without=["AWAY"])


async def test_the_picture_can_be_made_again_and_names_no_address():
    for svg in (await picture(), (ROOT / "docs/top.svg").read_text()):
        assert "RESET_REQUESTED" in svg
        assert re.findall(r"https?://[^\s\"]*", svg) == ["http://www.w3.org/2000/svg"]
        assert "<script" not in svg


def test_it_ends_when_its_terminal_goes_though_no_signal_comes(cluster):
    cluster.broker()
    ours, theirs = os.openpty()  # it is not the controlling terminal, so there is no SIGHUP
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = {**cluster.environment, "TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    with subprocess.Popen(
        [*FTBUS, "top"], env=environment, start_new_session=True, **streams
    ) as top:
        try:
            os.close(theirs)
            shown = b""
            while b"live" not in shown:
                shown += os.read(ours, 65536)
            os.close(ours)
            assert top.wait(PATIENCE_S) == -signal.SIGHUP
        finally:
            top.kill()
