"""Picks the mounts that jobs depend on from the kernel's table, without touching any of them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "bcachefs", "zfs", "tmpfs"}
_NETWORK = {"nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb3", "wekafs", "panfs"}
_NETWORK |= {"dpc", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.juicefs"}
_PSEUDO_FUSE = re.compile("lxcfs|gvfs|portal|snapfuse|squashfuse|overlayfs|vmware")
# The mounts of the system itself, of removable media, and of containers, pods and snaps.
_NOT_FOR_JOBS = re.compile(
    r"/(proc|sys|boot|efi|snap|var/snap|media)(/|$)|/dev($|/(?!shm$))|/(var/)?run/"
    r"|/var/lib/(docker|containerd|containers|isulad|kubelet|rancher|lx[cd]|incus|snapd)/."
    r"|.*/pods/[^/]+/volume|.*/[0-9a-f]{64}(/|$)"
)
_OCTAL = re.compile(r"\\([0-3][0-7]{2})")


@dataclass(frozen=True)
class Mount:
    """One mounted file system."""

    id: int
    path: str  # as the host sees it
    reached_at: str  # as this process does
    type: str
    component: str  # such as filesystem/sda1, as in the kernel's log
    read_only: bool  # by this mount's own option, which only a person sets
    writable_below: bool  # by the file system's, which the kernel may change after an error
    server: str | None  # such as server/filer1, for a network file system
    automounted: bool = False

    @property
    def local(self) -> bool:
        return self.type in _LOCAL


def watched_mounts(root: Path) -> list[Mount]:
    # Our own table, since only what is mounted in our namespace can be probed.
    return parse_mountinfo(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()), root)


def parse_mountinfo(table: str, root: Path) -> list[Mount]:
    """Return one mount under `root` for each file system that matters."""
    prefix = os.path.realpath(root).rstrip("/")
    rows = [line.split(" ") for line in table.split("\n") if " - " in line]
    automounters = {row[0] for row in rows if row[row.index("-", 6) + 1] == "autofs"}
    chosen: dict[str, tuple[tuple[bool, bool, int], Mount]] = {}
    for row in {row[4]: row for row in rows}.values():  # the last mount on a path hides the others
        if not (mount := _parse_row(row, prefix)):
            continue
        mount = replace(mount, automounted=row[1] in automounters)
        # A probe keeps an automount from expiring, so one stands for all of its server's.
        key = mount.server if mount.server and mount.automounted else row[2]
        # Of bind mounts, take one whose option agrees with the file system, and then the main one.
        rank = (mount.read_only == mount.writable_below, row[3] != "/", len(mount.path))
        if key not in chosen or rank < chosen[key][0]:
            chosen[key] = rank, mount
    return [mount for _, mount in chosen.values()]


def _parse_row(row: list[str], prefix: str) -> Mount | None:
    kind, source, shared_options = row[row.index("-", 6) + 1 :][:3]
    reached_at, options = _unescape(row[4]), shared_options.split(",")
    if not f"{reached_at}/".startswith(f"{prefix}/"):
        return None
    path = reached_at.removeprefix(prefix) or "/"
    if _NOT_FOR_JOBS.match(path) or source.startswith("/dev/loop"):
        return None
    if kind.partition(".")[0] == "fuse":
        if "user_id=0" not in options or _PSEUDO_FUSE.search(kind):
            return None
    elif kind not in _LOCAL | _NETWORK:
        return None
    name = _block_device(row[2], _unescape(source), prefix) or path.lstrip("/") or "root"
    server = f"server/{_server(_unescape(source))}" if kind in _NETWORK else None
    read_only = "ro" in row[5].split(",")
    component = f"filesystem/{name}"
    return Mount(int(row[0]), path, reached_at, kind, component, read_only, "rw" in options, server)


def _block_device(number: str, source: str, prefix: str) -> str | None:
    """Return the kernel's own name for the device, such as dm-0 for /dev/mapper/vg-root."""
    if not source.startswith("/dev/"):
        return None
    link = Path(f"{prefix}/sys/dev/block/{number}")  # which btrfs's numbers do not have
    return (link if link.is_symlink() else Path(prefix + source)).resolve().name


def _server(source: str) -> str:
    """Return the server of HOST:/PATH or //HOST/SHARE. GPFS and others name only themselves."""
    if source.startswith("//"):
        return source.split("/")[2]
    return source.partition(":/")[0].strip("[]") or source


def meant_read_only(root: Path) -> Iterator[str]:
    """Yield the paths that fstab mounts read-only."""
    try:
        lines = os.fsdecode((root / "etc/fstab").read_bytes()).splitlines()
    except OSError:
        return
    for fields in map(str.split, lines):
        if len(fields) > 3 and not fields[0].startswith("#") and "ro" in fields[3].split(","):
            yield _unescape(fields[1]).rstrip("/") or "/"


def _unescape(field: str) -> str:
    return _OCTAL.sub(lambda escape: chr(int(escape[1], 8)), field)
