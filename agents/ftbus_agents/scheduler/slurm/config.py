"""Reads the few settings of slurm.conf that change what the back end does."""

import re
from dataclasses import dataclass

from ftbus_agents.scheduler.backend import BackendError


@dataclass(frozen=True, slots=True)
class SlurmConfig:
    """What `scontrol show config` says of the site."""

    has_epilog: bool
    private_jobs: bool  # PrivateData=jobs
    slurm_uid: int

    def may_hide_jobs_from(self, uid: int) -> bool:
        """Whether only an operator's rank in the accounting database could show it all jobs."""
        return self.private_jobs and uid not in (0, self.slurm_uid)


def read_config(output: str) -> SlurmConfig:
    # A setting that may be repeated is printed as Epilog[0], Epilog[1] and so on.
    values = dict(re.findall(r"^(\w+)(?:\[0\])? *= (.*)$", output, re.MULTILINE))
    if not (user := re.search(r"\((\d+)\)", values.get("SlurmUser", ""))):
        raise BackendError(f"expected SlurmUser from scontrol show config, not {output[:200]!r}")
    return SlurmConfig(
        has_epilog=values.get("Epilog", "(null)") != "(null)",
        private_jobs="jobs" in values.get("PrivateData", "").split(","),
        slurm_uid=int(user[1]),
    )
