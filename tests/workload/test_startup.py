"""What `ftbus run` loads, and when. Every rank pays for each module, in time and in memory."""

import re
import subprocess
import sys

import pytest

from ftbus.events.catalog import Note, ranks
from tests.workload.rig import says, statuses

UNUSED = {
    "pydantic", "pydantic_core", "typer", "rich", "zmq", "_ssl", "_hashlib", "email", "sqlite3",
    "ftbus_agents",
}  # fmt: skip


def imported(output):
    return set(re.findall(r"^import time: +\d+ \| +\d+ \| +(\S+)$", output, re.MULTILINE))


def test_the_reaper_is_forked_from_little_more_than_the_interpreter():
    script = (
        "import os, sys; from ftbus.cli.main import main\n"
        "os.fork = lambda: print(*sys.modules, flush=True) or os._exit(0)\n"
        "main()"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, "run", "true"], text=True)
    heavy = {*UNUSED, "asyncio", "msgspec", "logging", "json", "inspect", "shutil", "random"}
    assert "ftbus.workload.reaper" in loaded.split() and heavy.isdisjoint(loaded.split())


@pytest.mark.parametrize(("cause", "status"), [("fault", 75), ("evacuation", 76), ("peer", 77)])
async def test_a_wrapper_loads_only_what_it_uses_and_all_of_it_before_the_command(
    rig, cause, status
):
    """So no fault waits for an import, and an upgrade under a running job mixes no versions."""
    flags = ("--checkpoint-signal", "USR1", "--hang-timeout", "1h")
    script = "trap exit USR1; echo ready; sleep 600 & wait"
    wrapper = (sys.executable, "-X", "importtime", "-m", "ftbus", "run", *flags)
    rank = rig.rank(*wrapper, "sh", "-c", script)
    await says(rank, "ready\n")
    if cause == "fault":
        rig.fault(0)
    elif cause == "evacuation":
        await rig.evacuate()
    else:
        await rig.bus.send(ranks.FTB_MPI_PROCS_DEAD.draft(Note(), job="train", attempt="1"))
    assert await statuses(rank) == [status]
    before, after = map(imported, rank.output.split("ready\n"))
    assert "ftbus.workload.wrapper" in before and not after
    assert not before & {*UNUSED, "ftbus.workload.restart.supervisor"}
