"""The site's commands, as real processes."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from ftbus.events.catalog.repairs import LONGEST_OUTPUT
from ftbus.workload.processes import look_up
from ftbus_agents.node.remedies import subreaper
from ftbus_agents.node.remedies.burn_in import BurnIn
from tests.support.waiting import until


def burn_in(why_stop=lambda: None):
    return BurnIn(SimpleNamespace(ignored=None), {}, why_stop)


def with_daemon(pid_file, then):
    """A script that first starts a daemon, which is in a session of its own and is an orphan."""
    start = (
        f"(setsid sh -c 'echo $$ >{pid_file}.new; mv {pid_file}.new {pid_file}; exec sleep 600' &)"
    )
    return ["sh", "-c", f"{start}; until [ -e {pid_file} ]; do sleep 0.01; done; {then}"]


@pytest.mark.parametrize(
    ("command", "failure", "output"),
    [
        (
            ["sh", "-c", "head -c 9000000 /dev/zero | tr '\\0' x; echo end; exit 2"],
            "exited with 2",
            "xend",
        ),
        (["sh", "-c", "kill -KILL $$"], "was ended by SIGKILL", ""),
        (["/no/such/tool"], "exited with 127", "No such file or directory"),
    ],
)
async def test_the_first_failure_ends_it(command, failure, output, tmp_path):
    run, after = burn_in(), tmp_path / "after"
    assert failure in await run.run([["true"], command, ["touch", str(after)]], 600)
    assert run.output.endswith(output) and len(run.output) <= LONGEST_OUTPUT
    assert not after.exists()


async def test_it_has_a_time_out():
    assert "had not ended after 0.1 s" in await burn_in().run([["sleep", "600"]], 0.1)


@pytest.mark.parametrize("ending", ["passes", "is stopped", "the agent stops", "the agent dies"])
async def test_no_process_is_left_behind(ending, tmp_path, cluster):
    pid = tmp_path / "pid"
    command = with_daemon(pid, "true" if ending == "passes" else "sleep 600")
    if ending == "the agent dies":
        launch = f'"$0" -m {subreaper.__name__} $$ "$@"; true'
        agent = cluster.spawn("sh", "-c", launch, sys.executable, *command)
        await until(pid.exists)
        agent.kill()
        await until(lambda: not look_up(int(pid.read_text())))
        return
    run = burn_in(lambda: "stop" if ending == "is stopped" and pid.exists() else None)
    running = asyncio.create_task(run.run([command], 600))
    await until(pid.exists)
    if ending == "the agent stops":
        running.cancel()
    await asyncio.wait([running])
    assert running.cancelled() or running.result() == (None if ending == "passes" else "stop")
    assert not look_up(int(pid.read_text()))
