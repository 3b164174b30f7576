"""C programs that check the library themselves, against a real agent and broker."""

import os
import re
import subprocess

import pytest

from tests.libftb.rig import NODE, PROGRAMS, SANITIZERS
from tests.support.cluster import first
from tests.support.needs import absent, program

pytestmark = [pytest.mark.cc, pytest.mark.xdist_group("libftb")]

SCENARIOS = [
    (name, scenario, sanitizer)
    for name in ("contract", "guest")
    for scenario in re.findall(r"SCENARIO\((\w+)\)", (PROGRAMS / f"{name}.c").read_text())
    for sanitizer in SANITIZERS
    if not (sanitizer == "thread" and "fork" in scenario)
]
WARNINGS = {
    "only_declared_events_are_published": ["cannot read /no/such; file: No such file"],
    "a_full_queue_drops_the_oldest_of_the_least_severe": ["'short' is full", "'usual' is full"],
}


@pytest.mark.parametrize(("name", "scenario", "sanitizer"), SCENARIOS)
def test_scenario(builds, node_url, name, scenario, sanitizer):
    warnings = builds[sanitizer].run(node_url, name, scenario)
    expected = WARNINGS.get(scenario, [])
    assert all(each in warnings for each in expected)
    assert len(warnings.splitlines()) == len(expected), warnings


async def test_mvapich2s_abort_names_its_job_and_rank(build, shared, node_url):
    job = f"kvs_4821_0_node17_{build.name}"
    assert build.run(node_url, "mvapich2", job, 3) == ""
    async with shared.connect() as bus:
        event = await first(bus, f"job={job}")
    assert (event.space, event.name) == ("ftb.mpi.mvapich2", "FTB_MPI_PROCS_ABORTED")
    assert (event.severity, event.ranks, event.client) == ("fatal", (3,), "mvapich2 2.3.7")
    assert event.payload["text"] == f"[id: {{{job}:{{3}}}}]"
    assert event.payload["ftb"]["jobid"] == job[:15]


async def test_an_event_outlives_dlclose_and_an_exit_with_no_disconnect(builds, shared, node_url):
    build = builds["plain"]
    assert build.run(node_url, "plugin", build.library) == ""
    async with shared.connect() as bus:
        assert (await first(bus, "space=ftb.mpi.plugin")).name == "UNLOADING"


async def test_without_a_url_it_uses_the_default_node_socket(builds, shared):
    private = [program("unshare"), "--mount", "--map-root-user", "sh", "-c"]
    own_run = "mount -t tmpfs none /run && mkdir /run/ftbus"
    if subprocess.run([*private, own_run], capture_output=True).returncode:
        absent("this user may not create a mount namespace")
    script = f'{own_run} && ln -s "$0" /run/ftbus/agent.sock && exec "$@"'
    abort = builds["plain"].command("mvapich2", "by_default", 0)
    command = [*private, script, shared.socket(NODE), *abort]
    subprocess.run(command, env={"PATH": os.defpath}, check=True)
    async with shared.connect() as bus:
        assert (await first(bus, "job=by_default")).node == NODE
