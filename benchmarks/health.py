"""What the host's sources cost an agent, and how soon a line of the kernel log is an event.

The agent has 8 simulated chips, and every source on. Its `root` is a made-up large server, with 400
PCI functions, 16 network ports, 200 veths and 8 mounts. Its BMC is a small Redfish server, and its
hccn_tool and its check are shell scripts. So the time that real hardware takes to answer is not in
the figures. The links are read twice as often as by default, so that one round falls into the run.

Nothing may write to the real log, so a pipe stands for /dev/kmsg, and gives one record per read as
that does. Half of a flood's lines are corrected PCIe errors, and the others match no rule.

- Idle: CPU includes every child, also those that have ended. Memory is the median sum of the
  resident sets, so it leaves out children that live only for milliseconds.
- Latencies: from just before the write, or the simulator's callback, until a subscriber of the
  broker has the event.
"""

import asyncio
import contextlib
import fcntl
import itertools
import os
import statistics
import string
import time
from pathlib import Path

from benchmarks.processes import FTBUS, child, family, resident_mib, scratch
from benchmarks.report import figure, heading, milliseconds, percentile
from tests.support.bmc import RedfishServer
from tests.support.cluster import Cluster, history

FATAL = 0x80E18005
NODE = "n0"
MOUNTS = 8
FLOOD = (
    "pcieport 0000:00:01.0: PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)",
    "[ascend] [ERROR] [devmm] [devmm_ioctl 92] <python:4711> Invalid argument. (devid=9)",
)
HCCN_TOOL = '#!/bin/sh\ncase "$*" in *"-link -g") echo "link status: UP";; esac\n'
HEALTH = """
sources = ["kernel", "sysfs", "mounts", "bmc", "links"]
root = "{root}"
check = [{{name = "true", command = ["sh", "-c", "echo OK"], every = "30s"}}]
links = {{every = "60s"}}
[bmc]
{bmc}
"""


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


def make_server(root):
    sys = root / "sys"
    (sys / "bus/pci/devices").mkdir(parents=True)
    errors = {f"aer_dev_{each}": "TOTAL_ERR_COR 0" for each in ("correctable", "nonfatal", "fatal")}
    link = {f"{end}_link_{of}": 16 for end in ("current", "max") for of in ("width", "speed")}
    for number in range(400):
        address = f"0000:{number // 32:02x}:{number % 32:02x}.0"
        device = sys / "devices/pci0000:00" / address
        write_files(device, errors | link | {"class": "0x020000" if number < 40 else "0x060400"})
        (sys / "bus/pci/devices" / address).symlink_to(device)
        if number < 16:
            port = {"carrier": 1, "carrier_changes": 2, "speed": 100_000, "type": 1}
            write_files(sys / f"class/net/eth{number}", port | {"statistics/rx_crc_errors": 0})
            (sys / f"class/net/eth{number}/device").symlink_to(device)
    for number in range(200):
        write_files(sys / f"class/net/veth{number}", {"ifindex": number})
    for number in range(8):
        write_files(sys / f"devices/system/edac/mc/mc{number}", {"ce_count": 0, "ue_count": 0})
    (root / "dev").mkdir()
    os.mkfifo(root / "dev/kmsg")


class KernelLog:
    """The writing end of the pipe, and the number of the next record."""

    def __init__(self, root, sequence=0):
        self.root, self.sequence = root, sequence
        self._pipe = os.open(root / "dev/kmsg", os.O_RDWR)
        fcntl.fcntl(self._pipe, fcntl.F_SETFL, os.O_DIRECT)  # each write is one packet
        fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, 2**20)

    def write(self, text):
        os.write(self._pipe, f"3,{self.sequence},{time.monotonic_ns() // 1000},-;{text}\n".encode())
        self.sequence += 1


@contextlib.contextmanager
def watched_node():
    with scratch() as folder, contextlib.ExitStack() as stack:
        folder = Path(folder)
        root, cluster = folder / "root", Cluster(folder)
        make_server(root)
        bmc = stack.enter_context(RedfishServer(folder / "bmc"))
        health = HEALTH.format(root=root, bmc=bmc.toml())
        write_files(folder, {"health.toml": health, "bin/hccn_tool": HCCN_TOOL})
        (folder / "bin/hccn_tool").chmod(0o755)
        mounts = f"for n in $(seq {MOUNTS}); do mkdir $0/$n && mount -t tmpfs tmpfs $0/$n; done"
        inside = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
        inside += ["sh", "-ec", f'{mounts}; exec "$@"', root]
        flags = ["--node", NODE, "--simulate", "910B", "--health", folder / "health.toml"]
        flags += ["--data", folder / NODE, "--socket", cluster.socket(NODE)]
        try:
            cluster.broker()
            path = {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
            agent = cluster.spawn(*inside, *FTBUS, "agent", *flags, env=path)
            asyncio.run(cluster.ready(NODE))
            yield cluster, agent, KernelLog(root)
        finally:
            for process in reversed(cluster.processes):
                process.kill_group()


def cpu_seconds_with_children(pid):
    """A process's counts take in a child once that has been waited for."""
    ticks = 0
    for member in family(pid):
        ticks += sum(
            map(int, Path(f"/proc/{member}/stat").read_text().split(")")[-1].split()[11:15])
        )
    return ticks / os.sysconf("SC_CLK_TCK")


def retrying(measure):
    """A short-lived child may end while it is being looked at."""
    while True:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return measure()


async def complaints(cluster):
    async with cluster.connect() as bus:
        return [each.payload for each in await history(bus, "name=SOURCE_FAILED|NODE_FAULT")]


def measure_idle(cluster, agent, seconds):
    time.sleep(min(seconds, 5))  # the sources' first readings are part of the start
    before, began = retrying(lambda: cpu_seconds_with_children(agent.pid)), time.monotonic()
    sizes = []
    while time.monotonic() - began < seconds:
        sizes.append(retrying(lambda: resident_mib(*family(agent.pid))))
        time.sleep(0.5)
    used = retrying(lambda: cpu_seconds_with_children(agent.pid)) - before
    percent, memory = 100 * used / (time.monotonic() - began), statistics.median(sizes)
    found = asyncio.run(complaints(cluster))
    assert not found, f"a source was not at work, or not idle: {found}"
    title = f"idle for {seconds} s: CPU with all children, of a core"
    figure(title, f"{percent:.2f}%", target="under 1", met=percent < 1)
    figure("idle: memory", f"{memory:.0f} MiB", target="under 120", met=memory < 120)


async def until_event(events, **fields):
    async with asyncio.timeout(60):
        async for event in events:
            if fields.items() <= {"name": event.name, **event.payload}.items():
                return


async def line_latencies(cluster, log, rounds):
    samples = []
    disks = ("sd" + "".join(pair) for pair in itertools.product(string.ascii_lowercase, repeat=2))
    async with cluster.connect() as bus, bus.subscribe("name=NODE_FAULT") as events:
        for disk in itertools.islice(disks, rounds):
            await asyncio.sleep(0.05)
            began = time.monotonic()
            log.write(f"I/O error, dev {disk}, sector 0")
            await until_event(events, component=f"disk/{disk}")
            samples.append(time.monotonic() - began)
    return samples


async def chip_latencies(cluster, go_on):
    """Raise and clear a chip's fault again and again, until `go_on(samples)` says no more."""
    samples, hardware = [], cluster.hardware(NODE)
    async with cluster.connect() as bus, bus.subscribe("name=NPU_FAULT|NPU_RECOVERED") as events:
        while go_on(samples):
            chip, began = len(samples) % 8, time.monotonic()
            hardware.raise_fault(chip, FATAL)
            await until_event(events, name="NPU_FAULT", device=chip)
            samples.append(time.monotonic() - began)
            hardware.clear_fault(chip, FATAL)
            await until_event(events, name="NPU_RECOVERED", device=chip)
            await asyncio.sleep(0.05)
    return samples


def flood(pipe, root, sequence, lines):
    """The pipe holds 256 records, so this takes as long as the agent takes to read them."""
    log = KernelLog(root, sequence)
    pipe.send("begun")
    began = time.monotonic()
    for text in itertools.islice(itertools.cycle(FLOOD), lines):
        log.write(text)
    pipe.send(time.monotonic() - began)


def measure_flood(cluster, log, rounds, lines):
    calm = asyncio.run(chip_latencies(cluster, lambda samples: len(samples) < rounds))
    with child(flood, log.root, log.sequence, lines) as pipe:
        pipe.recv()
        flooded = asyncio.run(chip_latencies(cluster, lambda found: not (found and pipe.poll())))
        figure(f"a flood of {lines:,} lines is read in", f"{pipe.recv():.1f} s")
    figure("chip fault until its event: no flood", milliseconds(calm))
    delay_s = percentile(flooded, 0.5) - percentile(calm, 0.5)
    title = "chip fault until its event: during the flood"
    figure(title, milliseconds(flooded), target="median within 10 ms of that", met=delay_s <= 0.01)


def run(seconds=60, rounds=50, lines=100_000):
    heading("An agent with every source of the host's health on")
    with watched_node() as (cluster, agent, log):
        measure_idle(cluster, agent, seconds)
        samples = asyncio.run(line_latencies(cluster, log, rounds))
        met = percentile(samples, 0.99) <= 0.1
        figure("kernel line until its event", milliseconds(samples), target="100 ms", met=met)
        measure_flood(cluster, log, rounds, lines)
