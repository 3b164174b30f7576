"""The checks that need no bus: keys, disk, policy, and the driver where no agent has it."""

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from ftbus import InvalidInput
from ftbus.wire.credentials import read_credentials
from ftbus_agents.console.doctor import verdicts
from ftbus_agents.console.doctor.verdicts import Verdict
from ftbus_agents.console.phrases import counted
from ftbus_agents.npu.driver import library
from ftbus_agents.npu.driver.monitor import ChipMonitor
from ftbus_agents.npu.driver.sources import RealChips
from ftbus_agents.npu.observations import Observation
from ftbus_agents.npu.policy.load import check_policy, load_policy

NEW_KEY = "on the broker's host, run `ftbus keys create`, and copy the new file here"


@dataclass(frozen=True)
class Host:
    url: str | None
    credentials: Path | None
    node: str
    socket: Path
    dcmi: Path | None
    policy: Path | None
    folders: list[Path]


def check_key_file(path: Path | None) -> Verdict:
    if path is None:
        return Verdict("keys", "skipped", "no --credentials; a Unix socket needs none")
    try:
        name = read_credentials(path).name
    except InvalidInput as error:
        return Verdict("keys", "failed", str(error), NEW_KEY)
    if path.stat().st_mode & 0o007:
        remedy = f"run: chmod o= {shlex.quote(str(path))}; if anyone may have read it, revoke it"
        return Verdict("keys", "failed", f"{path} is open to every user", remedy)
    return Verdict("keys", "ok", f"{path} holds the key {name!r}")


def check_disk(folder: Path) -> Verdict:
    """A folder that is yet to be made will be on its parent's disk."""
    folder = folder.absolute()
    existing = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    return verdicts.of_space(folder, shutil.disk_usage(existing).free)


def check_policy_files(path: Path | None) -> Verdict:
    if path is None:
        return Verdict("policy", "ok", f"built in, with {len(load_policy(None).codes)} codes")
    remedy = f"mend what this shows: ftbus policy check {shlex.quote(str(path))}"
    try:
        checked = check_policy(path)
    except InvalidInput as error:
        return Verdict("policy", "failed", str(error), remedy)
    if skipped := sum(each.skipped for each in checked.findings):
        return Verdict("policy", "failed", f"{path}: {counted(skipped, 'part')} skipped", remedy)
    return Verdict("policy", "ok", f"{path}, with {len(checked.policy.codes)} codes")


async def probe_driver(dcmi: Path | None) -> list[Verdict]:
    """Lists the chips in a worker process, which a hang or a crash cannot take doctor down with."""
    devices = sorted(Path("/dev").glob("davinci*"))
    installed = dcmi or devices or any(Path(each).exists() for each in library.SEARCH[1:])
    observations: list[Observation] = []
    monitor = ChipMonitor(RealChips(dcmi), observations.append)
    try:
        await monitor.open()
        driver = verdicts.of_probed_chips(observations)
    except InvalidInput as error:
        if not installed and str(error).startswith("cannot load"):
            return [Verdict("driver", "skipped", "this host has no Ascend driver")]
        driver = Verdict("driver", "failed", str(error), "name the driver's library with --dcmi")
    finally:
        await monitor.close()
    closed = [each for each in devices if not os.access(each, os.R_OK | os.W_OK)]
    return [driver, verdicts.of_rights("this user", os.geteuid(), closed)]
