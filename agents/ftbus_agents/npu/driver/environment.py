"""Works out what the Ascend driver takes this process for, and whether it will let it reset chips.

The kernel driver calls any process outside the host's mount namespace a container, even a systemd
service with ProtectSystem. Unless such a process is root with every capability, it is an
*unprivileged* container, which claims each chip that it opens. Other unprivileged containers, such
as those of jobs, then get -8020. It is also shown no processes but its own, and may not reset.

The rules are those of hicann/driver: docker_query.c, uda_access.c and dcmi_hot_reset_intf.c.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ftbus_agents.npu.driver.families import is_910b_card, is_system_on_chip

UNPRIVILEGED = "the Ascend driver takes this process for an unprivileged container"
AGENT_UNPRIVILEGED = "the driver takes the agent for an unprivileged container"
HOW_TO_BE_PRIVILEGED = (
    "Under systemd, install the current deploy/systemd/ftbus-agent.service, and remove "
    "ProtectSystem, ProtectHome, PrivateTmp and their like from its drop-ins. In a container, run "
    "as root with --privileged --pid=host"
)

_CAP_AUDIT_READ = 37  # the driver demands every capability up to this one, if the kernel has it
_MEMORY_CGROUP = "/sys/fs/cgroup/memory"
# The kernel gives its first namespaces these inode numbers on every machine.
_HOST_PID_NAMESPACE, _HOST_USER_NAMESPACE = 0xEFFFFFFC, 0xEFFFFFFD
_HYPERVISORS = re.compile("xen|vmware|openstack|kvm virtual machine|qemu", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class ProcessEnvironment:
    """Holds the facts about a process that the driver judges it by. The defaults are a host's."""

    own_mounts: bool = False  # it is outside the host's mount namespace
    own_pids: bool = False  # the host's pids, which the driver lists, mean nothing to it
    root: bool = True  # the host's root, and not that of a user namespace
    missing_capabilities: tuple[int, ...] = ()
    cgroups_read_only: bool = False
    virtual_machine: bool = False

    @classmethod
    def read(cls) -> "ProcessEnvironment":
        """Describe this process. No chip is opened."""
        # A container with pids of its own cannot see the host's first process to compare mounts
        # with. If it has not been given the driver's device, there is no driver to judge it.
        own_pids = not _is_in("pid", _HOST_PID_NAMESPACE) and Path("/dev/davinci_manager").exists()
        status = Path("/proc/self/status").read_bytes()
        effective = int(status.partition(b"\nCapEff:")[2].split()[0], 16)
        missing = (each for each in _needed_capabilities() if not effective >> each & 1)
        return cls(
            own_mounts=own_pids or _has_other_mounts_than_init(),
            own_pids=own_pids,
            root=os.getuid() == 0 and _is_in("user", _HOST_USER_NAMESPACE),
            missing_capabilities=tuple(missing),
            cgroups_read_only=_is_read_only(_MEMORY_CGROUP),
            virtual_machine=_firmware_names_a_hypervisor(),
        )

    def why_unprivileged(self) -> str | None:
        """Say why the driver takes the process for an unprivileged container, if it does."""
        causes = []
        if not self.root:
            causes.append("is not the host's root")
        elif missing := self.missing_capabilities:
            mask = sum(1 << each for each in missing)
            causes.append(f"lacks capabilities (`capsh --decode={mask:x}` names them)")
        if self.cgroups_read_only:
            causes.append(f"has {_MEMORY_CGROUP} read-only")
        if not (self.own_mounts and causes):
            return None
        return f"{UNPRIVILEGED}, since it has its own mount namespace and {' and '.join(causes)}"

    def why_no_reset(self, family: str, board_id: int | None, is_host_root: bool) -> str | None:
        """Say why the driver would refuse this process every reset of such a chip, if it would.

        `is_host_root` is libdcmi's own view: the caller is root, in neither a container nor a
        virtual machine.
        """
        if is_system_on_chip(family, board_id):
            return f"a {family} that is its own host has no hot reset"
        if self.why_unprivileged():
            return AGENT_UNPRIVILEGED
        if not is_host_root and not self.root:
            return "the agent is not root"
        if not is_host_root and (family == "310B" or is_910b_card(family, board_id)):
            return f"the driver resets no {family} card from a container or a virtual machine"
        is_virtual = self.virtual_machine if self.own_mounts else not is_host_root
        if is_virtual and family in ("910A3", "950"):
            return f"the driver resets no {family} from a virtual machine"
        return None


def _needed_capabilities() -> range:
    last = _CAP_AUDIT_READ
    with suppress(OSError):  # kernels before 3.16, such as CentOS 7's, have fewer
        last = min(last, int(Path("/proc/sys/kernel/cap_last_cap").read_text()))
    return range(last + 1)


def _is_in(kind: str, namespace: int) -> bool:
    link = Path("/proc/self/ns", kind)
    return not link.exists() or link.stat().st_ino == namespace  # a kernel may lack the kind


def _has_other_mounts_than_init() -> bool:
    """Compare mount ids, which no two namespaces share. Unlike /proc/1/ns, anyone may read them."""

    def mount_ids(pid: str) -> set[bytes]:
        lines = Path("/proc", pid, "mountinfo").read_bytes().splitlines()
        return {line.split()[0] for line in lines}

    try:
        return mount_ids("self").isdisjoint(mount_ids("1"))
    except OSError:  # /proc hides other users' processes, so there is no telling
        return False


def _is_read_only(path: str) -> bool:
    with suppress(OSError):
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
    return False


def _firmware_names_a_hypervisor() -> bool:
    with suppress(OSError):
        files = (Path("/sys/class/dmi/id", name) for name in ("sys_vendor", "product_name"))
        return any(_HYPERVISORS.search(file.read_text(errors="replace")) for file in files)
    return False
