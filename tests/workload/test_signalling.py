"""The agent sends a wrapped command its SIGTERM, but only where the wrapper would have at once."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from ftbus.events.catalog import Note, npu, ranks
from ftbus.events.event import Role
from ftbus.launches import LaunchId, with_launches
from ftbus.wire import events as wire
from ftbus.workload import consent, processes, rules
from ftbus_agents.node.ranks import signalling
from tests.support.needs import absent
from tests.support.waiting import until
from tests.workload.rig import RUN, rig_of, says, statuses

FROM_AGENT = f"SIGTERM from {os.getpid()}\n"  # the rig's agents run in this process
# Two processes, which say who has sent each SIGTERM. Given a status, they then exit with it.
TELLING = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.fork() and print("ready", flush=True)
while True:
    os.write(1, b"SIGTERM from %d\\n" % signal.sigwaitinfo([signal.SIGTERM]).si_pid)
    sys.argv[1:] and os._exit(int(sys.argv[1]))
"""
COMMAND = (sys.executable, "-S", "-c", TELLING)
WRAPPED = (*RUN, "--grace", "1", "--", *COMMAND)
LINE = "ending: fault 80E18005 (RestartNPU) on device 0 of n1\n"
FAULT = npu.NPU_FAULT.draft(
    npu.Fault(device=0, code="80E18005", level=npu.Level.RESTART_NPU),
    node="n1", job="train", attempt="1",
)  # fmt: skip
ENDING = rules.Ending(75, "a fault", "its id")


def event_of(draft=FAULT, **changes):
    event, _ = wire.from_draft(draft, "the fault", "agent", time.time())
    return event.model_copy(update={"role": Role.AGENT.value, **changes})


def signal_for(rig, event):
    """Have the agent signal for an event that no wrapper is sent, and count the commands."""
    node = rig.nodes["n1"]
    return len(node.ranks.signaller.signal_for(event, node.socket.clients.values()))


async def started(rig, *command, **more):
    rank = rig.rank(*command, **more)
    await says(rank, "ready")
    return rank


async def test_each_process_on_each_node_gets_one_sigterm_and_it_is_the_agents(cluster):
    async with rig_of(cluster, "n1", "n2") as rig:
        both = [rig.rank(*WRAPPED, rank=n, size=2, node=f"n{n + 1}") for n in range(2)]
        for rank in both:
            await says(rank, "ready")
        followed = rig.nodes["n2"].relay.shared._upstreams
        await until(lambda: any("NPU_FAULT" in each and "attempt" not in each for each in followed))
        rig.fault(0)
        assert await statuses(*both) == [75, 75]
        for number, rank in enumerate(both):
            assert rank.output.count("SIGTERM") == rank.output.count(FROM_AGENT) == 2
            assert rank.output.count("ftbus:") == rank.output.count(f"rank {number}: {LINE}") == 1
        [fault] = await rig.events("name=NPU_FAULT")
        reports = await rig.events("name=FTB_MPI_PROCS_ABORTED", 2)
        assert [report.cause for report in reports] == [fault.id] * 2


@pytest.mark.parametrize("status", ["0", "1"])
async def test_a_wrapper_that_sees_only_the_death_ends_as_if_it_had_heard(rig, status):
    rank = await started(rig, *WRAPPED, status)
    assert signal_for(rig, event_of()) == 1
    assert await statuses(rank) == [75]
    assert rank.output.count("ftbus:") == rank.output.count(LINE) == 1
    [report] = await rig.events("name=FTB_MPI_PROCS_ABORTED|FTB_MPI_PROCS_DEAD")
    assert (report.name, report.cause) == ("FTB_MPI_PROCS_ABORTED", "the fault")
    assert report.payload["reason"] in LINE


async def test_nothing_is_signalled_for_an_event_that_the_wrapper_would_not_end_for(rig):
    variables = {"FTBUS_JOB": "", "TORCHELASTIC_RUN_ID": "train", "RANK": "0"}
    rank = await started(rig, *WRAPPED, **variables)
    [binding] = await rig.bound(1)
    ours = replace(FAULT, attempt=binding.attempt)
    mild = npu.Fault(device=0, code="80E18005", level=npu.Level.RESTART_REQUEST)
    namesake = with_launches(ours.payload, [LaunchId("other", "elsewhere")])
    for event in (
        event_of(ours, job="other"),
        event_of(ours, attempt="7"),
        event_of(ours, role=Role.PUBLISHER.value),
        event_of(ours, role=Role.LOCAL.value, user="another"),
        event_of(ours, payload={**ours.payload, "inferred": True}),
        event_of(ours, payload=namesake),
        event_of(ours, closes=True),
        event_of(ours, payload=npu.NPU_FAULT.draft(mild).payload),
    ):
        assert signal_for(rig, event) == 0, event
    assert signal_for(rig, event_of(ours)) == 1
    await says(rank, FROM_AGENT)


async def test_an_event_that_the_wrapper_must_look_into_is_left_to_it_with_all_later_ones(rig):
    death = ranks.FTB_MPI_PROCS_DEAD.draft(Note(), job="peer", attempt="1", ranks=[1])
    unnamed = {"FTBUS_JOB": "", "TORCHELASTIC_RUN_ID": "namesake", "RANK": "0"}
    events = {
        "peer": event_of(death),
        "past": event_of(job="past", seq=1),
        "namesake": event_of(job="namesake", seq=1, stored=wire.moment(time.time() + 600)),
    }
    for job, event in events.items():
        await started(rig, *WRAPPED, job=job, **(unnamed if job == "namesake" else {}))
        [binding] = await rig.bound(1, f"job={job}")
        assert len(rig.nodes["n1"].ranks.signaller._wrappers) == 1
        assert signal_for(rig, event.model_copy(update={"attempt": binding.attempt})) == 0
        assert signal_for(rig, event_of(job=job, attempt=binding.attempt)) == 0, job


GUARDED = "import ftbus, time\nwith ftbus.guard(): print('ready', flush=True); time.sleep(600)"
AS_NOBODY = ("sh", "-c", "setpriv --reuid 65534 sh -c 'echo ready; exec sleep 600'; exit")


@pytest.mark.parametrize(
    "words",
    [
        ("--observe", *COMMAND),
        ("--recover", *COMMAND),
        ("--grace", "0", *COMMAND),
        (sys.executable, "-c", GUARDED),
        AS_NOBODY,
    ],
    ids=["observing", "recovering", "no grace", "guarded", "another user's process"],
)
async def test_some_commands_are_left_to_their_wrappers(rig, words):
    if words is AS_NOBODY and os.getuid():
        absent("only root can start another user's process")
    await started(rig, *RUN, *words)
    assert signal_for(rig, event_of()) == 0


async def test_a_suspended_command_is_not_woken_while_its_wrapper_cannot_kill_it(rig):
    rank = await started(rig, *WRAPPED)
    rank.send_signal(signal.SIGSTOP)
    await until(lambda: processes.look_up(rank.pid).stopped)
    assert signal_for(rig, event_of()) == 0
    rank.send_signal(signal.SIGCONT)


async def test_a_wrapper_that_is_sent_an_event_twice_is_signalled_for_once(rig):
    """A subscription from before an outage may be open beside its successor."""
    await started(rig, *WRAPPED)
    node = rig.nodes["n1"]
    clients = list(node.socket.clients.values())
    assert node.ranks.signaller.signal_for(event_of(), clients * 2) == clients


async def test_an_agent_that_observes_or_has_other_rules_signals_nothing(cluster, monkeypatch):
    async with rig_of(cluster, "n1", observe=True) as rig:
        await started(rig, *WRAPPED)
        assert not rig.nodes["n1"].ranks.signaller._wrappers
        monkeypatch.setattr(rules, "VERSION", rules.VERSION + 1)
        async with cluster.agent_here("n2") as newer:
            await cluster.ready("n2")
            await started(rig, *WRAPPED, node="n2", rank=1)
            assert not newer.ranks.signaller._wrappers


async def test_a_command_that_its_wrapper_has_signalled_is_not_signalled_again(rig, monkeypatch):
    rank = await started(rig, *RUN, "--grace", "1", "--", *COMMAND)
    signaller = rig.nodes["n1"].ranks.signaller
    monkeypatch.setattr(signaller, "signal_for", lambda *_: [])  # as if it had been stopped
    await rig.bus.send(ranks.RANKS_HUNG.draft(ranks.Hang(), job="train", attempt="1"))
    await says(rank, "SIGTERM")
    monkeypatch.undo()
    assert signaller._wrappers and signal_for(rig, event_of()) == 0
    assert await statuses(rank) == [77] and FROM_AGENT not in rank.output


async def test_a_tree_that_would_hold_the_agent_up_is_left_to_its_wrapper(rig, monkeypatch):
    monkeypatch.setattr(signalling, "_MOST_THREADS", 3)
    both = [await started(rig, *WRAPPED, rank=number, size=2) for number in range(2)]
    rig.fault(0)
    assert await statuses(*both) == [75, 75]
    assert [rank.output.count("SIGTERM") for rank in both] == [2, 2]
    assert [rank.output.count(FROM_AGENT) for rank in both] == [2, 0]


async def test_only_the_command_is_signalled_in_a_pid_namespace_too(rig):
    """The wrapper inherits a child from the shell, as it does a `tee` that keeps a job's log."""
    namespace = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        absent("this user may not make a pid namespace")
    script = '(sleep 600 & exec "$@"); echo "status $?"; exec sleep 601'
    rank = await started(rig, *namespace, "sh", "-c", script, "sh", *WRAPPED, "0")
    [inherited] = (
        pid
        for pid in processes.descendants(rank.pid)
        if processes.read(f"/proc/{pid}/cmdline") == b"sleep\x00600\x00"
    )
    assert signal_for(rig, event_of()) == 1
    await says(rank, "status 75")
    assert rank.output.count("SIGTERM from 0\n") == 2 and processes.look_up(inherited)


def test_consent_is_used_once_and_only_while_it_is_given():
    ours = consent.SignalConsent()

    def use(uid=None):
        return consent.use_consent(os.getpid(), ours.descriptor, uid or os.getuid(), ENDING)

    assert not use()
    ours.give()
    assert ours.withdraw() is None and not use()
    ours.give()
    fcntl.flock(ours.descriptor, fcntl.LOCK_EX)
    assert not use(), "the agent never waits for a wrapper"
    fcntl.flock(ours.descriptor, fcntl.LOCK_UN)
    assert not use(uid=12345)
    assert use() and not use()
    assert ours.withdraw() == ENDING and ours.withdraw() is None
    os.close(ours.descriptor)


def test_the_agent_writes_to_no_other_file_that_a_wrapper_names(tmp_path):
    (path := tmp_path / "other").write_bytes(content := b"given".ljust(4096, b"\0"))
    with path.open("rb") as file:
        for descriptor in (file.fileno(), 2**40):
            assert not consent.use_consent(os.getpid(), descriptor, os.getuid(), ENDING)
    assert path.read_bytes() == content
