"""What the kernel's messages mean, by way of `health scan`'s reader and the built-in rules."""

import bz2
import gzip
import json
import lzma
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftbus.errors import InvalidInput
from ftbus_agents.host.kernel.source import KernelSource
from ftbus_agents.host.source import Victim
from tests.host.watcher import MATCHER, RULES, graded, scan
from tests.support.needs import outside_data

READ_ONLY = "EXT4-fs (sda1): Remounting filesystem read-only"
DISK = "I/O error, dev sdb, sector 8 op 0x0:(READ) flags 0x0 phys_seg 1 prio class 2"
BOOT = "Linux version 6.1.0 (gcc) #1 SMP"
MCE = "mce: [Hardware Error]: CPU 3: Machine Check: 0 Bank 7: "
AER = "devdrv_device_driver 0000:c1:00.0: PCIe Bus Error: severity="
FIRMWARE = "{1}[Hardware Error]: "
HEARTBEAT = "[heart_beat_judge 318] <kworker/5:1H:39365> Heartbeat lost! (device=7; old_count=1"
START = 1_740_000_000  # 19 February 2025


@pytest.fixture
def scanned(tmp_path):
    def scanned(content):
        path = tmp_path / "log"
        path.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        return scan(KernelSource, path)

    return scanned


def dmesg(*lines, apart_s=0.001):
    return [f"[{100 + n * apart_s:12.6f}] {line}" for n, line in enumerate(lines)]


# fmt: off
WORDINGS = {
    "cpu/corrected cpu note": [
        MCE + "9000000000010005",
        "[Hardware Error]: CPU:2 (19:1:1) MC0_STATUS[-|CE|MiscV|-|-|-]: 0x9c20000000040151",
    ],
    "cpu/uncorrected cpu drain": [
        MCE + "b200000000070005", "RAS: begin to process kernelspace SEA exception",
    ],
    "memory/corrected memory note": [
        MCE + "8c00004000010090",
        "EDAC MC0: 1 CE memory read error on CPU_SrcID#0_MC#0_Chan#1_DIMM#0 (channel:1 slot:0)",
    ],
    "memory/corrected memory avoid": ["EDAC MC1: 64 CE on DIMM_A1 (channel:0 slot:0 page:0x0)"],
    "memory/uncorrected memory drain": [
        MCE.replace("Check:", "Check Exception:") + "bd80000000100134",
        "EDAC MC0: 1 UE memory scrubbing error on DIMM_A1 (channel:0 slot:0 page:0x2)",
        "Memory failure: 0x1a2b3c: recovery action for dirty LRU page: Recovered",
        "RAS: begin to process userspace SEA exception addr 0x2f",
    ],
    "firmware/corrected firmware note": [FIRMWARE + "event severity: corrected"],
    "firmware/recoverable firmware drain": [FIRMWARE + "event severity: recoverable"],
    "firmware/fatal firmware abort": [FIRMWARE + "event severity: fatal"],
    "pcie/corrected pci/0000:c1:00.0 note": [AER + "Corrected, type=", AER + "Correctable, type="],
    "pcie/non-fatal pci/0000:c1:00.0 note": [
        AER + "Uncorrected (Non-Fatal), type=", AER + "Uncorrectable (Non-Fatal), type=",
    ],
    "pcie/fatal pci/0000:c1:00.0 drain": [
        AER + "Uncorrected (Fatal), type=", AER + "Uncorrectable (Fatal), type=",
    ],
    "disk/io-error disk/sdb note": [
        DISK, "blk_update_request: critical medium error, dev sdb, sector 4096",
    ],
    "disk/io-error disk/nvme1 note": [
        DISK.replace("sdb", "nvme1n1"),
        "nvme nvme1: I/O 11 QID 3 timeout, reset controller",
        "nvme nvme1: I/O tag 4 (c004) opcode 0x2 (I/O Cmd) QID 3 timeout, reset controller",
    ],
    "disk/failed disk/nvme0 drain": ["nvme nvme0: Disabling device after reset failure: -19"],
    "filesystem/read-only filesystem/dm-2 drain": [
        READ_ONLY.replace("sda1", "dm-2"),
        "XFS (dm-2): Log I/O Error Detected. Shutting down filesystem",
        "XFS (dm-2): Filesystem has been shut down due to log error (0x2).",
        "BTRFS info (device dm-2 state EA): forced readonly",
    ],
    "nfs/not-responding server/filer note": [
        "nfs: server filer not responding, still trying",
        "nfs: server filer not responding, timed out",
    ],
    "kernel/soft-lockup kernel note": ["watchdog: BUG: soft lockup - CPU#3 stuck for 22s! [a:1]"],
    "kernel/hard-lockup kernel avoid": ["NMI watchdog: Watchdog detected hard LOCKUP on cpu 4"],
    "kernel/hung-task kernel note": ["INFO: task jbd2/sda1-8:9 blocked for more than 120 seconds."],
    "nic/link-lost nic/eth2 note": [
        "hns3 0000:7d:00.0 eth2: link down",
        "mlx5_core 0000:3b:00.1 eth2: Link down",
        "mlx4_en: eth2: Link Down",
        "igb 0000:01:00.0 eth2: igb: eth2 NIC Link is Down",
        "hinic 0000:85:00.0 eth2: [NIC]Link is down",
    ],
    "npu/heartbeat-lost npu/7 hold": [
        f"[ascend] [ERROR] [drv_soft_fault] {HEARTBEAT}",
        f"[ascend] [drv_soft_fault] [ERROR] {HEARTBEAT}",
    ],
    "gpu/lost gpu/0000:05:00 drain": [
        "NVRM: Xid (PCI:0000:05:00): 79, GPU has fallen off the bus.",
        "NVRM: Xid (0000:05:00): 79, GPU has fallen off the bus.",
    ],
    "gpu/xid gpu/0000:05:00 note": ["NVRM: Xid (PCI:0000:05:00): 31, pid=7, MMU Fault"],
}
HARMLESS = [
    "EDAC MC: Ver: 3.0.0",
    "EDAC MC0: Giving out device to module skx_edac controller Skylake Socket#0 IMC#0",
    "EDAC MC0: 0 CE memory read error on DIMM_A1 (channel:1 slot:0)",
    "RAS: Correctable Errors collector initialized.",
    "pcieport 0000:00:01.0: AER: enabled with IRQ 24",
    "pcieport 0000:00:01.0: pciehp: Slot(1): Link Down",
    "ata3: SATA link down (SStatus 0 SControl 300)",
    "NMI watchdog: Enabled. Permanently consumes one hw-PMU counter.",
    "mce: [Hardware Error]: Machine check events logged",
    DISK.replace("sdb", "loop3"), DISK.replace("sdb", "sr0"), DISK.replace("sdb", "nbd0"),
    "I/O error, dev sdb, sector 2048 op 0x3:(DISCARD) flags 0x800 phys_seg 1 prio class 2",
    READ_ONLY.replace("sda1", "loop0"),
    "EXT4-fs (sda1): re-mounted. Opts: errors=remount-ro",
    "XFS (sdc): Log I/O Error (0x6) detected at xfs_fs_goingdown+0x5a. Shutting down filesystem.",
    "nvme nvme0: I/O 11 QID 3 timeout, completion polled",
    "mlx5_core 0000:5c:00.0: mlx5_cmd_out_err:838:(pid 1): ACCESS_REG(0x805) op_mod(0x1) failed",
    "[ascend] [ERROR] [devmm] [devmm_ioctl 92] <python:7> Invalid argument. (devid=9)",
    "NVRM: Xid (PCI:0000:05:00): 43, pid=7, Ch 00000008",
    # Any user can choose these: a path, and the name of a program.
    f'audit: type=1400 apparmor="DENIED" operation="open" name="/tmp/{READ_ONLY}"',
    "Memory failure:[77]: segfault at 0 ip 0000 sp 0000 error 4 in a.out",
    "EDAC MC0: 1 UE [77]: segfault at 0 ip 0000 sp 0000 error 4 in a on b[400000+1000]",
    "EDAC MC0: 99 CE[77]: segfault at 0 ip 0000 sp 0000 error 4 in a.out",
]
# fmt: on


@pytest.mark.parametrize(
    ("expected", "line"), [(fault, line) for fault, lines in WORDINGS.items() for line in lines]
)
def test_each_wording(scanned, expected, line):
    fault, _, impact = expected.rpartition(" ")
    assert graded(scanned(dmesg(line)).open) == {fault: impact}


@pytest.mark.parametrize("line", HARMLESS)
def test_a_harmless_line_is_nothing_however_often_it_comes(scanned, line):
    assert scanned(dmesg(*[line] * 60, apart_s=6)).history == []


def test_every_pattern_is_anchored_and_every_grade_has_advice():
    assert all(rule.pattern[0] == "^" for rule in RULES.builtin if rule.pattern)
    endings = ".", "--fault CODE"  # a command has no full stop, so that it can be pasted
    assert all(rule.advice.endswith(endings) for rule in RULES.builtin if rule.impact)


def test_the_many_lines_of_one_memory_error_are_one_fault(scanned):
    lines = WORDINGS["memory/uncorrected memory drain"]
    report = ["event severity: recoverable", " Error 0, type: recoverable"]
    report = [FIRMWARE + line for line in (*report, "  section_type: memory error")]
    assert graded(scanned(dmesg(*report, *lines)).open) == {"memory/uncorrected memory": "drain"}


def test_a_pcie_error_that_the_firmware_reports_is_that_devices_and_drains_nothing(scanned):
    lines = "event severity: recoverable", "  section_type: PCIe error", "  device_id: 0000:3b:00.0"
    found = scanned(dmesg(*(FIRMWARE + line for line in lines))).open
    assert graded(found) == {"pcie/non-fatal pci/0000:3b:00.0": "note"}


def test_errors_left_over_from_before_the_boot_are_only_noted(scanned):
    old = MCE + "ee0000000040110a", "[Hardware Error]: event severity: fatal", "[Hardware Error]: x"
    assert graded(scanned(dmesg(BOOT, *old)).open) == {"firmware/previous-boot firmware": "note"}
    booted = dmesg(BOOT, "Freeing unused kernel memory: 2K", old[0])
    assert graded(scanned(booted).open) == {"cpu/uncorrected cpu": "drain"}


@pytest.mark.parametrize(("apart_s", "impact"), [(0.01, "note"), (60, "drain"), (400, "note")])
def test_a_disk_drains_only_if_its_errors_come_back_soon(scanned, apart_s, impact):
    found = scanned(dmesg(*[DISK] * 20, apart_s=apart_s)).open
    assert graded(found) == {"disk/io-error disk/sdb": impact}


def test_the_log_closes_what_it_announces_the_end_of(scanned):
    down = "nfs: server filer not responding, still trying", "hns3 0000:7d:00.0 eth2: link down"
    up = "nfs: server filer OK", "hns3 0000:7d:00.0 eth2: link up"
    assert scanned(dmesg(*down, *up)).open == []
    assert [fault.shared for fault in scanned(dmesg(*down, *up, *down)).open] == [
        "server/filer",
        None,
    ]


def test_a_port_that_was_never_up_in_this_boot_has_lost_nothing(scanned):
    assert scanned(dmesg(BOOT, "mlx5_core 0000:3b:00.1 eth2: Link down")).history == []


def test_an_oom_kill_names_its_process_and_cgroup_and_opens_nothing(scanned):
    job = "/system.slice/slurmstepd.scope/job_7"
    result = scanned(
        dmesg(
            f"oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=a,mems_allowed=0-7,"
            f"oom_memcg={job},task_memcg={job}/step_0,task=python,pid=41,uid=1000",
            "Memory cgroup out of memory: Killed process 41 (python) total-vm:1kB, UID:1000 pgt",
            "Memory cgroup out of memory: Killed process 42 (pt_data) total-vm:1kB, UID:1000 pgt",
            "Task in /slurm/uid_5/job_8/step_0 killed as a result of limit of /slurm/uid_5/job_8",
            "Memory cgroup out of memory: Kill process 50 (sh) score 9 or sacrifice child",
            "Killed process 51 (python) total-vm:1kB",
        )
    )
    assert result.history == []
    assert [kill.victim for kill in result.kills] == [
        Victim(41, 1000, f"{job}/step_0"),
        Victim(42, 1000),
        Victim(51, None, "/slurm/uid_5/job_8/step_0"),
    ]
    assert all("memory limit" in kill.description for kill in result.kills)


@pytest.mark.parametrize("flags", ["c++", "-cc", "cc-"])
def test_fragments_are_joined(scanned, flags):
    pieces = "EXT4-fs (sda1): ", "Remounting file", "system read-only"
    lines = [f"2,{n + 1},5,{flags[n]};{piece}" for n, piece in enumerate(pieces)]
    found = scanned(["6,0,1,-;before", *lines]).open
    assert [fault.description for fault in found] == [READ_ONLY]


def test_a_device_line_names_the_device_when_the_text_does_not(scanned):
    lines = ["3,1,5,-;AER: PCIe Bus Error: severity=Corrected, a\\x5cb", " SUBSYSTEM=pci"]
    (fault,) = scanned([*lines, " DEVICE=+pci:0000:01:00.0"]).open
    assert (fault.component, fault.description[-3:]) == ("pci/0000:01:00.0", "a\\b")


# The forms of a file. Each gives a line from the seconds since START, the uptime, and a text.


def _date(seconds, form):
    return time.strftime(form, time.gmtime(START + seconds))


def _journal(seconds, uptime, text, transport="kernel"):
    fields = {"__REALTIME_TIMESTAMP": f"{START + seconds}000000", "_TRANSPORT": transport}
    return json.dumps(fields | {"_BOOT_ID": f"boot at {seconds - uptime}", "MESSAGE": text})


def _syslog(form, uptime=False):
    def line(seconds, up, text, program="kernel"):
        return f"{_date(seconds, form)} n1 {program}: {f'[{up}.000000] ' if uptime else ''}{text}"

    return line, lambda *given: line(*given, program="job[7]")


FORMS = {  # each with how it gives a line of user space, if it can tell those apart
    "kmsg": (
        lambda s, up, text: f"3,{s},{up}000000,-,caller=T1;{text}",
        lambda s, up, text: f"11,{s},{up}000000,-;{text}",
    ),
    "dmesg": (lambda s, up, text: f"[{up:5}.000000] {text}", None),
    "dmesg with callers": (lambda s, up, text: f"[{up:5}.000000][  T123] {text}", None),
    "dmesg --color": (lambda s, up, text: f"\x1b[32m[{up}.000000] \x1b[0m{text}\x1b[0m\r", None),
    "dmesg -r": (
        lambda s, up, text: f"<3>[{up:5}.000000] {text}",
        lambda s, up, text: f"<11>[{up:5}.000000] {text}",
    ),
    "dmesg -x": (
        lambda s, up, text: f"kern  :err   : [{up:5}.000000] {text}",
        lambda s, up, text: f"daemon:notice: [{up:5}.000000] {text}",
    ),
    "dmesg -T": (lambda s, up, text: f"[{_date(s, '%a %b %e %T %Y')}] {text}", None),
    "dmesg -T in Chinese": (lambda s, up, text: f"[三 2月 {_date(s, '%e %T %Y')}] {text}", None),
    "dmesg iso": (lambda s, up, text: f"{_date(s, '%FT%T,000000+00:00')} {text}", None),
    "dmesg -d": (lambda s, up, text: f"[{up:5}.000000 <   60.000000>] {text}", None),
    "dmesg -H": (
        lambda s, up, text: f"[{'  +10.000000' if s == 330 else _date(s, '%b%e %H:%M')}] {text}",
        None,
    ),
    "EulerOS": (
        lambda s, up, text: f"{_date(s, '%FT%T.123456+08:00')}|err|kernel[-]|[{up}.000000] {text}",
        lambda s, up, text: f"{_date(s, '%FT%T.123456+08:00')}|err|job[7]|{text}",
    ),
    "short": _syslog("%b %d %T"),
    "short-precise": _syslog("%b %d %T.000001"),
    "short-iso": _syslog("%FT%T+0000"),
    "short-full": _syslog("%a %F %T UTC"),
    "short-monotonic": (
        lambda s, up, text: f"[{up:5}.000000] n1 kernel: {text}",
        lambda s, up, text: f"[{up:5}.000000] n1 job[7]: {text}",
    ),
    "json": (_journal, lambda *given: _journal(*given, transport="syslog")),
    "syslog": _syslog("%b %e %T", uptime=True),
    "rfc 3339": _syslog("%FT%T.123456+08:00", uptime=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_judged_by_its_own_times_and_boots(scanned, form):
    kernel, user = FORMS[form]
    lines = [kernel(100, 100, READ_ONLY), *(kernel(s, s, DISK) for s in (200, 260, 320))]
    lines.append((user or kernel)(330, 330, READ_ONLY.replace("sda1", "sdz1") if user else "x"))
    read_only = {"filesystem/read-only filesystem/sda1": "drain"}
    assert graded(scanned(lines).open) == read_only | {"disk/io-error disk/sdb": "drain"}
    lines.append((user or kernel)(90_000, 90_000, "a day has passed"))
    assert graded(scanned(lines).open) == read_only
    lines += [kernel(90_100, 0, BOOT), kernel(90_200, 100, DISK)]
    assert graded(scanned(lines).open) == {"disk/io-error disk/sdb": "note"}


@pytest.mark.parametrize("mark", ["-- Reboot --", f"-- Boot {'a' * 32} --"])
def test_journalctls_mark_is_a_boot(scanned, mark):
    assert scanned([f"Feb 19 10:00:00 n1 kernel: {READ_ONLY}", mark]).open == []


def test_a_window_spans_new_year_in_a_file_without_years(scanned):
    stamps = "Dec 31 23:58:00", "Dec 31 23:59:00", "Jan  1 00:00:30"
    found = scanned([f"{stamp} n1 kernel: {DISK}" for stamp in stamps]).open
    assert graded(found) == {"disk/io-error disk/sdb": "drain"}


def test_the_rest_of_another_programs_message_is_not_the_kernels(scanned):
    assert scanned(["Feb 19 10:00:00 n1 job[7]: it said", READ_ONLY, f"   {READ_ONLY}"]).open == []


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress, bz2.compress])
def test_rotated_files_odd_bytes_and_endless_lines_are_read(scanned, pack):
    noise = b"[1.0] \xff\xfe\n[2.0] " + b"x" * (2**16 - 6) + f"[2.0] {DISK}\n".encode()
    content = noise + b"\0" * 100_000 + f"[3.0] {READ_ONLY}\n".encode()
    assert list(graded(scanned(pack(content)).open)) == ["filesystem/read-only filesystem/sda1"]


def test_a_journal_entry_that_is_not_utf_8_is_read(scanned):
    assert scanned([_journal(1, 1, [*READ_ONLY.encode(), 255]), '{"torn']).open


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (gzip.compress(b"[1.0] a\n" * 1000)[:-9], "cannot read"),
        (b"LPKSHHRH\0\0", "binary journal"),
        (b"\x28\xb5\x2f\xfd\0", "zstd"),
        (b"Dear all,\nthe node is down.\n", "no line in a form"),
        ([f"Feb 19 10:00:00 {host} kernel: a" for host in ("n1", "n2", "n1")], "several hosts"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,  # gzip's hold the time
)
def test_what_cannot_be_judged_is_refused_and_not_called_healthy(scanned, content, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        scanned(content)


_LINES = [
    form(100, 100, text)
    for text in (READ_ONLY, BOOT, *(lines[0] for lines in WORDINGS.values()))
    for form, _ in FORMS.values()
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(_LINES), st.integers(0, 90), st.text('09 -:[]"{\xff'))))
def test_torn_lines_never_crash_the_reader(tmp_path_factory, edits):
    path = tmp_path_factory.getbasetemp() / "torn.log"
    lines = [line[:at] + text + line[at + len(text) :] for line, at, text in edits]
    path.write_text("\n".join(["[1.0] start", *lines]))
    try:
        assert all(RULES.knows(fault.code) for fault in scan(KernelSource, path).open)
    except InvalidInput as error:
        assert "several hosts" in str(error)


def test_no_pattern_backtracks_without_end():
    """One that did would run into the suite's time limit."""
    starts = [line[:cut] for lines in WORDINGS.values() for line in lines for cut in (12, 24, 40)]
    lines = [start + filler * 1024 for start in starts for filler in ("a", "0", " a", ":")]
    assert len(MATCHER.match(lines)) == len(lines)


SAMPLES = {
    "qemu-link-mce-disk.kmsg": {
        "cpu/corrected cpu": "note",
        "disk/io-error disk/vda": "note",
        "filesystem/read-only filesystem/vda": "drain",
    },
    "qemu-oom-aer.kmsg": {
        "filesystem/error filesystem/vda": "note",
        "nic/link-lost nic/eth0": "note",
        "pcie/non-fatal pci/0000:01:00.0": "note",
        "pcie/fatal pci/0000:01:00.0": "drain",
    },
    "gpud-quiet.kmsg": {},
    "gpud-peermem.kmsg": {},
    "gpud-xid-119.log": {"gpu/needs-reset gpu/0000:9b:00": "drain"},
    "ascend-heartbeat-lost.log": {"npu/heartbeat-lost npu/1": "hold"},
    "npd-oom-kill.log": {},
    "npd-readonly.log": {"filesystem/read-only filesystem/sda1": "drain"},
    "npd-docker-hung.log": {"kernel/hung-task kernel": "note"},
    "hotsos-kubernetes.dmesg": {},
    "hotsos-openstack-boot.dmesg": {},
}
KILLS = {"qemu-oom-aer.kmsg": [Victim(130, 0, "/")], "npd-oom-kill.log": [Victim(1012)]}


@pytest.mark.data
@pytest.mark.parametrize("name", SAMPLES)
def test_public_samples(name):
    result = scan(KernelSource, outside_data(f"node-health/kernel/{name}"))
    assert graded(result.open) == SAMPLES[name]
    assert [kill.victim for kill in result.kills] == KILLS.get(name, [])
    assert SAMPLES[name] or not result.history
