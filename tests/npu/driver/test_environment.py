"""What the driver takes a process for, in real namespaces and with capabilities really dropped."""

import json
import os
import subprocess
import sys

import pytest

from ftbus_agents.npu.driver.config import RealChips
from ftbus_agents.npu.driver.environment import ProcessEnvironment
from tests.support.cluster import FTBUS
from tests.support.fake_dcmi import FakeDcmi
from tests.support.needs import absent, program
from tests.support.waiting import PATIENCE_S, until_blocking

JUDGE = """
from ftbus_agents.npu.driver.environment import ProcessEnvironment
print(ProcessEnvironment.read().why_unprivileged())
"""
OWN_MOUNTS = ("unshare", "--mount")
FEWER_CAPABILITIES = ("setpriv", "--bounding-set=-sys_module,-sys_boot")
RELEASED_UNIT = (*OWN_MOUNTS, *FEWER_CAPABILITIES)


def after(script):
    return ("sh", "-ec", f'{script}; exec "$@"', "sh")


@pytest.fixture
def namespaces():
    if (
        os.getuid()
        or subprocess.run([program("unshare"), "--mount", program("setpriv"), "-V"]).returncode
    ):
        absent("this user may not create a mount namespace")


@pytest.fixture
def dcmi(cluster):
    with FakeDcmi(cluster.folder / "dcmi") as dcmi:
        yield dcmi


def judged(*prefix):
    command = [*prefix, sys.executable, "-c", JUDGE]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def test_dropped_capabilities_matter_only_outside_the_hosts_mount_namespace(namespaces):
    assert judged(*FEWER_CAPABILITIES) == "None"
    mask = judged(*RELEASED_UNIT).partition("--decode=")[2].partition("`")[0]
    assert int(mask, 16) & (1 << 16 | 1 << 22) == 1 << 16 | 1 << 22


def test_a_capability_that_the_kernel_does_not_have_is_not_missed(namespaces, tmp_path):
    (last := tmp_path / "cap_last_cap").write_text("36\n")  # as on CentOS 7
    old_kernel = after(f"mount --bind {last} /proc/sys/kernel/cap_last_cap")
    no_audit_read = ("setpriv", "--bounding-set=-audit_read,-sys_boot")

    def missing(*prefix):
        mask = judged(*OWN_MOUNTS, *prefix, *no_audit_read).partition("--decode=")[2]
        return int(mask.partition("`")[0], 16)

    assert missing() - missing(*old_kernel) == 1 << 37


def test_read_only_cgroups_or_a_user_namespace_make_a_container_unprivileged(namespaces):
    cgroups = "mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory"
    assert "read-only" not in judged(*OWN_MOUNTS, *after(cgroups))
    read_only = after(f"{cgroups}; mount -o remount,ro /sys/fs/cgroup")
    assert "has /sys/fs/cgroup/memory read-only" in judged(*OWN_MOUNTS, *read_only)
    assert "is not the host's root" in judged(*OWN_MOUNTS, "--map-root-user")


def test_a_container_with_its_own_pids_is_known_by_the_drivers_device(namespaces):
    container = (*OWN_MOUNTS, "--pid", "--fork", "--mount-proc")
    device = after("mount -t tmpfs none /dev; touch /dev/davinci_manager")
    assert "lacks capabilities" in judged(*container, *device, *FEWER_CAPABILITIES)
    assert judged(*container, *after("mount -t tmpfs none /dev"), *FEWER_CAPABILITIES) == "None"


@pytest.mark.parametrize(
    ("facts", "family", "board", "reason"),
    [
        ({"own_mounts": True}, "910B", 0x30, None),
        ({"own_mounts": True}, "950", 0x1A, None),
        ({"own_mounts": True, "virtual_machine": True}, "910B", 0x30, None),
        ({"own_mounts": True, "virtual_machine": True}, "910A3", 0xB1, "from a virtual machine"),
        ({"own_mounts": True, "missing_capabilities": (21,)}, "310", 1, "unprivileged container"),
        ({"root": False}, "910", 1, "not root"),
        ({}, "310B", 0xC3E6, "is its own host"),
        ({}, "310P", 0x1C2, "is its own host"),
    ],
)
def test_who_may_reset_what_away_from_the_host(facts, family, board, reason):
    found = ProcessEnvironment(**facts).why_no_reset(family, board, is_host_root=False)
    assert reason in found if reason else found is None


def start_agent(cluster, dcmi, *prefix):
    places = ("--data", cluster.folder / "n1", "--socket", cluster.socket("n1"))
    return cluster.spawn(*prefix, *FTBUS, "agent", "--node", "n1", "--dcmi", dcmi.library, *places)


def doctor(cluster, dcmi, *prefix):
    flags = ("--node", "n1", "--socket", cluster.socket("n1"), "--dcmi", dcmi.library, "--json")
    command = [*prefix, *FTBUS, "doctor", *flags]
    done = subprocess.run(command, env=cluster.environment, capture_output=True)
    return {each["check"]: each for each in json.loads(done.stdout)["checks"]}


@pytest.mark.cc
def test_neither_agent_nor_doctor_opens_a_chip_that_it_would_claim(namespaces, cluster, dcmi):
    cluster.broker()
    agent = start_agent(cluster, dcmi, *RELEASED_UNIT)
    assert agent.popen.wait(PATIENCE_S) == 2  # first, or doctor might find it at its socket
    permissions = doctor(cluster, dcmi, *RELEASED_UNIT)["permissions"]
    assert permissions["result"] == "failed"
    for words in (" ".join(agent.output.split()), permissions["detail"] + permissions["remedy"]):
        assert "own mount namespace and lacks capabilities" in words
        assert "ftbus-agent.service" in words
    assert dcmi.calls() == []


@pytest.mark.cc
async def test_an_upgrade_under_the_released_unit_goes_on_watching_and_says_what_to_change(
    namespaces, cluster, dcmi
):
    cluster.broker()
    with_own_note = start_agent(cluster, dcmi)
    await cluster.ready("n1")
    with_own_note.stop()
    # A sandbox that is added later is refused. An upgraded folder differs only in lacking one note.
    assert start_agent(cluster, dcmi, *RELEASED_UNIT).popen.wait(PATIENCE_S) == 2
    async with cluster.agent_here("n1", chips=RealChips(dcmi.library)) as node:
        node.spool.remember("privileged", None)

    agent = start_agent(cluster, dcmi, *RELEASED_UNIT)
    agent.wait_for("unprivileged container.*ftbus-agent.service")
    agent.wait_for("n1 has 8 chips")
    dcmi.raise_fault(3, 0x80E18005)
    agent.wait_for("device 3, code 80E18005: RestartNPU")
    until_blocking(lambda: doctor(cluster, dcmi).get("permissions", {}).get("result") == "failed")
