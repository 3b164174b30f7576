"""The summaries in a real store: through retention, restarts, restores, damage and a cluster."""

import asyncio
import contextlib
import itertools
import json
import math
import sqlite3
import subprocess
import sys
import time

import msgspec
import pytest

import ftbus
from ftbus.access import Principal
from ftbus.broker import archive, archiver, records
from ftbus.broker.backups import back_up
from ftbus.broker.replica import Replica
from ftbus.broker.server import begin_record
from ftbus.broker.state import Retention
from ftbus.broker.store import Store
from ftbus.events.event import Role
from ftbus.incidents.summary import IncidentSummary
from ftbus.testing import local_bus
from ftbus.wire.messages import IncidentsRequest
from ftbus_agents.console.broker import ask_broker
from ftbus_agents.console.report.fetch import fetch_history
from ftbus_agents.drills.past import write_store
from tests.cluster.conftest import brokers, lone_nats  # noqa: F401
from tests.console.rig import fault, inventory, npu
from tests.formats.test_version_1 import unpacked
from tests.report.rig import HOUR, History, followed, ten_days
from tests.support.waiting import PATIENCE_S

ALWAYS = (0, 2**40)
OPERATOR = Principal(Role.OPERATOR, "root")


def commit(path, now, *commands):
    with contextlib.closing(Store(path)) as store:
        Replica(store, "b").commit([records.LogEntry(each, now, "b") for each in commands])


def summarize(path, now, reader=OPERATOR):
    """Catch up as a broker does, with a restart after each step. Return what a reader gets."""
    while True:
        with contextlib.closing(Store(path)) as store:
            store.archive.save(archiver.work_out_step(path, now))
            if (coverage := store.archive.position.coverage).through >= now:
                page = store.archive.page(IncidentsRequest(*ALWAYS), reader)
                return msgspec.msgpack.decode(page.summaries, type=list[IncidentSummary]), coverage


@pytest.fixture
def past(tmp_path):
    write_store((past := ten_days()).bus, tmp_path)
    past.path, past.now, past.head = tmp_path / "store.db", past.time(300), len(past.bus.events)
    past.expected = followed(past.bus.events, past.now).incidents
    return past


def test_small_steps_between_trims_lose_and_double_nothing(past, monkeypatch):
    monkeypatch.setattr(archiver, "_STEP_EVENTS", 3)
    for seq in range(5, past.head + 5, 5):
        step = archiver.work_out_step(past.path, past.now)
        commit(past.path, past.time(230), records.Trim(seq))  # while the child is at work
        with contextlib.closing(Store(past.path)) as store:
            store.archive.save(step)
            store.archive.save(step)
    summaries, coverage = summarize(past.path, past.now)
    assert (summaries, coverage.gaps, coverage.began) == (past.expected, [], past.time(24))


def test_a_large_checkpoint_is_saved_in_parts_and_a_stop_between_them_loses_nothing(
    past, monkeypatch
):
    monkeypatch.setattr(archive, "_PART_BYTES", 200)
    monkeypatch.setattr(archiver, "_STEP_EVENTS", 15)
    for _ in range(3):
        step = archiver.work_out_step(past.path, past.now)
        with contextlib.closing(Store(past.path)) as store:
            before = store.archive.checkpoint()
            assert len(list(itertools.islice(store.archive.save_in_parts(step), 2))) == 2
            assert store.archive.checkpoint() == before
            store.archive.save(step)
            assert store.archive.checkpoint() == step.checkpoint
        with contextlib.closing(sqlite3.connect(past.path)) as database:
            [(rows,)] = database.execute("SELECT count(*) FROM archive")
        assert rows == 2 + math.ceil(len(step.checkpoint) / 200)
    assert summarize(past.path, past.now)[0] == past.expected


def test_a_summary_is_kept_for_400_days_and_an_open_incident_for_ever(past):
    summaries, _ = summarize(past.path, past.time(31) + 400 * 24 * HOUR)
    assert summaries == past.expected
    summaries, coverage = summarize(past.path, now := past.time(31) + 900 * 24 * HOUR)
    assert (summaries, coverage.began) == (past.expected[-1:], now - 400 * 24 * HOUR)


def test_a_small_store_gives_up_the_oldest_summaries_and_says_so(past):
    summarize(past.path, past.now)
    commit(past.path, past.now, records.Configure(Retention(size_bytes=2400)))
    summaries, coverage = summarize(past.path, past.now + 1)
    assert 1 < len(summaries) < 7 and summaries == past.expected[-len(summaries) :]
    assert past.expected[-len(summaries) - 1].ended < coverage.began
    assert "--retain-size" in coverage.why_not_earlier


def test_a_restore_keeps_the_summaries_and_names_the_time_that_it_lost(past, tmp_path):
    summarize(past.path, past.time(250))
    commit(past.path, past.time(250), records.Trim(past.head))
    back_up(past.path, copy := tmp_path / "copy.db")
    commit(copy, past.time(280), begin_record())
    summaries, coverage = summarize(copy, past.now)
    assert summaries == past.expected
    assert [(each.start, each.end) for each in coverage.gaps] == [(past.time(250), past.time(280))]


def test_events_that_an_older_broker_has_trimmed_are_a_gap(tmp_path, monkeypatch):
    past, path = History(), tmp_path / "store.db"
    past.node(0, "n1", "r1")
    ended_unseen, lasting = (past.fault(1, "n1", each, "SeparateNPU") for each in (0, 1))
    write_store(past.bus, tmp_path)
    summarize(path, past.time(2))
    past.clear(3, ended_unseen)
    past.fault(5, "n1", 2, "SeparateNPU")
    write_store(past.bus, tmp_path)
    monkeypatch.setattr("ftbus.broker.archive.IncidentArchive.before_trim", lambda *_: None)
    commit(path, past.time(5), records.Trim(4))
    (cut, going_on, new), coverage = summarize(path, past.time(6))
    assert [(each.start, each.end) for each in coverage.gaps] == [(past.time(2), past.time(5))]
    assert (cut.ended, cut.repair_s, cut.is_partial) == (past.time(2), None, True)
    assert (going_on.seq, going_on.ended, new.faults[0].rack) == (lasting.seq, float("inf"), "r1")


def test_damage_to_the_archive_costs_only_what_it_hits(past):
    summarize(past.path, past.time(250))
    with contextlib.closing(sqlite3.connect(past.path)) as database, database:
        database.execute("UPDATE incidents SET crc = 0 WHERE seq = ?", [past.expected[0].seq])
        database.execute("UPDATE archive SET crc = 0 WHERE name = 'checkpoint'")
    summaries, _ = summarize(past.path, past.now)
    assert summaries == past.expected[1:]
    with contextlib.closing(Store(past.path)) as store:
        assert store.archive.page(IncidentsRequest(*ALWAYS), OPERATOR).damaged == 1


def test_a_position_that_is_damaged_under_a_running_broker_does_not_stop_its_steps(past):
    summarize(past.path, past.time(250))
    with contextlib.closing(Store(past.path)) as store:
        with contextlib.closing(sqlite3.connect(past.path)) as database, database:
            database.execute("UPDATE archive SET crc = 0 WHERE name = 'position'")
        store.archive.save(archiver.work_out_step(past.path, past.now))
        assert store.archive.position.coverage.through == past.now


def test_a_user_who_floods_the_broker_with_requests_gets_empty_pages(past, monkeypatch):
    summarize(past.path, past.now)
    monkeypatch.setattr(archive, "_PAUSE_PER_PAGE", 10**9)
    user, request = Principal(Role.LOCAL, "ann", "n1"), IncidentsRequest(*ALWAYS)
    with contextlib.closing(Store(past.path)) as store:
        pages = [store.archive.page(request, each) for each in (user, user, OPERATOR)]
    assert [len(msgspec.msgpack.decode(each.summaries)) for each in pages] == [7, 0, 7]
    assert pages[1].next == request.after


def test_a_page_reads_no_more_for_a_period_that_has_no_incident(past, monkeypatch):
    summarize(past.path, past.now)
    monkeypatch.setattr(archive, "_PAGE_BYTES", 1)
    with contextlib.closing(Store(past.path)) as store:
        assert store.archive.page(IncidentsRequest(0, 1), OPERATOR).next == past.expected[0].seq


def test_the_child_fails_before_it_can_take_the_brokers_memory():
    code = (
        "from ftbus.broker import archiver; archiver._give_way_to_the_broker();"
        "print(open('/proc/self/oom_score_adj').read()); bytes(2**31)"
    )
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (child.stdout.strip(), child.stderr.split()[-1]) == ("1000", "MemoryError")


def test_a_local_user_is_not_shown_the_incidents_of_other_users_jobs(past):
    def jobs_seen_by(user):
        summaries, _ = summarize(past.path, past.now, Principal(Role.LOCAL, user, "n1"))
        return {job.job for each in summaries for job in each.jobs}

    assert (jobs_seen_by("ann"), jobs_seen_by("bob")) == ({"llama", "bert"}, {"llama"})


def test_a_store_of_the_first_release_gains_an_archive_and_keeps_its_format(tmp_path):
    path = unpacked("store", tmp_path / "store.db")
    with contextlib.closing(Store(path)) as store:
        before = store.load().header
    _, coverage = summarize(path, before.clock + 1)
    assert coverage.gaps == [] and coverage.began <= before.clock
    assert back_up(path, tmp_path / "copy.db").head == before.head
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)


async def until_trimmed(bus):
    async with asyncio.timeout(PATIENCE_S):
        while (status := await ask_broker(bus)).first <= status.head:
            await asyncio.sleep(0.05)


async def test_the_command_reports_on_incidents_whose_events_are_long_gone(cluster):
    past = ten_days(start := time.time() - 100 * 24 * HOUR)
    write_store(past.bus, cluster.folder / "broker")
    cluster.broker()
    async with cluster.connect() as bus:
        await until_trimmed(bus)
    report = json.loads(cluster.run("report", "--since", "365d", "--json").stdout)
    assert [each["end"] for each in report["no_data"]] == [pytest.approx(start + 24 * HOUR)]
    assert (report["figures"]["incidents"], report["figures"]["still_open"]) == (7, 1)
    text = cluster.run("report", "--since", "365d", env={"TZ": "CST-8"}).stdout
    assert "UTC+08:00" in text and "No data from" in text and "n1-3-old" in text
    refused = cluster.run("report", "--csv", cluster.folder / "no" / "such.csv")
    assert refused.returncode == 2 and "cannot write" in refused.stderr


async def test_a_failing_archiver_is_reported_and_the_bus_goes_on(monkeypatch):
    monkeypatch.setattr("sys.executable", "/bin/false")
    async with local_bus() as bus:
        await bus.send(fault("n1"))
        history = await fetch_history(bus, ALWAYS)
        assert history.coverage.began is None and "status 1" in history.warnings[0]
        assert (await bus.send(fault("n2"))).seq == 2


@pytest.mark.nats
async def test_each_broker_of_a_cluster_has_the_same_summaries(brokers):  # noqa: F811
    short = {"retention": Retention(age_s=0.1)}
    async with brokers.serving("a", **short), brokers.connect("a") as bus:
        await bus.send(inventory("n1"))
        opened = await bus.send(fault("n1", 3))
        await until_trimmed(bus)
        await bus.send(npu.NPU_RECOVERED.closing(opened, npu.Recovery(device=3, code="80E18005")))
        first = await fetch_history(bus, ALWAYS)
    # This one joins later, and applies the trims as fast as it can read them.
    async with brokers.serving("b", **short), ftbus.connect(brokers.url("b")) as bus:
        second = await fetch_history(bus, ALWAYS)
    assert [each.seq for each in first.incidents] == [opened.seq] and first.incidents[0].repair_s
    assert (second.incidents, second.coverage.gaps) == (first.incidents, [])
