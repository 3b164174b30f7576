"""How long `ftbus backtest` takes. Each figure is the whole command, from its start to its exit.

- The 348-day InfiniteHBD trace on 400 nodes, with both of the default configurations, the JSON and
  the page.
- The same trace under two policies on the built-in scheduler.
- A generated trace of the size of Titan's history, and a small one with as many faults a day. Their
  faults are all a GPU's, as Titan's were, so that each one ends a job and is answered.
  BACKTEST_FAULTS sets how many the large one has.

The first release runs each of them too, but for the large one, which it cannot finish in time. It
knows no faults but a chip's, no reboots and no nodes that keep failing, so its replays do less.

The InfiniteHBD trace is not part of the project: set FTBUS_TEST_DATA to a folder with infinitehbd/
in it.
"""

import compileall
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import figure, heading
from tests.formats.released import COMMIT, python_for
from tests.support.needs import ROOT

DATA = os.environ.get("FTBUS_TEST_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")
TRACE = Path(DATA) / "infinitehbd" / "fault_trace.json"
TARGET_S, TITAN_TARGET_S = 10, 30
TITAN_FAULTS, TITAN_NODES, TITAN_DAYS = 6367, 18_688, 5.5 * 365
FAULTS = int(os.environ.get("BACKTEST_FAULTS", TITAN_FAULTS))
FEW_FAULTS, FEW_NODES = 200, 2000
FTBUS = (sys.executable, "-m", "ftbus")


def generated_trace(faults, nodes):
    """Faults at random times and nodes, each of which takes a day to repair on average."""
    chance, events, days = random.Random(0), [], TITAN_DAYS * faults / TITAN_FAULTS
    for _ in range(faults):
        kind = {"Class": "GPU", "Desc": chance.choice(["Double Bit ECC", "Off the bus"])}
        about = {"node_id": chance.randrange(nodes), "fault_type": kind}
        start = chance.uniform(0, days)
        events.append({**about, "event_type": "fault_start", "event_time": start})
        events.append(
            {**about, "event_type": "fault_end", "event_time": start + chance.expovariate(1)}
        )
    return events


def timed(ftbus, trace, faults, *flags):
    """Seconds on the clock, and of CPU."""
    command = [*ftbus, "backtest", trace, "--json", *map(str, flags)]
    began, before = time.perf_counter(), os.times()
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    took, after = time.perf_counter() - began, os.times()
    replayed = [each["counts"]["faults"] for each in json.loads(done.stdout)["configurations"]]
    assert replayed == [faults] * 2
    cpu = (
        after.children_user + after.children_system - before.children_user - before.children_system
    )
    return took, cpu


def show(name, took, cpu, target_s=None):
    target = {"target": f"{target_s} s", "met": took < target_s} if target_s else {}
    figure(name, f"{took:.1f} s ({cpu:.1f} s of CPU)", **target)


def compare(name, released, *command, target_s=None):
    show(name, *timed(FTBUS, *command), target_s)
    show(f"  the same, by {COMMIT}", *timed(released, *command))


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for source in (ROOT / "ftbus", ROOT / "agents"):
            compileall.compile_dir(source, quiet=1)  # as an installation does
        released = (*python_for(), "-m", "ftbus")
        infinitehbd(Path(folder), released)
        titan(Path(folder), released)


def infinitehbd(folder, released):
    heading("Backtest of 584 faults on 400 nodes")
    if not TRACE.exists():
        figure("not run", f"{TRACE} is absent; set FTBUS_TEST_DATA")
        return
    command = released, TRACE, 584, "--nodes", 400
    compare("observing and --act", *command, "--html", folder / "p.html", target_s=TARGET_S)
    (settings := folder / "builtin.toml").write_text("[reset-controller]\nact = true\n")
    name = "two policies on the built-in scheduler"
    compare(name, *command, "--config", settings, target_s=TARGET_S)


def titan(folder, released):
    heading("Backtest of generated traces, observing and --act")
    trace = folder / "titan.json"
    trace.write_text(json.dumps(generated_trace(FEW_FAULTS, FEW_NODES)))
    name = f"{FEW_FAULTS:,} faults on {FEW_NODES:,} nodes"
    compare(name, released, trace, FEW_FAULTS, "--nodes", FEW_NODES)
    trace.write_text(json.dumps(generated_trace(FAULTS, TITAN_NODES)))
    took = timed(FTBUS, trace, FAULTS, "--nodes", TITAN_NODES)
    target_s = TITAN_TARGET_S if FAULTS == TITAN_FAULTS else None
    show(f"{FAULTS:,} faults on {TITAN_NODES:,} nodes", *took, target_s)
