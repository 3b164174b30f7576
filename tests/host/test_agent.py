"""A whole agent with a health file and a real broker. The source is a toy, or a real script."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import PurePosixPath

import pytest

import ftbus
from ftbus.client.connection import Connection
from ftbus.events.catalog import Note, node, operators, resets
from ftbus.wire import events as wire
from ftbus.wire import messages
from ftbus_agents.console.doctor.results import grade_sources
from ftbus_agents.fleet.state import Fleet
from ftbus_agents.host import registry
from ftbus_agents.host.source import CannotRead, Victim
from ftbus_agents.node.sources import host, kills
from tests.host.toy import ENDED, OCCURRED, symptom, toy_source
from tests.support.cluster import first, history
from tests.support.needs import absent
from tests.support.waiting import until

SMART = """
sources = []
[[rule]]
event = "space=site.disk.smart,name=DISK_FAILING"
impact = "drain"
remedy = "repair"
"""


class Rig:
    """One node, its health file, and a view of its open conditions."""

    def __init__(self, cluster, bus, watch, toy, other):
        self.cluster, self.bus, self.watch, self.toy, self.other = cluster, bus, watch, toy, other
        self.file = cluster.folder / "health.toml"
        self.file.write_text('sources = ["toy", "other"]')

    @contextlib.asynccontextmanager
    async def agent(self, **settings):
        async with self.cluster.agent_here("n1", **{"health": self.file, **settings}) as agent:
            await until(lambda: agent.host.has_looked and agent.bus.watch.current)
            yield agent

    def open(self, name="NODE_FAULT"):
        return [event for event in self.watch.open.values() if event.name == name]

    async def shows(self, **impacts):
        """Wait until just these faults are open, named by the last word of their codes."""

        def seen():
            return {e.payload["code"].split("/")[-1]: e.payload["impact"] for e in self.open()}

        await until(lambda: seen() == impacts)

    async def settled(self, agent):
        """Wait until the toy has been read twice more, and all that followed is on the bus."""
        reads = self.toy.reads
        await until(lambda: self.toy.news.empty() and self.toy.reads > reads + 2)
        await until(lambda: agent.spool.own_events_stored)

    async def release(self):
        await self.bus.send(resets.NODE_PARDONED.draft(Note(), node="n1", condition="pardon"))

    async def reasons(self):
        closings = await history(self.bus, "name=NODE_RECOVERED")
        return {each.payload["code"]: each.payload["reason"] for each in closings}


@pytest.fixture
async def rig(cluster, monkeypatch):
    toy, other = toy_source(), toy_source("other")
    monkeypatch.setattr(host, "_TICK_S", 0.02)
    registry.SOURCES.extend([toy, other])
    cluster.broker_process = cluster.broker()
    try:
        async with cluster.connect() as bus, bus.watch("node=n1") as watch:
            yield Rig(cluster, bus, watch, toy, other)
    finally:
        toy.unblocked.set()
        del registry.SOURCES[-2:]


@contextlib.asynccontextmanager
async def bound(cluster, job, devices, leaves=False):
    rank, hits = Connection(cluster.node_url("n1")), []
    rank.by_type[messages.RankHit] = lambda hit: hits.append(wire.decode(hit.event))
    async with rank.running():
        await until(lambda: rank.node)
        request = messages.BindRequest(job=job, attempt="1", rank=5, devices=devices, explicit=True)
        await rank.ask_node(request)
        yield hits
        if leaves:
            await rank.ask_node(messages.LeaveRequest(reason="it has ended"))


async def test_a_fault_names_the_jobs_that_its_impact_reaches(rig):
    def hit(code):
        return sorted((e.job or "", e.ranks) for e in rig.open() if e.payload["code"] == code)

    async with (
        rig.agent(),
        bound(rig.cluster, "a", [1]) as hits,
        bound(rig.cluster, "b", [2]),
        bound(rig.cluster, "chipless", []),
    ):
        rig.toy.holding = [symptom("fan"), symptom("dimm", device=2), symptom("power")]
        await until(lambda: len(rig.open()) == 5)
        assert hit("toy/fan") == [("", ())]
        assert hit("toy/dimm") == [("b", (5,))]
        assert hit("toy/power") == [("a", (5,)), ("b", (5,)), ("chipless", (5,))]
        assert [each.payload["code"] for each in hits] == ["toy/power"]
        rig.toy.holding = []
        await rig.shows(dimm="drain")


async def test_each_fault_closes_in_its_own_way_across_restarts(rig, monkeypatch):
    rig.toy.holding = [symptom("fan")]
    rig.toy.news.put([symptom(code, OCCURRED) for code in ("dimm", "lockup", "io", "io")])
    async with rig.agent():
        await rig.shows(fan="hold", dimm="drain", lockup="hold", io="note")
    async with rig.agent() as agent:
        await rig.settled(agent)
        assert len(await history(rig.bus, "space=ftb.node.ftbus")) == 4  # nothing is said again
        rig.toy.news.put([symptom("io", OCCURRED)])  # the third, with the two of the last run
        await rig.shows(fan="hold", dimm="drain", lockup="hold", io="drain")
    monkeypatch.setattr(host, "read_boot_id", lambda _: "another")
    async with rig.agent() as agent:
        await rig.shows(fan="hold", dimm="drain")
        await rig.release()
        await rig.shows(fan="hold")  # it still holds
        rig.toy.news.put([symptom("dimm", OCCURRED)])
        await rig.shows(fan="hold", dimm="drain")
    rig.toy.holding = []
    async with rig.agent() as agent:  # the old release must not count again
        await rig.shows(dimm="drain")
        await rig.settled(agent)
        await rig.shows(dimm="drain")
    assert rig.toy.built == [(None, False), (1, False), (2, True), (3, False)]
    assert ("toy/dimm", "part/0") in rig.toy.pardoned
    assert await rig.reasons() == {
        "toy/lockup": "the node has rebooted",
        "toy/io": "the node has rebooted",
        "toy/dimm": "a person has released the node",
        "toy/fan": "it has ended",
    }


async def test_a_pardon_of_one_fault_or_chip_leaves_the_others(rig):
    rig.toy.news.put([symptom("dimm", OCCURRED), symptom("lockup", OCCURRED)])
    async with rig.agent():
        await rig.shows(dimm="drain", lockup="hold")
        pardon = operators.Pardon(code="toy/dimm", component="part/0")
        await rig.bus.send(operators.FAULT_PARDONED.draft(pardon, node="n1", condition="pardon/x"))
        await rig.shows(lockup="hold")
        rig.toy.news.put([symptom("dimm", OCCURRED, device=4)])
        await rig.shows(dimm="drain", lockup="hold")
        pardon = operators.Pardon(device=4)
        await rig.bus.send(operators.FAULT_PARDONED.draft(pardon, node="n1", condition="pardon/4"))
        await rig.shows(lockup="hold")


async def test_the_longest_names_still_fit_into_a_condition(rig):
    async with rig.agent(), bound(rig.cluster, "/" * 255, [1]) as hits:
        rig.toy.holding = [symptom("power", component="/" * 255)]
        await until(lambda: hits)
        await rig.shows(power="drain")


async def test_an_agent_with_a_wiped_folder_keeps_the_faults_that_await_a_person(rig):
    rig.toy.holding = [symptom("fan"), symptom("power")]
    rig.toy.news.put([symptom("dimm", OCCURRED), symptom("lockup", OCCURRED)])
    async with rig.agent():
        await rig.shows(fan="hold", power="drain", dimm="drain", lockup="hold")
    shutil.rmtree(rig.cluster.folder / "n1")
    rig.toy.holding = [symptom("fan")]
    async with rig.agent():
        await rig.shows(fan="hold", dimm="drain", lockup="hold")
        assert list(await rig.reasons()) == ["toy/power"]
        await rig.release()
        await rig.shows(fan="hold")


async def test_a_log_that_is_read_again_does_not_bring_back_what_was_released(rig):
    before = rig.bus.now() - 60
    await rig.release()
    rig.toy.news.put([symptom("dimm", OCCURRED, time=before), symptom("lockup", OCCURRED)])
    async with rig.agent():
        await rig.shows(lockup="hold")
    assert len(await history(rig.bus, "name=NODE_FAULT")) == 1


async def test_faults_come_and_go_during_an_outage_and_a_wiped_bus_gets_them_back(rig):
    rig.toy.holding = [symptom("fan")]
    async with rig.agent(), bound(rig.cluster, "a", [1]) as hits:
        await rig.shows(fan="hold")
        rig.cluster.broker_process.kill()
        shutil.rmtree(rig.cluster.folder / "broker")
        rig.toy.holding = [symptom("power")]
        await until(lambda: hits)
        rig.cluster.broker_process.start()
        await rig.shows(power="drain")


async def test_without_the_flag_the_last_runs_faults_close_and_no_source_runs(rig):
    rig.toy.holding, rig.other.failure = [symptom("fan")], CannotRead("no")
    async with rig.agent():
        await rig.shows(fan="hold")
        await until(lambda: rig.open("SOURCE_FAILED"))
    async with rig.agent(health=None):
        await until(lambda: not (rig.open() or rig.open("SOURCE_FAILED")))
    assert len(rig.toy.built) == 1


@pytest.mark.parametrize("how", ["cannot read", "crashed", "not answered"])
async def test_a_broken_source_says_so_keeps_its_faults_and_affects_no_other(rig, how):
    rig.toy.holding = [symptom("fan"), symptom("power")]
    async with rig.agent():
        await rig.shows(fan="hold", power="drain")
        if how == "not answered":
            rig.toy.unblocked.clear()
            rig.toy.timeout_s = 0.05
        else:
            rig.toy.failure = CannotRead(how) if how == "cannot read" else KeyError("bug")
        [failure] = await until(lambda: rig.open("SOURCE_FAILED"))
        assert (failure.payload["source"], how in failure.payload["reason"]) == ("toy", True)
        assert "toy cannot read" in grade_sources(Fleet([failure]).node("n1"))[0].detail
        rig.toy.holding, rig.other.holding = [symptom("power")], [symptom("dimm")]
        rig.cluster.hardware("n1").raise_fault(3, 0x80E18005)
        await until(lambda: rig.open("NPU_FAULT"))
        await rig.shows(fan="hold", power="drain", dimm="drain")
        await rig.release()  # a person's word is enough for what cannot be read
        await rig.shows(dimm="drain")
        rig.toy.failure, rig.toy.timeout_s = None, 60
        rig.toy.unblocked.set()
        await rig.shows(power="drain", dimm="drain")
        await until(lambda: not rig.open("SOURCE_FAILED"))


async def test_a_source_that_the_host_lacks_fails_only_if_the_file_names_it(rig):
    rig.toy.absent = rig.other.absent = "there is no such device"
    rig.file.write_text(f'root = "{rig.cluster.folder}"\n[other]\n')
    async with rig.agent() as agent:
        await until(lambda: rig.open("SOURCE_FAILED") and agent.spool.own_events_stored)
        failed = {each.payload["source"] for each in await history(rig.bus, "name=SOURCE_FAILED")}
    assert failed & {"toy", "other"} == {"other"}


async def test_a_flood_opens_a_bounded_number_of_faults_and_hides_no_bad_one(rig):
    for batch in range(10):
        parts = (f"disk/{batch}-{number}" for number in range(300))
        rig.toy.news.put([symptom("io", OCCURRED, part) for part in parts])
    for _ in range(300):
        rig.toy.news.put([symptom("power", OCCURRED), symptom("power", ENDED)] * 5)
    rig.toy.news.put([symptom("dimm", OCCURRED)])
    async with rig.agent() as agent:
        await rig.settled(agent)
        await rig.shows(io="note", dimm="drain")
        assert len(rig.open()) <= 64
        assert len(await history(rig.bus, "space=ftb.node.ftbus")) < 300
        assert len(json.dumps(agent.spool.recall("host"))) < 200_000


async def test_what_a_chip_reports_while_it_is_serviced_is_no_fault(rig):
    async with rig.agent() as agent:
        agent.chips.apply(agent.chips.health.begin_reset([2], rig.bus.now()))
        rig.toy.holding = [symptom("power", device=2), symptom("fan", device=3)]
        await rig.settled(agent)
        await rig.shows(fan="hold")


async def test_an_oom_kill_is_told_to_its_job_and_is_no_fault(rig, monkeypatch):
    monkeypatch.setattr(kills, "_cgroup", lambda _: PurePosixPath("/slurm/job_7"))

    def kill(victim):
        return symptom("oom", OCCURRED, description=f"killed {victim.pid}", victim=victim)

    stranger = Victim(2**22 + 1, os.getuid(), "/user.slice/session-of-someone.scope")
    async with rig.agent() as agent:
        async with bound(rig.cluster, "a", [1], leaves=True):
            rig.toy.news.put([kill(Victim(2**22 + 2, uid=54321)), kill(Victim(os.getpid()))])
            rig.toy.news.put([kill(stranger), kill(Victim(2**22 + 3, os.getuid()))])
            await rig.settled(agent)
        await until(lambda: not list(agent.bindings))  # the kill is read after its rank has left
        rig.toy.news.put([kill(Victim(2**22 + 4, os.getuid(), "/slurm/job_7/step_1"))])
        await rig.settled(agent)
        told = await history(rig.bus, "name=FTB_MPICH_RESOURCES")
    assert [(e.job, e.attempt, e.ranks, e.payload["reason"]) for e in told] == [
        ("a", "1", (5,), f"killed {pid}") for pid in (os.getpid(), 2**22 + 3, 2**22 + 4)
    ]
    assert not await history(rig.bus, "name=NODE_FAULT")


async def test_a_sites_condition_is_a_fault_until_its_publisher_closes_it(rig):
    rig.file.write_text(SMART)
    publish = "publish", "site.disk.smart", "DISK_FAILING", "--severity", "fatal"
    async with rig.agent():
        for name in ("n2", "n1"):
            await asyncio.to_thread(rig.cluster.run, *publish, "--node", name, "--condition", name)
        await rig.shows(DISK_FAILING="drain")
    [fault] = map(node.NODE_FAULT.read, rig.open())
    assert (fault.source, fault.component, fault.remedy) == ("events", "n1", "repair")
    assert fault.description.startswith("site.disk.smart DISK_FAILING from ")
    assert "ftbus publish --close" in fault.advice
    await rig.bus.publish("site.disk.smart", "DISK_OK", node="n1", condition="n1", closes=True)
    async with rig.agent():
        await rig.shows()


async def test_one_off_events_are_counted_once_even_if_the_agent_was_away(rig):
    rig.file.write_text(SMART + 'count = 3\nwindow = "1h"\ncomponent = "disk/{disk}"\n')

    async def alarm(disk):
        await rig.bus.publish("site.disk.smart", "DISK_FAILING", node="n1", payload={"disk": disk})

    async with rig.agent() as agent:
        await until(lambda: agent.host._note.places)
        for disk in "abbb":
            await alarm(disk)
        await rig.shows(DISK_FAILING="drain")
    for disk in "accc":
        await alarm(disk)
    async with rig.agent():
        await until(lambda: len(rig.open()) == 2)
        assert {each.payload["component"] for each in rig.open()} == {"disk/b", "disk/c"}
        await rig.release()
        await rig.shows()


AS_NOBODY = """
import asyncio, json, os, sys, ftbus
async def main():
    async with ftbus.connect(sys.argv[1]):  # imports all that it needs, while it still can
        os.setuid(65534)
    async with ftbus.connect(sys.argv[1]) as bus:
        for name, closes in json.loads(sys.argv[2]):
            try:
                await bus.publish("site.disk.smart", "DISK_FAILING", condition=name, closes=closes)
            except ftbus.NotPermitted:
                print("refused", name)
asyncio.run(main())
"""


async def test_an_ordinary_user_can_neither_raise_nor_close_nor_hide_a_fault(rig):
    if os.getuid():
        absent("only root can act as another user")
    rig.file.write_text(SMART)
    url = rig.cluster.node_url("n1")

    async def as_nobody(*events):
        process = rig.cluster.spawn(sys.executable, "-c", AS_NOBODY, url, json.dumps(events))
        await until(lambda: process.popen.poll() is not None)
        assert process.popen.returncode == 0
        return process.output

    async with rig.agent(), ftbus.connect(url) as root:
        assert await as_nobody((None, False), ("nvme0", False), ("nvme1", False)) == ""
        await root.publish("site.disk.smart", "DISK_FAILING", condition="nvme0")
        await rig.shows(DISK_FAILING="drain")
        assert await as_nobody(("nvme0", True), ("nvme0", False)) == "refused nvme0\n" * 2
    faults = await history(rig.bus, "space=ftb.node.ftbus")
    assert [each.payload["component"] for each in faults] == ["nvme0"]


async def test_sighup_regrades_and_removes_and_keeps_the_old_file_if_the_new_is_bad(rig):
    def check(name, impact):
        command = '["sh", "-c", "echo full; exit 2"]'
        return f'[[check]]\nname = "{name}"\ncommand = {command}\nimpact = "{impact}"\n'

    rig.file.write_text(SMART + check("a", "hold") + check("b", "hold"))
    agent = rig.cluster.agent("n1", "--health", rig.file)
    await rig.bus.publish("site.disk.smart", "DISK_FAILING", node="n1", condition="nvme0")
    await rig.shows(a="hold", b="hold", DISK_FAILING="drain")
    rig.file.write_text(check("a", "evict"))
    agent.send_signal(signal.SIGHUP)
    agent.wait_for("keeping the old health file: .*line 4: check 1, impact")
    rig.file.write_text(check("a", "abort"))
    agent.send_signal(signal.SIGHUP)
    await rig.shows(a="abort")
    assert set(await rig.reasons()) == {"check/b", "event/DISK_FAILING"}
    assert "are: check/a\n" in agent.output  # a simulated node does not read its host's logs
    assert agent.stop() == 0


async def test_a_missing_file_is_told_of_and_no_refusal_until_it_has_been_there(rig, caplog):
    def doctor():
        return [each.detail for each in grade_sources(Fleet(rig.watch.open.values()).node("n1"))]

    file = rig.cluster.folder / "etc/ftbus/health.toml"
    file.parent.mkdir(parents=True)
    caplog.set_level("INFO")
    async with rig.agent(health=file) as agent:
        assert "impact above note" in (await until(doctor))[0]
        [rule] = agent.host.file.rules.grading("pcie/fatal")
        assert "the lack of /etc/ftbus/health.toml keeps this from being drain" in rule.advice
        agent.host.reload()  # as when only the policy has changed
        await until(lambda: "reloaded the health file" in caplog.text)
        file.touch()
        agent.host.reload()
        await until(lambda: not doctor())
        file.unlink()
        agent.host.reload()
        await until(lambda: rig.open("RELOAD_REFUSED"))


async def test_inject_needs_no_health_file_and_its_fault_outlasts_a_restart(rig):
    async def inject(*arguments):
        return (await asyncio.to_thread(rig.cluster.run, "inject", "n1", *arguments)).stdout

    async with rig.agent(health=None), bound(rig.cluster, "a", [1]):
        await rig.cluster.ready("n1")
        assert (
            await inject("fan/2", "toy/fan")
            == "n1 fan/2: toy/fan is open as hold, and hits no job\n"
        )
        assert "open as abort, and hits job a" in await inject(
            "psu/1", "burnt", "--impact", "abort"
        )
    async with rig.agent(health=None):
        assert await inject("psu/1", "burnt", "--clear") == "n1 psu/1: burnt has cleared\n"
        await rig.shows(fan="hold")
        await rig.release()
        await rig.shows()
    assert (await first(rig.bus, "name=NODE_FAULT")).payload["remedy"] == "repair"
