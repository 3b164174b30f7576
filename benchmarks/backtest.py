"""How long `ftbus backtest` takes. Each figure is the whole command, from its start to its exit.

- The 348-day InfiniteHBD trace on 400 nodes, with both of the default configurations, the JSON and
  the page. It is the median of three runs.
- The same trace under two policies on the built-in scheduler, once.
- A generated trace of the size of Titan's history, once. Its faults are all a GPU's, as Titan's
  were, so that each one ends a job and is answered.

The InfiniteHBD trace is not part of the project: set FTBUS_TEST_DATA to a folder with infinitehbd/
in it.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import figure, heading

DATA = os.environ.get("FTBUS_TEST_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")
TRACE = Path(DATA) / "infinitehbd" / "fault_trace.json"
TARGET_S, TITAN_TARGET_S = 10, 30
TITAN_FAULTS, TITAN_NODES, TITAN_DAYS = 6367, 18_688, 5.5 * 365


def generated_trace(faults=TITAN_FAULTS, nodes=TITAN_NODES, days=TITAN_DAYS):
    """Faults at random times and nodes, each of which takes a day to repair on average."""
    chance, events = random.Random(0), []
    for _ in range(faults):
        kind = {"Class": "GPU", "Desc": chance.choice(["Double Bit ECC", "Off the bus"])}
        about = {"node_id": chance.randrange(nodes), "fault_type": kind}
        start = chance.uniform(0, days)
        events.append({**about, "event_type": "fault_start", "event_time": start})
        events.append(
            {**about, "event_type": "fault_end", "event_time": start + chance.expovariate(1)}
        )
    return events


def timed(trace, faults, *flags):
    """Seconds on the clock, and of CPU."""
    command = [sys.executable, "-m", "ftbus", "backtest", trace, "--json", *map(str, flags)]
    began, before = time.perf_counter(), os.times()
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    took, after = time.perf_counter() - began, os.times()
    replayed = [each["counts"]["faults"] for each in json.loads(done.stdout)["configurations"]]
    assert replayed == [faults] * 2
    cpu = (
        after.children_user + after.children_system - before.children_user - before.children_system
    )
    return took, cpu


def show(name, took, cpu, target_s=TARGET_S):
    figure(name, f"{took:.1f} s ({cpu:.1f} s of CPU)", target=f"{target_s} s", met=took < target_s)


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        infinitehbd(Path(folder))
        heading(f"Backtest of {TITAN_FAULTS:,} faults on {TITAN_NODES:,} nodes")
        (trace := Path(folder) / "titan.json").write_text(json.dumps(generated_trace()))
        took = timed(trace, TITAN_FAULTS, "--nodes", TITAN_NODES)
        show("observing and --act", *took, TITAN_TARGET_S)


def infinitehbd(folder):
    heading("Backtest of 584 faults on 400 nodes")
    if not TRACE.exists():
        figure("not run", f"{TRACE} is absent; set FTBUS_TEST_DATA")
        return
    command = TRACE, 584, "--nodes", 400
    runs = sorted(timed(*command, "--html", folder / "p.html") for _ in range(3))
    show("observing and --act", *runs[1])
    (settings := folder / "builtin.toml").write_text("[reset-controller]\nact = true\n")
    show("two policies on the built-in scheduler", *timed(*command, "--config", settings))
