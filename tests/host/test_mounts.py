"""The mounts source: its choice of mounts, its verdicts, and real mounts in a namespace."""

import contextlib
import ctypes
import errno
import os
import subprocess
from pathlib import Path

import pytest

from ftbus_agents.host.mounts import source
from ftbus_agents.host.mounts.source import MountSource, ProbeAnswer
from ftbus_agents.host.mounts.table import parse_mountinfo
from ftbus_agents.host.source import HostReport, Symptom, SymptomKind
from tests.host.watcher import Watcher, expect, in_namespaces, write_files
from tests.support.needs import absent
from tests.support.waiting import until_blocking

TABLE = r"""
1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw,errors=remount-ro
2 1 0:2 / /proc rw - proc proc rw
3 1 0:3 / /dev/shm rw - tmpfs tmpfs rw
4 1 0:4 / /run/user/1000 rw - tmpfs tmpfs rw
5 1 7:0 / /snap/core/1 ro - squashfs /dev/loop0 ro
6 1 7:1 / /mnt/image rw - ext4 /dev/loop1 rw
7 1 8:16 / /var/lib/docker rw - xfs /dev/sdb rw
8 7 0:8 / /var/lib/docker/overlay2/a/merged rw - overlay overlay rw
9 1 8:32 / /data/kubelet/pods/a-b/volumes/csi/mount rw - xfs /dev/sdc rw
10 1 0:10 / /home/ann/remote rw - fuse.sshfs ann@far:/ rw,user_id=1000,group_id=1000
11 1 0:11 / /var/lib/lxcfs rw - fuse.lxcfs lxcfs rw,user_id=0,group_id=0
12 1 0:12 / /home rw - autofs auto.home rw
13 12 0:13 / /home/ann rw - nfs4 homes:/ann rw
14 12 0:14 / /home/bob rw - nfs4 homes:/bob rw
15 1 0:15 / /lazy rw - autofs systemd-1 rw
16 1 0:16 / /my\040data rw - nfs filer:/data rw
17 1 8:1 /srv /bound ro - ext4 /dev/sda1 rw
18 1 0:18 / /lustre rw - lustre 10.0.0.1@o2ib:10.0.0.2@o2ib:/fs rw
19 1 8:2 / /boot rw - ext4 /dev/sda2 rw
20 1 0:20 / /covered rw - tmpfs tmpfs rw
21 20 0:21 / /covered ro - iso9660 /dev/sr0 ro
"""
HEALTHY = ProbeAnswer(0, 0, 2**39, 2**40, 10**6, 10**7)


def test_only_the_mounts_that_jobs_depend_on_are_watched():
    assert {each.path: each.server for each in parse_mountinfo(TABLE, Path("/"))} == {
        "/": None,
        "/dev/shm": None,
        "/var/lib/docker": None,
        "/home/ann": "server/homes",
        "/my data": "server/filer",
        "/lustre": "server/10.0.0.1@o2ib:10.0.0.2@o2ib",
    }


def test_in_a_container_the_hosts_mounts_have_the_hosts_names(tmp_path):
    (tmp_path / "sys/dev/block").mkdir(parents=True)
    (tmp_path / "sys/dev/block/253:0").symlink_to("../../devices/virtual/block/dm-0")
    table = f"""{TABLE}30 1 253:0 / {tmp_path} rw - xfs /dev/mapper/root rw
31 30 0:31 / {tmp_path}/run/lock rw - tmpfs tmpfs rw
32 1 0:32 / {tmp_path}2 rw - tmpfs tmpfs rw"""
    (mount,) = parse_mountinfo(table, tmp_path)
    assert (mount.path, mount.reached_at, mount.component) == (
        "/",
        str(tmp_path),
        "filesystem/dm-0",
    )


LOCAL = "1 0 8:1 / /data rw - ext4 /dev/sda1 rw"
NFS = "1 0 0:9 / /data rw - nfs filer:/a rw\n2 0 0:10 / /more rw - nfs filer:/b rw"


@pytest.fixture
def answering(monkeypatch):
    """Errors that only a failing disk or a file server gives are handed to the source."""

    def answering(table, **changes):
        mounts = parse_mountinfo(table, Path("/"))
        answers = {mount.id: HEALTHY._replace(**changes) for mount in mounts}
        monkeypatch.setattr(source, "watched_mounts", lambda root: mounts)
        monkeypatch.setattr(MountSource, "_probe", lambda self, new: answers)
        return watcher

    watcher = Watcher(Path("/"), MountSource)
    return answering


@pytest.mark.parametrize(
    ("table", "answer", "wanted"),
    [
        (LOCAL, {"write_errno": errno.EROFS}, {"filesystem/read-only filesystem/sda1": "drain"}),
        (LOCAL, {"stat_errno": errno.EIO}, {"filesystem/read-only filesystem/sda1": "drain"}),
        (LOCAL, {"write_errno": errno.EACCES}, {}),
        (LOCAL, {"write_errno": errno.EDQUOT}, {}),
        (LOCAL, {"write_errno": errno.EOPNOTSUPP}, {}),
        (LOCAL, {"free_bytes": 2**31}, {}),  # 0.2%, and still room for a job
        (LOCAL, {"free_inodes": 0, "total_inodes": 0}, {}),  # btrfs counts none
        (LOCAL.replace("rw", "ro"), {"free_bytes": 0}, {}),
        (LOCAL, {"free_bytes": 0}, {"filesystem/full filesystem/sda1": "hold"}),
        *(
            (
                LOCAL.replace("/data", path),
                {"free_bytes": 0},
                {"filesystem/full/temporary filesystem/sda1": "avoid"},
            )
            for path in ("/tmp", "/dev/shm")
        ),
        (NFS.replace("nfs", "ceph"), {"free_inodes": -1}, {}),
        (NFS, {"stat_errno": errno.EACCES}, {}),
        (NFS, {"stat_errno": errno.ESTALE}, {"filesystem/hung server/filer": "hold"}),
    ],
)
def test_verdicts(answering, table, answer, wanted):
    assert answering(table, **answer).look(6) == wanted


def test_a_network_mount_names_its_server_as_the_cause(answering):
    for answer, impact in (({"free_bytes": 0}, "avoid"), ({"stat_errno": errno.EIO}, "hold")):
        watcher = answering(NFS, **answer)
        watcher.look(6)
        assert {(each.shared, each.impact) for each in watcher.faults} == {("server/filer", impact)}


def test_a_stale_automount_is_no_fault_and_is_left_to_expire(answering):
    table = "1 0 0:1 / /home rw - autofs auto.home rw\n2 1 0:2 / /home/ann rw - nfs homes:/ann rw"
    watcher = answering(table, stat_errno=errno.ESTALE)
    assert (watcher.look(6), watcher.sources[0]._mounts) == ({}, [])
    answering("").look()
    assert answering(table, stat_errno=errno.EIO).look(6) == {
        "filesystem/hung server/homes": "hold"
    }


def test_the_log_opens_one_fault_with_the_probe_and_only_a_write_closes_it(answering):
    logged = Symptom("filesystem/read-only", "filesystem/sda1", SymptomKind.OCCURRED)
    fault = {"filesystem/read-only filesystem/sda1": "drain"}
    answering(LOCAL).engine.observe("kernel", HostReport([logged]), 0)
    assert answering(LOCAL, write_errno=errno.EACCES).look() == fault
    assert answering(LOCAL).look() == {}
    answering(LOCAL).engine.observe("kernel", HostReport([logged]), 0)
    assert answering(LOCAL, write_errno=errno.EROFS).look() == fault
    assert answering("").look() == {}


def mount(path, options):
    path.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", path], check=True)


def tmpfs_scenario(root):
    scratch = root / "scratch"
    mount(scratch, "size=1M,nr_inodes=20")
    mount(root / "archive", "ro")
    mount(root / "usr", "rw")
    write_files(root, {"etc/fstab": "tmpfs /usr tmpfs ro,nodev 0 0"})
    untouched = scratch.stat().st_mtime_ns
    watcher = Watcher(root, MountSource)
    watcher.sources[0].answer_s = 60
    expect(watcher.look(2), {})
    expect((list(scratch.iterdir()), scratch.stat().st_mtime_ns), ([], untouched))

    full = {"filesystem/full filesystem/scratch": "hold"}
    (scratch / "ballast").write_bytes(bytes(2**20))
    expect(watcher.look(2), full)
    os.truncate(scratch / "ballast", 2**20 - 2**14)  # over 1%, and under 2%
    expect(watcher.look(), full)
    (scratch / "ballast").unlink()
    expect(watcher.look(), {})
    with contextlib.suppress(OSError):
        for number in range(20):
            (scratch / str(number)).touch()
    expect(watcher.look(2), full)
    expect("inodes" in watcher.faults[0].description, True)

    for path in (scratch, root / "usr"):
        mount(path, "remount,ro")
    watcher.restart()
    watcher.sources[0].answer_s = 60
    expect(watcher.look(2), {"filesystem/read-only/remounted filesystem/scratch": "hold"})
    watcher.pardon()
    expect(watcher.look(), {})


def test_a_small_tmpfs(tmp_path):
    in_namespaces(tmpfs_scenario, tmp_path)


def children():
    return Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()


def fuse_scenario(root):
    mount(root / "scratch", "size=4k")
    (root / "scratch/ballast").write_bytes(bytes(4096))
    (root / "hung").mkdir()
    device = os.open("/dev/fuse", os.O_RDWR)  # whose requests nobody answers
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    expect(ctypes.CDLL(None).mount(b"dead", bytes(root / "hung"), b"fuse", 0, options), 0)
    watcher = Watcher(root, MountSource)
    watcher.sources[0].answer_s = 0.3

    def look():
        with contextlib.suppress(source.CannotRead):  # on a busy machine
            return watcher.look()

    wanted = {
        "filesystem/hung filesystem/hung": "hold",
        "filesystem/full filesystem/scratch": "hold",
    }
    until_blocking(lambda: look() == wanted and len(children()) == 1)
    first = children()
    until_blocking(lambda: all(look() for _ in range(3)) and children() == first)
    (probe,) = (each.process for each in watcher.sources[0]._probes)
    probe.stdin.close()  # as when the agent is killed
    expect(probe.wait(60), 1)

    os.close(device)  # as when its daemon dies
    watcher.restart()
    watcher.sources[0].answer_s = 60
    expect(watcher.look(), wanted)
    expect(any("not connected" in fault.description for fault in watcher.faults), True)
    subprocess.run(["umount", "-l", root / "hung"], check=True)
    expect(list(watcher.look()), ["filesystem/full filesystem/scratch"])


def test_a_hung_fuse_mount_costs_one_process_and_hides_no_other_mount(tmp_path):
    if not os.access("/dev/fuse", os.W_OK):
        absent("this user may not use /dev/fuse")
    in_namespaces(fuse_scenario, tmp_path)
