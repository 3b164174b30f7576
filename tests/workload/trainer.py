"""A rank that knows nothing of ftbus, and starts quickly: `trainer.py FOLDER WHAT_HAPPENS`.

It has a forked data loader, as PyTorch's trainers do. It runs until FOLDER/go appears or a signal
comes, and on a signal it saves. Each process writes down the signals that reach it.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

folder, happening = Path(sys.argv[1]), sys.argv[2]
variables = ("RANK", "RANK_ID", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
rank = next((os.environ[name] for name in variables if name in os.environ), "0")
name = "scheduler" if os.environ.get("MS_ROLE") == "MS_SCHED" else f"rank-{rank}"
signals = []


def note(number, _):
    signals.append(number)
    with (folder / f"{name}.signals").open("a") as file:
        print(signal.Signals(number).name, file=file)


def announce(name, pid):
    (folder / f"{name}.new").write_text(str(pid))
    (folder / f"{name}.new").rename(folder / f"{name}.pid")


def wait_until(condition):
    while not condition():
        if not folder.exists():  # the test is over
            os._exit(1)
        time.sleep(0.05)


for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, note)
if name == "scheduler":
    wait_until(lambda: signals or list(folder.glob("*.ended")))
    sys.exit()

reading, writing = os.pipe()
if not (loader := os.fork()):
    os.close(writing)
    name = f"loader-{rank}"
    announce(name, os.getpid())
    os.read(reading, 1)
    os._exit(0)
if happening == "leftover":
    script = 'while [ -e "$PWD" -a ! -e over ]; do sleep 0.05; done; touch leftover-$0.done'
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    announce(
        f"leftover-{rank}", subprocess.Popen(["sh", "-c", script, rank], cwd=folder, **quiet).pid
    )
wait_until((folder / f"loader-{rank}.pid").exists)
os.write(1, f"{name} trains\n".encode())
announce(name, os.getpid())

wait_until(lambda: signals or (folder / "go").exists())
if signals:
    time.sleep(float(os.environ.get("SAVE_S", 0.5)) * (1 + int(rank)))
    (folder / f"{name}.saved").touch()
os.close(writing)
os.waitpid(loader, 0)
if happening == "crash" and rank == "0":
    wait_until((folder / "crash").exists)
(folder / f"{name}.ended").touch()
sys.exit(3 if happening == "crash" and rank == "0" else int(os.environ.get("STATUS", 0)))
