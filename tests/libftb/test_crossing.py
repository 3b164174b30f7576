"""Events that cross between C and the rest of the bus."""

import asyncio
import base64
import os

import pytest

from tests.libftb.rig import NODE, Shell
from tests.support.cluster import first
from tests.support.waiting import take, until

pytestmark = [pytest.mark.cc, pytest.mark.xdist_group("libftb")]

CULPRITS = {
    b"[id: {kvs_1_0:{3}}]": ("kvs_1_0", (3,)),
    b"[id: {a:b c:{0-2, 7}}]": ("a:b c", (0, 1, 2, 7)),
    b"pgid:0 rank:5": ("own", (5,)),
    b"pgid:12 ranks:4-6": ("own", (4, 5, 6)),
    b"pgid:0 ranks:0-11999": ("own", tuple(range(12000))),
    b"pgid:0 ranks:0-2000000000": ("own", ()),
    b"pgid:0 ranks:6-4": ("own", ()),
    b"[id: {peer:{-1}}]": ("peer", ()),
    b"[id: {peer:{99999999999999999999}}]": ("peer", ()),
    b"[id: {cut:{3": ("own", ()),
    b"[id: {" + b"j" * 300 + b":{3}}]": ("own", ()),
    b"[id: {caf\xe9:{3}}]": ("own", ()),
    b"rank:5": ("own", ()),
    b"": ("own", ()),
}


async def test_mpi_payloads_become_the_job_and_ranks(shell, shared, space):
    shell.connect(space, job="own", DEAD="error")
    shell.subscribe(f"event_space={space},jobid=own")
    async with shared.connect() as bus, bus.subscribe(f"space={space}") as events:
        for payload in CULPRITS:
            shell.publish("DEAD", payload)
        stored = await take(events, len(CULPRITS))
    assert [(event.job, event.ranks) for event in stored] == list(CULPRITS.values())
    assert [shell.next().payload for _ in CULPRITS] == list(CULPRITS)


@pytest.mark.parametrize("garbage", ["\x03\udcfe", "/usr/lib/x86_64-linux-gnu"])
def test_hydras_unset_job_id_is_no_job(shell, garbage):
    shell.connect("ftb.mpi.hydra", job=garbage, FTB_MPI_PROCS_DEAD="error")
    shell.subscribe("event_space=ftb.mpi.hydra")
    shell.publish("FTB_MPI_PROCS_DEAD", b"pgid:0 rank:1")
    assert shell.next().job == ""


async def test_python_reads_text_as_text_and_bytes_as_base64(shell, shared, space):
    shell.connect(space, NOTE="INFO")
    async with shared.connect() as bus, bus.subscribe(f"space={space}") as events:
        for payload in ("芯片 3".encode(), b"\xff\x00\x01", b"said\0more"):
            shell.publish("NOTE", payload)
        shell.do("follow-up", 0, "NOTE")
        text, binary, both, response = await take(events, 4)
    assert (text.payload["text"], text.severity, text.node) == ("芯片 3", "info", NODE)
    assert "data" not in text.payload["ftb"] and "text" not in binary.payload
    assert base64.b64decode(binary.payload["ftb"]["data"]) == b"\xff\x00\x01"
    assert both.payload["text"] == "said"
    assert (response.cause, response.payload["ftb"]["type"]) == (both.id, 2)


SUMMARIES = [
    ({"text": "node7 node9"}, "node7 node9"),
    ({"text": "é" * 200}, "é" * 183),
    ({}, ""),
    (
        {"n": -3, "big": 2**63, "low": -(2**40), "x": 0.25, "ok": True, "none": None, "e": ""},
        'n=-3 big=9223372036854775808 low=-1099511627776 x=0.25 ok=true e=""',
    ),
    (
        {"a b": 'say "x"\n\0', "tree": {"k": [1, "v", None]}},
        r'"a b"="say \"x\"\u000a\u0000" tree={"k":[1,"v",null]}',
    ),
    ({"long": "y" * 300, "huge": "z" * 60_000, "code": "A1"}, f"code=A1 long={'y' * 300} ..."),
    ({"ftb": "not ours"}, 'ftb="not ours"'),
]


async def test_c_reads_any_payload_as_one_line(shell, shared, space):
    shell.connect(space)
    shell.subscribe(f"event_space={space}")
    async with shared.connect() as bus:
        for payload, summary in SUMMARIES:
            await bus.publish(space, "NOTE", payload=payload)
            assert shell.next().payload.decode() == summary


async def test_names_too_long_for_ftb_are_cut_and_can_still_be_selected(shell, shared, space):
    name, job = "N" * 40, "llama-70b-pretrain"
    shell.connect(space)
    shell.subscribe(f"event_space={space},event_name={name[:31]},jobid={job[:15]}")
    async with shared.connect(name="c" * 20) as bus:
        await bus.publish(space, name, job=job, attempt="2", ranks=[1, 2])
    event = shell.next()
    assert (event.name, event.job, event.client) == (name[:31], job[:15], "c" * 15)
    assert event.payload == b"job=llama-70b-pretrain attempt=2 ranks=[1,2]"


async def test_c_hears_an_npu_fault_and_its_answer_names_it_as_the_cause(
    builds, node_url, shared, space
):
    with Shell(builds["address"], node_url) as shell:
        shell.connect(space, SEEN="info")
        shell.subscribe("event_space=ftb.npu.all,event_name=NPU_FAULT")
        assert shared.run("inject", NODE, 3, "80E18005").returncode == 0
        fault = shell.next()
        assert (fault.severity, fault.host) == ("fatal", NODE)
        assert fault.payload.startswith(b"device=3 code=80E18005 level=RestartNPU ")
        shell.do("respond", 0, "SEEN")
    async with shared.connect() as bus:
        answer = await first(bus, f"space={space}")
        assert answer.cause == (await first(bus, "name=NPU_FAULT")).id


async def test_a_refusal_is_reported_once_and_stops_nothing(shell, space):
    shell.connect(space, NPU_FAULT="fatal", NOTE="info")
    shell.subscribe(f"event_space={space}")
    shell.publish("NPU_FAULT", count=2)
    shell.publish("NOTE")
    assert shell.next().name == "NOTE"
    shell.do("disconnect")
    [warning] = shell.warnings
    assert "refused" in warning and "may not publish NPU_FAULT" in warning


def test_a_brokers_own_socket_serves_too(build, shared, space):
    with Shell(build, f"ipc://{shared.folder}/absent.sock, {shared.url}") as shell:
        shell.connect(space, NOTE="info")
        shell.subscribe(f"event_space={space}")
        for seqnum in (1, 2):
            shell.publish("NOTE")
            assert shell.next().seqnum == seqnum
            shell.do("compare")
        shell.do("disconnect")
        assert shell.warnings == []


@pytest.mark.skipif(os.getuid() != 0, reason="only root's local events are graded")
@pytest.mark.parametrize("build", ["plain"], indirect=True)
async def test_a_rule_makes_a_node_fault_of_a_c_programs_event(build, shared, space, tmp_path):
    health = tmp_path / "health.toml"
    health.write_text(f'sources = []\n[[rule]]\nevent = "space={space}"\nimpact = "drain"')
    async with shared.agent_here("graded", health=health) as agent, shared.connect() as bus:
        await until(lambda: agent.host._note.places)  # it follows the rule's events

        def publish():
            with Shell(build, shared.node_url("graded")) as shell:
                shell.connect(space, DISK_FAILING="fatal")
                shell.publish("DISK_FAILING", b"nvme0 wears out")

        await asyncio.to_thread(publish)
        fault = (await first(bus, "name=NODE_FAULT,node=graded")).payload
    assert (fault["impact"], fault["component"]) == ("drain", space)
    assert "nvme0 wears out" in fault["description"]
