"""How soon ranks react to a fault, and to a hang.

Faults are raised on simulated chips, whose callback goes through the real worker, agent, spool
and broker. Each clock starts just before the simulator records the fault and calls back.

- Wrapper: how long after `ftbus run` its command begins, and the memory of the wrapper, its reaper
  and its witness. RSS counts a shared page in each of them. PSS shares it out, here among 8 ranks.
- Abort: 16 idle ranks on two nodes, until the last command is dead, and until the last rank is
  gone. Under `ftbus run` that is the wrapper, which exits after its command. The released commit
  runs its own broker, agents and ranks.
- Busy guard: one rank that computes in Python and has 32 idle threads, until it is gone.
- Fan-out: 1,024 ranks' sessions behind 128 node sockets, until the last has the event. One node is
  a whole agent; the others have no driver, and share a few processes, as do the ranks.
- Hang: one of two gloo ranks is stopped by SIGSTOP, until the first step after the restart. All
  three have the same time-out: the process group's under plain torchrun, the heartbeat's under
  ft_launcher, and the guard's under torchrun with ftbus.
"""

import asyncio
import compileall
import contextlib
import math
import os
import re
import resource
import select
import signal
import subprocess
import sys
import time
import timeit
from functools import partial
from pathlib import Path

import ftbus
from benchmarks.processes import ROOT, child, family, scratch
from benchmarks.report import figure, heading, milliseconds, percentile
from ftbus.linux import pidfd_open
from ftbus.workload.identity import Identity
from ftbus.workload.launch import Options
from ftbus.workload.processes import look_up
from ftbus.workload.session import RankSession
from ftbus_agents.node.daemon import NodeAgent
from ftbus_agents.node.settings import AgentSettings
from ftbus_agents.npu.driver.config import SimulatedChips
from tests.formats.released import COMMIT, released_source
from tests.support.cluster import Cluster
from tests.support.netns import private_network
from tests.support.waiting import until, until_blocking

FATAL = 0x80E18005
CHIPS = 8
HANG_TIMEOUT_S = 3
STALL_S = 75
TORCH = ROOT / ".tools" / "environments" / "torch" / "bin"
SLEEP = ("sleep", "600")
WRAPPED = ("-m", "ftbus", "run", "--", *SLEEP)
GUARDED = ("-c", "import ftbus, time\nwith ftbus.guard(): time.sleep(600)")
BUSY = """
import ftbus, threading, time
for _ in range(32):
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
with ftbus.guard():
    while True:
        pass
"""
TRAINING = f"""
import contextlib, datetime, os, sys, time
import torch, torch.distributed as dist

peer, marks = sys.argv[1:]
dist.init_process_group("gloo")
group, step, scope = None, lambda: None, contextlib.ExitStack()
if peer == "torchrun":
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds={HANG_TIMEOUT_S}))
elif peer == "ft_launcher":
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient
    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()
    step = monitor.send_heartbeat
else:
    import ftbus
    step = scope.enter_context(ftbus.guard(hang_timeout={HANG_TIMEOUT_S})).progress
with scope:
    for count in range(10**9):
        dist.all_reduce(torch.ones(1), group=group)
        step()
        if count == 0 and dist.get_rank() == 1:
            with open(marks, "a") as file:
                print(os.getpid(), time.monotonic(), file=file)
        time.sleep(0.02)
"""


@contextlib.contextmanager
def cluster_of(*nodes, source=ROOT):
    """A broker and agents. They and the ranks run the ftbus that is in the folder `source`."""
    with scratch() as folder:
        cluster = Cluster(folder)
        cluster.environment |= {"PYTHONPATH": f"{source}:{source}/agents", "PYTHONSAFEPATH": "1"}
        where = cluster.spawn(sys.executable, "-c", "import ftbus; print(ftbus.__file__)")
        where.wait_for(re.escape(f"{source}/ftbus/"))  # or one version would be set against itself
        try:
            cluster.broker()
            for node in nodes:
                cluster.agent(node)
            asyncio.run(cluster.ready(*nodes))
            yield cluster
        finally:
            for process in reversed(cluster.processes):
                process.kill_group()


def sources():
    """The folders of today's code and of the released commit, compiled as an installation is."""
    for source in (ROOT / "ftbus", ROOT / "agents"):
        compileall.compile_dir(source, quiet=1)
    return {"today": ROOT, COMMIT: released_source()}


async def wait_open(cluster, filter, count):
    async with cluster.connect() as bus, bus.watch(filter) as conditions:
        await until(lambda: len(conditions.open) == count, timeout=300)


def raise_fault(cluster):
    hardware = cluster.hardware("n0")
    began = time.monotonic()
    hardware.raise_fault(0, FATAL)
    return began


def clear_fault(cluster):
    cluster.hardware("n0").clear_fault(0, FATAL)
    asyncio.run(wait_open(cluster, "name=NPU_FAULT", 0))


def start_rank(cluster, arguments, attempt, rank):
    variables = {
        "FTBUS_URL": cluster.node_url(f"n{rank // CHIPS}"),
        "FTBUS_JOB": "abort",
        "FTBUS_ATTEMPT": attempt,
        "FTBUS_RANK": str(rank),
        "FTBUS_WORLD_SIZE": str(2 * CHIPS),
        "FTBUS_DEVICES": str(rank % CHIPS),
    }
    return cluster.spawn(sys.executable, *arguments, env=variables)


def command_of(wrapper):
    """The pid of a wrapper's command, once that has begun."""
    names = {pid: Path(f"/proc/{pid}/comm").read_text().strip() for pid in family(wrapper.pid)}
    return next((pid for pid, name in names.items() if name == SLEEP[0]), None)


def wait_dead(pidfds):
    """Returns the time at which the last of these processes had died."""
    for pidfd in reversed(pidfds):  # the far node's first, so that this process seldom wakes
        select.select([pidfd], [], [])
    dead = time.monotonic()
    for pidfd in pidfds:
        os.close(pidfd)
    return dead


def abort_once(cluster, arguments, attempt, size=2 * CHIPS):
    """Returns how long it took until the commands were dead, and until the ranks were gone."""
    ranks = [start_rank(cluster, arguments, attempt, rank) for rank in range(size)]
    asyncio.run(wait_open(cluster, "name=RANK_BOUND", len(ranks)))
    time.sleep(0.5)  # so that the job's start is not part of its end
    commands = [pidfd_open(command_of(rank)) for rank in ranks if arguments is WRAPPED]
    whole = [pidfd_open(rank.pid) for rank in ranks]
    began = raise_fault(cluster)
    dead, gone = wait_dead(commands), wait_dead(whole)
    statuses = {rank.popen.wait() for rank in ranks}
    assert statuses == {75}, statuses
    asyncio.run(wait_open(cluster, "name=RANK_BOUND", 0))
    clear_fault(cluster)
    return dead - began, gone - began


def signal_and_reap(command):
    """The floor: how long one process takes to end 16 children of its own."""
    children = [subprocess.Popen(command) for _ in range(2 * CHIPS)]
    until_blocking(lambda: all(look_up(each.pid).state == "S" for each in children))
    time.sleep(0.1)
    began = time.monotonic()
    for each in children:
        os.kill(each.pid, signal.SIGTERM)
    for each in children:
        each.wait()
    return time.monotonic() - began


def measure_aborts(versions, arguments, rounds):
    """The versions take turns, so that whatever else the machine does falls on both."""
    samples = {name: [] for name in versions}
    with contextlib.ExitStack() as stack:
        clusters = [
            stack.enter_context(cluster_of("n0", "n1", source=each)) for each in versions.values()
        ]
        for attempt in range(rounds):
            for name, cluster in zip(versions, clusters, strict=True):
                samples[name].append(abort_once(cluster, arguments, str(attempt)))
    how = "ftbus run" if arguments is WRAPPED else "guard"
    for name, each in samples.items() if arguments is WRAPPED else ():
        figure(
            f"fault until 16 commands are dead: {how}, {name}", milliseconds([d for d, _ in each])
        )
    for name, each in samples.items():
        figure(f"fault until 16 ranks are gone: {how}, {name}", milliseconds([g for _, g in each]))
    idle = SLEEP if arguments is WRAPPED else (sys.executable, "-c", "import time; time.sleep(600)")
    floor = [signal_and_reap(idle) for _ in range(rounds)]
    what = "commands" if arguments is WRAPPED else "bare Pythons"
    figure(f"floor: one process signals and reaps 16 {what}", milliseconds(floor))


def measure_busy_guard(versions, rounds=5):
    for name, source in versions.items():
        with cluster_of("n0", source=source) as cluster:
            gone = [abort_once(cluster, ("-c", BUSY), str(n), size=1)[1] for n in range(rounds)]
        figure(f"fault until one busy guarded rank is gone: {name}", milliseconds(gone))


def memory_mib(pids, field):
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.search(rf"\n{field}: +(\d+)", each)[1]) for each in rollups) / 1024


def start_once(cluster, attempt):
    """Returns how long a wrapped command took to begin, and the processor time of the whole run."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    began = time.time()
    rank = start_rank(cluster, (*WRAPPED[: -len(SLEEP)], "date", "+%s.%N"), attempt, 0)
    assert rank.popen.wait() == 0
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return float(rank.output) - began, sum(after[:2]) - sum(before[:2])


def measure_wrappers(versions, rounds=10):
    for name, source in versions.items():
        with cluster_of("n0", source=source) as cluster:
            starts = [start_once(cluster, str(attempt)) for attempt in range(rounds)]
            figure(f"a wrapped command begins after: {name}", milliseconds([s for s, _ in starts]))
            figure(f"a wrapper's processor time: {name}", milliseconds([cpu for _, cpu in starts]))
            ranks = [start_rank(cluster, WRAPPED, "last", rank) for rank in range(CHIPS)]
            commands = [until_blocking(partial(command_of, rank)) for rank in ranks]
            time.sleep(0.5)
            ours = [[pid for pid in family(rank.pid) if pid not in commands] for rank in ranks]
            each = " + ".join(f"{memory_mib([pid], 'Rss'):.1f}" for pid in ours[0])
            pss = sum(memory_mib(pids, "Pss") for pids in ours) / CHIPS
            figure(f"a wrapped rank's memory: {name}", f"RSS {each} MiB, PSS {pss:.1f} MiB")


def raise_file_limit():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def host_nodes(pipe, folder, numbers):
    async def serve(name):
        cluster = Cluster(folder)
        chips = SimulatedChips("910B", folder / name / "chips", name)
        settings = AgentSettings(name, chips, folder / name, cluster.socket(name), cluster.url)
        async with NodeAgent.open(settings) as node, node.connection.running():
            await asyncio.gather(node.ranks.run(), node.socket.run())

    async def main():
        await asyncio.gather(*(serve(f"n{number}") for number in numbers))

    raise_file_limit()
    asyncio.run(main())


def host_ranks(pipe, folder, numbers, size):
    """Sends the time at which the last of its ranks heard of each fault."""
    hearers = {}

    def hear(rank, event):
        if event.name == "NPU_FAULT":
            heard = hearers.setdefault(event.payload["first"], set())
            if rank not in heard and (heard.add(rank) or len(heard) == len(numbers)):
                pipe.send(time.monotonic())

    async def main():
        sessions, cluster = [], Cluster(folder)
        for rank in numbers:
            identity = Identity(
                "wide", "1", rank, size, (rank % CHIPS,), attempt_is_unique=True, scheduled=True
            )
            sessions.append(RankSession(identity, Options(cluster.node_url(f"n{rank // CHIPS}"))))
            sessions[-1].listeners.append(lambda event, rank=rank: hear(rank, event))
            await sessions[-1].open()
        await asyncio.Event().wait()

    raise_file_limit()
    asyncio.run(main())


def measure_fan_out(rounds=50, nodes=128, hosts=2):
    size = nodes * CHIPS
    with cluster_of("n0") as cluster, contextlib.ExitStack() as stack:
        for host in range(hosts):
            stack.enter_context(child(host_nodes, cluster.folder, range(1 + host, nodes, hosts)))
        until_blocking(lambda: len(list(cluster.folder.glob("n*.sock"))) == nodes)
        began = time.monotonic()
        pipes = [
            stack.enter_context(child(host_ranks, cluster.folder, range(host, size, hosts), size))
            for host in range(hosts)
        ]
        asyncio.run(wait_open(cluster, "name=RANK_BOUND", size))

        def once():
            raised = raise_fault(cluster)
            took = max(pipe.recv() for pipe in pipes) - raised
            clear_fault(cluster)
            return took

        once()  # all have subscribed only once this is over
        start_s = time.monotonic() - began
        samples = [once() for _ in range(rounds)]
    figure(f"{size:,} ranks start, bind and subscribe", f"{start_s:.1f} s")
    title = f"fault until {size:,} ranks on {nodes} nodes have it"
    figure(title, milliseconds(samples), target="250 ms", met=percentile(samples, 0.5) <= 0.25)


def hang_samples(cluster, peer, rounds):
    script, marks = cluster.folder / "training.py", cluster.folder / f"{peer}.marks"
    script.write_text(TRAINING)
    marks.touch()
    flags = (
        f"--nnodes 1 --nproc-per-node 2 --max-restarts {rounds} --monitor-interval 0.1 "
        "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400 --local-addr 127.0.0.1 --rdzv-id hang"
    )
    if peer == "ft_launcher":
        flags += (
            f" --ft-rank-heartbeat-timeout {HANG_TIMEOUT_S} --ft-initial-rank-heartbeat-timeout 60"
            " --ft-workload-check-interval 0.1 --ft-enable-nic-monitor false"
        )
    variables = {
        "FTBUS_URL": cluster.node_url("n0"),
        "ASCEND_RT_VISIBLE_DEVICES": "0,1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "TMPDIR": str(cluster.folder),
    }

    def first_step(restarts):
        until_blocking(lambda: marks.read_text().count("\n") > restarts, timeout=STALL_S)
        pid, moment = marks.read_text().splitlines()[restarts].split()
        return int(pid), float(moment)

    samples, program = [], TORCH / ("ft_launcher" if peer == "ft_launcher" else "torchrun")
    with private_network() as inside:
        job = cluster.spawn(*inside, program, *flags.split(), script, peer, marks, env=variables)
        try:
            for restarts in range(rounds):
                pid, _ = first_step(restarts)
                time.sleep(1)
                began = time.monotonic()
                os.kill(pid, signal.SIGSTOP)
                samples.append(first_step(restarts + 1)[1] - began)
        except AssertionError:  # a restart that never connects again, which torchrun can suffer
            samples.append(math.inf)
        finally:
            job.stop()
    return samples


def measure_hangs(rounds=3, peers=("torchrun", "ft_launcher", "ftbus")):
    if not (TORCH / "ft_launcher").exists():
        figure("hang until the first new step", "not measured: run .ci/install/torch.sh")
        return
    medians = []
    with cluster_of("n0") as cluster:
        for peer in peers:
            samples = hang_samples(cluster, peer, rounds)
            median, p99 = percentile(samples, 0.5), percentile(samples, 0.99)
            figure(
                f"hang until the first new step ({HANG_TIMEOUT_S} s time-out): {peer}",
                f"median {median:.2f} s, p99 {p99:.2f} s, n={len(samples)}",
                target="ahead of both" if peer == "ftbus" else None,
                met=all(median < other for other in medians),
            )
            medians.append(median)


def measure_progress(calls=1_000_000):
    with cluster_of("n0") as cluster:
        url = cluster.node_url("n0")
        with ftbus.guard(url=url, job="steps", devices=[0], hang_timeout=60) as job:
            each_s = timeit.timeit(job.progress, number=calls) / calls
    figure("job.progress()", f"{1e6 * each_s:.2f} µs", target="under 2 µs", met=each_s < 2e-6)


def run() -> None:
    heading("Reaction of ranks")
    measure_progress()
    versions = sources()
    measure_wrappers(versions)
    measure_aborts(versions, WRAPPED, rounds=9)
    measure_aborts(versions, GUARDED, rounds=5)
    measure_busy_guard(versions)
    measure_fan_out()
    measure_hangs()
