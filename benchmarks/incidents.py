"""How long `ftbus report` takes over a large fleet's year, and what the summaries cost the broker.

A made-up year of a tenth of the incidents is summarized by the broker's own process, which gives
the rate. Its summaries are then copied, with other numbers and times, until the store has them all.
Each report is a whole command, from the start of its process, and has the broker catch up first.
"""

import asyncio
import contextlib
import json
import math
import sqlite3
import tempfile
import time

import msgspec

from benchmarks.report import figure, heading
from ftbus.broker.archive import row_of
from ftbus.incidents.follower import SummarizedIncident
from ftbus.incidents.summary import IncidentSummary
from ftbus_agents.drills.past import MadeUpPast, write_store
from tests.console.rig import allocation, inventory, send
from tests.support.cluster import Cluster

COPIES, TARGET_S = 10, 10.0
YEAR = ("report", "--since", "366d")


def run(incidents=50_000, nodes=10_000) -> None:
    heading(f"A report on a year of {incidents:,} incidents, with {nodes:,} nodes")
    racks = {f"n{at:05}": f"r{at // 16:03}" for at in range(nodes)}
    past = MadeUpPast(racks, time.time() - 365 * 86400)
    past.play(incidents // COPIES, time.time())
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Cluster(folder)) as cluster:
        cluster.print_logs = lambda: None
        write_store(past.bus, cluster.folder / "broker")
        broker = cluster.broker("--retain-age", "400d")
        took_s, _ = _timed(cluster, *YEAR)
        figure(f"first report, which summarizes {len(past.bus.events):,} events", f"{took_s:.1f} s")
        broker.stop()
        size = _multiply(cluster.folder / "broker" / "store.db")
        figure("a summary's mean size", f"{size:.0f} bytes")

        cluster.broker("--retain-age", "400d")
        asyncio.run(_fill(cluster, racks))
        cluster.run("report")
        for flags in (["--json"], ["--html", f"{folder}/r.html"], ["--csv", f"{folder}/r.csv"]):
            cluster.run("publish", "site.bench.mark", "NEWS")  # so that the broker must catch up
            took_s, output = _timed(cluster, *YEAR, *flags)
            if output:
                figure("incidents found", f"{json.loads(output)['figures']['incidents']:,}")
            met = took_s < TARGET_S
            figure(f"a year, {flags[0]}", f"{took_s:.1f} s", target=f"{TARGET_S:.0f} s", met=met)
        figure("30 days, with nothing to catch up", f"{_timed(cluster, 'report')[0]:.1f} s")


def _timed(cluster, *arguments):
    began = time.perf_counter()
    done = cluster.run(*arguments)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - began, done.stdout


async def _fill(cluster, nodes):
    """Give every node an inventory and a job, which the broker carries from step to step."""
    async with cluster.connect(role="controller") as controller, cluster.connect() as operator:
        await send(operator, *map(inventory, nodes))
        await send(controller, *(allocation(each, f"job-{each[:5]}", range(8)) for each in nodes))


def _multiply(store):
    """Copy each settled summary to earlier hours, and return the mean size of one."""
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        query = "SELECT summary FROM incidents WHERE expires < ?"
        saved = [each for (each,) in database.execute(query, [math.inf])]
        for copy in range(1, COPIES):
            for data in saved:
                summary = msgspec.msgpack.decode(data, type=IncidentSummary)
                summary.seq += copy * 10**9
                summary.began -= copy * 3600
                for loss in summary.out_of_service:
                    loss.start, loss.end = loss.start - copy * 3600, loss.end - copy * 3600
                row = row_of(SummarizedIncident(summary, True, frozenset()))
                database.execute("INSERT INTO incidents VALUES (?, ?, ?, ?, ?, ?)", row)
    return sum(map(len, saved)) / len(saved)
