"""The checks that need no bus: the key file, the disks, the policy and the driver."""

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from ftbus import InvalidInput
from ftbus.wire.credentials import read_credentials
from ftbus_agents.console.doctor import results
from ftbus_agents.console.doctor.results import CheckResult
from ftbus_agents.console.phrases import counted
from ftbus_agents.npu.driver import library
from ftbus_agents.npu.driver.config import RealChips
from ftbus_agents.npu.driver.environment import ProcessEnvironment
from ftbus_agents.npu.driver.monitor import ChipMonitor
from ftbus_agents.npu.observations import ChipsFound, Observation
from ftbus_agents.npu.policy.load import check_policy, load_policy

NEW_KEY = "on the broker's host, run `ftbus keys create`, and copy the new file here"
_NO_DRIVER = CheckResult("driver", "skipped", "this host has no Ascend driver")


@dataclass(frozen=True)
class HostSettings:
    """Where this host's agent would find the bus, the driver and its files."""

    url: str | None
    credentials: Path | None
    node: str
    socket: Path
    dcmi: Path | None
    policy: Path | None
    folders: list[Path]  # where the daemons keep their data


def check_key_file(path: Path | None) -> CheckResult:
    if path is None:
        return CheckResult("keys", "skipped", "no --credentials; a Unix socket needs none")
    try:
        name = read_credentials(path).name
    except InvalidInput as error:
        return CheckResult("keys", "failed", str(error), NEW_KEY)
    if path.stat().st_mode & 0o007:
        remedy = f"run: chmod o= {shlex.quote(str(path))}; if anyone may have read it, revoke it"
        return CheckResult("keys", "failed", f"{path} is open to every user", remedy)
    return CheckResult("keys", "ok", f"{path} holds the key {name!r}")


def check_disk(folder: Path) -> CheckResult:
    """Check the free space for a folder, or for its nearest parent if it does not exist yet."""
    folder = folder.absolute()
    existing = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    return results.grade_free_space(folder, shutil.disk_usage(existing).free)


def check_policy_files(path: Path | None) -> CheckResult:
    if path is None:
        return CheckResult("policy", "ok", f"built in, with {len(load_policy(None).codes)} codes")
    remedy = f"mend what this shows: ftbus policy check {shlex.quote(str(path))}"
    try:
        checked = check_policy(path)
    except InvalidInput as error:
        return CheckResult("policy", "failed", str(error), remedy)
    if skipped := sum(each.skipped for each in checked.findings):
        return CheckResult(
            "policy", "failed", f"{path}: {counted(skipped, 'part')} skipped", remedy
        )
    return CheckResult("policy", "ok", f"{path}, with {len(checked.policy.codes)} codes")


async def probe_driver(dcmi: Path | None) -> list[CheckResult]:
    """Load the driver and list the chips, in a worker process so that doctor survives a hang."""
    devices = sorted(Path("/dev").glob("davinci*"))
    installed = dcmi or devices or any(Path(each).exists() for each in library.SEARCH[1:])
    if why := ProcessEnvironment.read().why_unprivileged():
        return results.grade_unprivileged(why) if installed else [_NO_DRIVER]
    observations: list[Observation] = []
    monitor = ChipMonitor(RealChips(dcmi), observations.append)
    try:
        await monitor.open()
        driver = results.grade_probed_chips(observations)
    except InvalidInput as error:
        if not installed and str(error).startswith("cannot load"):
            return [_NO_DRIVER]
        driver = CheckResult(
            "driver", "failed", str(error), "name the driver's library with --dcmi"
        )
    finally:
        await monitor.close()
    closed = [each for each in devices if not os.access(each, os.R_OK | os.W_OK)]
    chips = [chip for each in observations if isinstance(each, ChipsFound) for chip in each.chips]
    return [driver, results.grade_permissions("this user", os.geteuid(), closed, chips)]
