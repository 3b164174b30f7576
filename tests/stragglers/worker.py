"""A guarded rank whose work is a sleep, and whose collective is a barrier of named pipes.

The file `slow` in its folder names a rank that works 13 times as long. The file `stop` ends it.
"""

import os
import sys
import time
from pathlib import Path

import ftbus

folder = Path(sys.argv[1])
with ftbus.guard() as job:
    pipes = [os.open(folder / f"pipe-{rank}", os.O_RDWR) for rank in range(2)]
    (folder / f"pid-{job.rank}").write_text(str(os.getpid()))
    while not (folder / "stop").exists():
        time.sleep(0.01 * (13 if (folder / "slow").read_text() == str(job.rank) else 1))
        with job.waiting():
            os.write(pipes[1 - job.rank], b".")
            os.read(pipes[job.rank], 1)
        job.progress()
    os.write(pipes[1 - job.rank], b".")
