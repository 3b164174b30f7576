import contextlib
import json
import math
import os
import pty
import random
import subprocess
from html.parser import HTMLParser

import pytest

from ftbus import InvalidInput, catalog
from ftbus.broker.memory import MemoryBus
from ftbus.events.event import Role
from ftbus_agents.drills.backtest.configuration import configurations
from ftbus_agents.drills.backtest.history import RecordedFault
from ftbus_agents.drills.backtest.reading import read_history
from ftbus_agents.drills.backtest.report import settings_of
from tests.support.cluster import FTBUS, first
from tests.support.needs import outside_data

npu, resets = catalog.npu, catalog.resets
T = 1_800_000_000


@pytest.fixture
def trace(tmp_path):
    chance, events = random.Random(1), []
    for _ in range(30):
        about = {"node_id": f"host{chance.randrange(12)}", "fault_type": {"Desc": "Unknown"}}
        start = chance.randrange(20) / 4  # so that many begin together
        events.append({**about, "event_time": start, "event_type": "fault_start"})
        events.append({**about, "event_time": start + chance.random(), "event_type": "fault_end"})
    (tmp_path / "trace.json").write_text(json.dumps(events))
    return tmp_path / "trace.json"


def report_of(cluster, *arguments, **options):
    done = cluster.run("backtest", *arguments, "--json", **options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


@pytest.mark.data
@pytest.mark.timeout(400)
def test_every_fault_of_the_infinitehbd_trace_is_replayed(cluster):
    report = report_of(cluster, outside_data("infinitehbd/fault_trace.json"), "--nodes", 400)
    assert report["counts"] == {"faults": 584, "faulty_nodes": 231, "nodes": 400, "chips": 3200}
    observing, acting = (each["counts"] for each in report["configurations"])
    assert observing["faults"] == acting["faults"] == 584
    assert observing["resets"] == observing["holds"] == 0 < acting["resets"]


def test_the_seed_alone_decides_the_result(cluster, trace, tmp_path):
    (settings := tmp_path / "builtin.toml").write_text("[reset-controller]\nact = true")
    flags = (trace, "--config", settings, "--job-chips", 6)
    one, again, other = (
        report_of(cluster, *flags, "--seed", seed, env={"PYTHONHASHSEED": hashing})
        for seed, hashing in ((1, "1"), (1, "2"), (2, "1"))
    )
    assert one == again
    assert one["configurations"] != other["configurations"]


@pytest.mark.parametrize(
    ("line", "backend", "name"),
    [("", "builtin", "no --act"), ("backend = 'kubernetes'", "kubernetes", "observing")],
)
def test_a_lone_file_is_compared_on_its_own_back_end(tmp_path, line, backend, name):
    (file := tmp_path / "a.toml").write_text(f"[reset-controller]\nact = true\n[scheduler]\n{line}")
    before, after = configurations([file], None)
    assert (before.name, before.reset.act, after.reset.act) == (name, False, True)
    assert {settings_of(each)["scheduler"] for each in (before, after)} == {f"--backend {backend}"}


def test_two_files_are_compared_and_the_policy_flag_overrides_both(cluster, trace, tmp_path):
    (policy := tmp_path / "policy").mkdir()
    (policy / "faultCode.json").write_text('{"SeparateNPUCodes": ["80E18005"]}')
    (tmp_path / "a.toml").write_text("[agent]\npolicy = '/absent'\n[reset-controller]\nact = true")
    (tmp_path / "b.toml").write_text("[reset-controller]\nact = true\nbudget = 1")
    files = ("--config", tmp_path / "a.toml", "--config", tmp_path / "b.toml")
    a, b = report_of(cluster, trace, *files, "--policy", policy)["configurations"]
    assert (a["name"], b["name"]) == ("a.toml", "b.toml")
    assert b["settings"]["reset-controller"] == "--act --budget 1"
    assert a["counts"]["resets"] == b["counts"]["resets"] == 0 < a["counts"]["holds"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_both_configurations_are_replayed_with_a_health_file(cluster, tmp_path):
    about = {"node_id": "a", "fault_type": {"Class": "Fan", "Desc": "Speed Critical"}}
    times = {"fault_start": 0, "fault_end": 1}
    events = [{**about, "event_type": kind, "event_time": day} for kind, day in times.items()]
    (trace := tmp_path / "trace.json").write_text(json.dumps(events))
    (health := tmp_path / "health.toml").write_text("")
    report = report_of(cluster, trace, "--health", health)
    assert report["seen_by"]["bmc"] == 1
    assert [each["counts"]["pages"] for each in report["configurations"]] == [0, 1]


def test_the_terminal_the_page_and_the_json_say_the_same(cluster, trace, tmp_path):
    name = "<img src=x>[bold]&amp;"
    trace = trace.rename(tmp_path / f"{name}.json")
    (settings := tmp_path / f"{name}\x1b.toml").write_text("[scheduler]\nbackend='slurm'\nact=true")
    report = report_of(cluster, trace, "--config", settings)
    shown = cluster.run("backtest", trace, "--config", settings, "--html", tmp_path / "p.html")
    page = Page(tmp_path / "p.html")

    flags = {each["flag"] for each in report["assumptions"]}
    assert {"--nodes", "--jobs", "--checkpoint-interval", "--reset-mends", "--seed"} <= flags
    for text in (shown.stdout, page.text):
        assert all(each["text"] in text for each in report["assumptions"])
        assert all(f"{each['chip_hours_lost']:,.1f}" in text for each in report["configurations"])
        assert f"{name}.json" in text and f"{name}\\x1b.toml" in text
    assert sum(attributes.get("role") == "img" for _, attributes in page.tags) == 4
    assert not {"img", "script", "link"} & {tag for tag, _ in page.tags}
    assert {each.get("href") or each.get("src") for _, each in page.tags} == {None, "#assumptions"}


def test_a_terminal_gets_a_progress_bar_that_stays_out_of_the_json(cluster, trace):
    ours, theirs = pty.openpty()
    command, seen = [*FTBUS, "backtest", trace, "--json"], b""
    environment = cluster.environment | {"TERM": "xterm"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=theirs) as child:
        os.close(theirs)
        with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while part := terminal.read(4096):
                seen += part
        assert json.load(child.stdout)["counts"]["faults"] == 30
    assert b"Replaying" in seen and b"100%" in seen


def test_the_page_never_overwrites_the_trace(cluster, trace):
    before, done = trace.read_text(), cluster.run("backtest", trace, "--html", trace)
    assert (done.returncode, trace.read_text()) == (2, before)


async def test_what_a_real_agent_published_is_replayed(cluster, tmp_path):
    cluster.broker()
    async with cluster.agent_here("n1", model="910"), cluster.connect() as bus:
        await cluster.ready("n1")
        for action, result in (("raise", "NPU_FAULT"), ("clear", "NPU_RECOVERED")):
            injection = npu.Injection(device=5, code="80E18005", action=action)
            await bus.send(npu.NPU_INJECT.draft(injection, node="n1"))
            await first(bus, f"name={result}")
    (export := tmp_path / "faults.jsonl").write_text(
        cluster.run("monitor", "--no-follow", "--json").stdout
    )
    history = read_history(export, 2)
    [recorded] = history.faults
    assert (recorded.node, recorded.device, recorded.code) == ("n1", 5, "80E18005")
    assert history.start_s < recorded.start_s < recorded.end_s <= history.end_s
    assert history.inventories["n1"].chips[5].reset_group == (4, 5, 6, 7)
    report = report_of(cluster, export, "--chips", 2)
    assert report["counts"] == {"faults": 1, "faulty_nodes": 1, "nodes": 1, "chips": 8}
    assert "--chips" not in {each["flag"] for each in report["assumptions"]}


class Export:
    def __init__(self):
        self.bus = MemoryBus()

    def say(self, at, kind, payload, **fields):
        self.bus.publish(kind.draft(payload, node="n1", **fields), T + at, Role.AGENT)

    def fault(self, at, began, device=3, code="80E18005", job=None):
        fault = npu.Fault(device=device, code=code, level="RestartNPU", first=T + began)
        self.say(at, npu.NPU_FAULT, fault, job=job, condition=f"fault/{device}/{code}/{job}")

    def recover(self, at, device=3, code="80E18005", job=None, reason="cleared"):
        recovery = npu.Recovery(device=device, code=code, reason=reason)
        condition = f"fault/{device}/{code}/{job}"
        self.say(at, npu.NPU_RECOVERED, recovery, condition=condition, closes=True)

    @property
    def lines(self):
        return [each.model_dump_json() for each in self.bus.events]


@pytest.fixture
def export():
    export, switch = Export(), "[0x00f103b0,155907,na,na]"
    export.recover(0, device=6)  # it began before the export
    export.fault(10, 10, job="a")
    export.fault(10, 10, job="b")
    export.fault(15, 10, job="a")
    export.recover(20, job="a", reason="reset")
    export.recover(20, job="b", reason="reset")
    export.fault(31, 30)
    export.say(35, resets.RESET_FAILED, resets.ResetResult(order="x", devices=(2, 3)))
    export.fault(50, 50)  # the recovery before it is missing
    for device in range(8):
        export.fault(60, 60, device, switch)
    export.recover(70, 0, switch)
    return export


@pytest.mark.parametrize(
    "save",
    [
        lambda lines: "\n".join(lines).encode(),
        lambda lines: "\r\n\r\n".join(lines[4:] + lines).encode("utf-16"),
        lambda lines: f"[{','.join(lines)}]".encode(),
    ],
    ids=["as printed", "joined twice on Windows", "as an array"],
)
def test_the_conditions_of_one_episode_are_one_fault(export, save, tmp_path):
    (tmp_path / "export").write_bytes(save(export.lines))
    history = read_history(tmp_path / "export", 8)
    assert (history.start_s, history.end_s) == (T, T + 70)
    assert history.faults == [
        RecordedFault("n1", 3, "80E18005", T + 10, T + 20, mended_by_reset=True),
        RecordedFault("n1", 3, "80E18005", T + 30, T + 50, mended_by_reset=False),
        RecordedFault("n1", 3, "80E18005", T + 50, math.inf),
        RecordedFault("n1", None, "[0x00f103b0,155907,na,na]", T + 60, T + 70),
    ]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda lines: [], "is empty"),
        (lambda lines: lines[:1], "has no NPU_FAULT"),
        (lambda lines: lines[1:2], "covers 0 days"),
        (lambda lines: [*lines[:2], lines[2][:40]], "line 3, column"),
        (lambda lines: [lines[0], '{"name": "x"}'], "line 2: not an event"),
        (lambda lines: [lines[1].replace('"device":3', '"device":"x"')], "line 1: bad payload"),
        (lambda lines: [lines[1].replace("80E18005", "hot")], "'hot' is not a fault code"),
        (lambda lines: [lines[1].replace('Z"', '"')], "no zone"),
    ],
)
def test_a_bad_export_is_refused_with_its_line(export, spoil, complaint, tmp_path):
    (tmp_path / "export").write_text("\n".join(spoil(export.lines)))
    with pytest.raises(InvalidInput, match=complaint):
        read_history(tmp_path / "export", 8)
