"""The pages in real Chromium. All cases share one browser, one server and one growing fleet."""

import re
import shlex
import signal
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

import ftbus
from ftbus import catalog
from ftbus.events.catalog import recovery
from tests.console.rig import allocation, fault, npu
from tests.support.waiting import PATIENCE_S
from tests.web.rig import chromium, page, racked

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]
expect.set_options(timeout=1000 * PATIENCE_S)

MARKUP = "<img src=x onerror=alert(1)>"
ODD_NAMES = ["a/b c", "节点一", "..", "100%25", "x&y=#z", f"'\"{MARKUP}"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def signed_in(browser, web):
    """A tab that has followed the printed link, and has seen the empty fleet fill."""
    tab = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
    tab.goto(web.link)
    expect(tab.locator("main")).to_contain_text("No agent has reported a node yet.")
    web.send(*(racked(f"n{at}", f"r{at // 20}") for at in range(60)))
    web.send(allocation("n1", "llama", range(8)), allocation("n2", "llama", [0, 1], first_rank=8))
    expect(tab.locator(".node")).to_have_count(60)
    return tab


@pytest.fixture
def tab(signed_in, web):
    """The fleet's page. No script may fail, and nothing may break the content security policy."""
    complaints = []

    def complain(message):
        if "Failed to load resource" not in str(message):
            complaints.append(str(message))

    for event in ("console", "pageerror", "dialog"):
        signed_in.on(event, complain)
    signed_in.set_viewport_size({"width": 1280, "height": 600})
    signed_in.get_by_role("link", name="Fleet", exact=True).click()
    expect(signed_in.locator("#racks")).to_be_visible()
    yield signed_in
    for event in ("console", "pageerror", "dialog"):
        signed_in.remove_listener(event, complain)
    assert [each for each in complaints if not each.startswith("[DOM]")] == []


def test_the_token_leaves_the_address_and_is_in_no_cookie_referer_or_log(tab, web):
    with tab.expect_request(lambda request: request.resource_type == "fetch") as asked:
        tab.reload()
    headers = asked.value.all_headers()
    assert headers["authorization"] == f"Bearer {web.token}" and not headers.get("referer")
    assert tab.url == f"{web.url}/"
    assert tab.context.cookies() == []
    assert web.server.output.count(web.token) == 1  # the printed link


def test_a_shared_link_asks_for_the_token_and_then_shows_its_page(browser, tab, web):
    with browser.new_context() as stranger:
        other = stranger.new_page()
        other.goto(f"{web.url}/node?name=n1")
        other.get_by_label("Token").fill("wrong")
        other.keyboard.press("Enter")
        expect(other.locator("#refused")).to_be_visible()
        assert "llama" not in other.content()
        other.get_by_label("Token").fill(web.token)
        other.keyboard.press("Enter")
        expect(other.locator("#chips")).to_contain_text("llama rank 7")


def test_a_fault_appears_and_leaves_without_moving_focus_scroll_or_selection(tab, web):
    node = tab.locator(".node[data-key=n45]")
    tab.locator("#find").fill("half typed")
    node.focus()
    tab.evaluate("scrollTo(0, 120)")
    node.locator(".label").evaluate("label => getSelection().selectAllChildren(label)")
    state = "[document.activeElement.dataset.key, scrollY, `${getSelection()}`, byId('find').value]"

    [opened] = web.send(fault("n45", 3))
    expect(node.locator(".chip.fatal")).to_have_text("F")
    expect(tab.locator("#open")).to_contain_text("chip 3: 80E18005 RestartNPU")
    assert tab.evaluate(state) == ["n45", 120, "n45", "half typed"]

    web.send(npu.NPU_RECOVERED.closing(opened, npu.Recovery(device=3, code="80E18005")))
    expect(node.locator(".chip.fatal")).to_have_count(0)
    assert tab.evaluate(state) == ["n45", 120, "n45", "half typed"]


def test_a_row_keeps_its_focus_when_the_list_is_reordered(tab):
    kept = tab.evaluate("""() => {
        const list = (keys) => Object.assign(document.createElement("p"), {
            innerHTML: [...keys].map((key) => `<a href="/" data-key="${key}">${key}</a>`).join("")
        });
        const shown = document.body.appendChild(list("abcd"));
        shown.children[2].focus();
        const seen = ["cdab", "xbadc", "c"].map((keys) => {
            patch(shown, list(keys));
            return shown.textContent + " " + document.activeElement.textContent;
        });
        shown.remove();
        return seen;
    }""")
    assert kept == ["cdab c", "xbadc c", "c c"]


def test_the_keyboard_leads_from_a_search_to_a_job_and_its_incident_and_back(tab, web):
    start = recovery.RecoveryStart(generation=1, deadline=0, reason="rank 9 has died")
    [opened, _] = web.send(
        fault("n1", 2, job="llama", attempt="1", ranks=[2]),
        recovery.JOB_RECOVERING.draft(
            start, job="llama", attempt="1", ranks=[9], condition="recovery/w/1"
        ),
    )
    tab.keyboard.press("/")
    tab.keyboard.type("llam\n")
    tab.get_by_role("heading", name="Search: llam").wait_for()
    tab.get_by_role("link", name="llama").press("Enter")
    expect(tab.locator("[data-key=n1] .seat")).to_have_text(["0", "1", "2F", *"34567"])
    expect(tab.locator("[data-key=n2] .seat")).to_have_text(["8", "9!", *[""] * 6])
    expect(tab.locator("#open")).to_contain_text("rank 9 has died")

    tab.locator("#open").get_by_role("link", name="80E18005").press("Enter")
    expect(tab.locator("#totals")).to_contain_text("Still open after")
    assert tab.url == f"{web.url}/incident?event={opened.seq}"
    web.send(npu.NPU_RECOVERED.closing(opened, npu.Recovery(device=2, code="80E18005")))
    expect(tab.locator(".timeline")).to_contain_text(re.compile("NPU_FAULT.*NPU_RECOVERED", re.S))
    tab.go_back()
    expect(tab.locator("h1")).to_have_text("llama")


def test_any_name_has_an_address_and_stays_text(tab, web):
    for name in ODD_NAMES:
        hit = fault(name, description=MARKUP, job=name, attempt="1")
        web.send(racked(name, name), allocation(name, name, [0]), hit)
    for name in ODD_NAMES:
        tab.get_by_role("link", name=f"Rack {name}", exact=True).click()
        expect(tab.locator("h1")).to_have_text(f"Rack {name}")
        tab.locator(".node").click()
        expect(tab.locator("#chips")).to_be_visible()
        assert tab.url == f"{web.url}/node?{urlencode({'name': name})}"
        expect(tab.locator("h1")).to_have_text(name)
        assert shlex.split(tab.locator("#commands code").first.inner_text())[-1] == name
        tab.locator("#jobs a").click()
        expect(tab.locator(".seat.fatal")).to_be_visible()
        expect(tab.locator("#open")).to_contain_text(MARKUP)
        assert tab.locator("main img").count() == 0
        tab.get_by_role("link", name="Fleet", exact=True).click()
    tab.goto(f"{web.url}/incident?node=..")
    expect(tab.locator("h1")).to_contain_text(f"NPU_FAULT .. chip 0: 80E18005 RestartNPU, {MARKUP}")


def test_a_page_comes_with_its_next_command_to_copy(tab, web):
    tab.get_by_role("link", name="Pages").click()
    expect(tab.locator("main")).to_contain_text("Nobody is needed")
    command = "ftbus node release 'a/b c' --chip 3"
    faults = (catalog.bus.PagedFault(code="80E18005", die_id="D1E"),)
    web.send(page("a/b c", "a card is broken", f"replace it, then run: {command}", faults=faults))
    expect(tab.locator(".page")).to_contain_text("die D1E")
    tab.get_by_role("button", name="Copy").click()
    assert tab.evaluate("navigator.clipboard.readText()") == command


def test_events_are_filtered_followed_and_paused(tab, web):
    tab.get_by_role("link", name="Events").click()
    tab.get_by_label("Filter").fill("colour=red")
    tab.keyboard.press("Enter")
    expect(tab.locator("#error")).to_contain_text("unknown key 'colour'")
    tab.get_by_label("Filter").fill("space=site.*.*,severity>=error")
    tab.keyboard.press("Enter")
    expect(tab.locator("#events")).to_contain_text("None of the latest")
    web.send(ftbus.Draft("site.a.b", "MILD"), ftbus.Draft("site.a.b", "FIRST", "error"))
    expect(tab.locator(".event")).to_have_text(["FIRST"])
    tab.get_by_role("link", name="Pause").click()
    web.send(ftbus.Draft("site.a.b", "SECOND", "fatal"))
    tab.get_by_role("link", name="Resume").click()
    expect(tab.locator(".event")).to_have_text(["SECOND", "FIRST"])


def test_the_report_follows_the_bus_and_says_where_it_has_no_data(tab, web):
    tab.get_by_role("link", name="Report").click()
    expect(tab.locator(".caution")).to_contain_text("No data from")
    expect(tab.locator("#over-time rect.unknown").first).to_be_visible()
    web.send(fault("n55", 1, code="80AAAAAA", description=MARKUP))
    expect(tab.locator("#codes tr", has_text="80AAAAAA")).to_contain_text(MARKUP)
    tab.set_viewport_size({"width": 360, "height": 700})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360

    tab.get_by_label("First day").fill("2020-02-01")
    tab.get_by_label("Last day").fill("2020-02-29")
    tab.get_by_role("button", name="Show").click()
    expect(tab.locator("h1")).to_have_text("Reliability report for 2020-02")
    expect(tab.locator("#no-data")).to_be_visible()
    expect(tab.locator("#key-figures")).to_have_count(0)
    expect(tab.locator("#files")).to_contain_text("--since 2020-02-01 --until 2020-02-29 --csv")
    tab.get_by_role("link", name="7 days").click()
    tab.locator("#nodes").get_by_role("link").first.click()
    expect(tab.locator("#chips .chip").first).to_be_visible()


def test_the_report_as_a_file_needs_no_script_and_no_network(browser, tab, web):
    web.send(fault("n56", 1))
    web.cluster.run("report", "--html", path := web.cluster.folder / "report.html")
    with browser.new_context(java_script_enabled=False, offline=True) as reader:
        file, asked = reader.new_page(), []
        file.on("request", lambda request: asked.append(request.url))
        file.goto(path.as_uri())
        expect(file.locator("#key-figures")).to_have_css("display", "grid")
        expect(file.locator("#over-time rect.main").last).to_be_visible()
        assert asked == [path.as_uri()]


def test_every_page_fits_a_phone(tab, web):
    tab.set_viewport_size({"width": 360, "height": 700})
    paths = "/ /nodes /node?name=n1 /jobs /job?name=llama /pages /open /incident?node=n1 /events"
    for path in paths.split():
        tab.evaluate("path => { document.title = ''; go(path); }", path)
        expect(tab).to_have_title(re.compile("ftbus"))
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360, path


def test_the_theme_follows_the_system_until_it_is_switched(tab):
    def is_dark():
        colour = tab.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    assert not is_dark()
    tab.emulate_media(color_scheme="dark")
    assert is_dark()
    tab.get_by_role("button", name="light and dark").click()
    tab.reload()
    assert not is_dark()


def test_more_tabs_than_a_browser_has_connections_all_stay_live(tab, web):
    others = []
    for _ in range(7):  # opened by a script, they share one process, and so start quickly
        with tab.expect_popup() as opened:
            tab.evaluate("void open('/node?name=n50')")
        others.append(opened.value)
    web.send(fault("n50", 1))
    for each in others:
        expect(each.locator(".chip.fatal")).to_be_visible()
    for each in others:
        each.close()


def test_it_says_when_the_server_or_the_bus_is_lost_and_keeps_the_last_state(tab, web):
    web.server.send_signal(signal.SIGSTOP)
    try:
        expect(tab.get_by_role("alert")).to_contain_text("No answer from ftbus web since")
    finally:
        web.server.send_signal(signal.SIGCONT)
    expect(tab.get_by_role("alert")).to_have_count(0)

    web.broker.stop()
    expect(tab.get_by_role("alert")).to_contain_text("The bus is away since")
    expect(tab.locator(".pulse")).to_have_text("Not live", use_inner_text=True)
    expect(tab.locator(".node[data-key=n1]")).to_be_visible()
    assert web.get("/api/status").status_code == 503
    web.broker.start()
    expect(tab.get_by_role("alert")).to_have_count(0)
