"""How long `ftbus backtest` takes for the 348-day InfiniteHBD trace on 400 nodes.

The figure is the whole command, from its start to its exit: both of the default configurations,
the JSON and the page. It is the median of three runs. Then a settings file for the built-in
scheduler, whose every round reads the whole fleet, is compared with the defaults on it, once.
The trace is not part of the project: set FTBUS_TEST_DATA to a folder with infinitehbd/ in it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import figure, heading

DATA = os.environ.get("FTBUS_TEST_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")
TRACE = Path(DATA) / "infinitehbd" / "fault_trace.json"
TARGET_S = 10


def timed(*flags):
    """Seconds on the clock, and of CPU."""
    command = [sys.executable, "-m", "ftbus", "backtest", TRACE, "--nodes", "400", "--json", *flags]
    began, before = time.perf_counter(), os.times()
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    took, after = time.perf_counter() - began, os.times()
    assert [each["counts"]["faults"] for each in json.loads(done.stdout)["configurations"]] == [
        584
    ] * 2
    cpu = (
        after.children_user + after.children_system - before.children_user - before.children_system
    )
    return took, cpu


def show(name, took, cpu):
    figure(name, f"{took:.1f} s ({cpu:.1f} s of CPU)", target=f"{TARGET_S} s", met=took < TARGET_S)


def run() -> None:
    heading("Backtest of 584 faults on 400 nodes")
    if not TRACE.exists():
        figure("not run", f"{TRACE} is absent; set FTBUS_TEST_DATA")
        return
    with tempfile.TemporaryDirectory() as folder:
        show(
            "observing and --act", *sorted(timed("--html", f"{folder}/p.html") for _ in range(3))[1]
        )
        (settings := Path(folder) / "builtin.toml").write_text("[reset-controller]\nact = true\n")
        show("two policies on the built-in scheduler", *timed("--config", settings))
