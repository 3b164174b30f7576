"""Runs one command for the agent, and leaves none of its processes behind.

    python -m ftbus_agents.node.remedies.subreaper AGENT_PID COMMAND...

A stress test often starts daemons, or ranks in sessions of their own, which a signal to its process
group would miss. This process adopts them all. It ends them when the command exits, on SIGTERM, and
when the agent dies. Its exit status is the command's, as a shell would give it.
"""

import os
import signal
import subprocess
import sys
import time

from ftbus.linux import adopt_orphans, die_with_parent
from ftbus.workload.processes import end_orphans

GRACE_S = 5.0

_POLL_S = 0.02
_CANNOT_RUN = 127


def main(agent: int, command: list[str]) -> int:
    stopped: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopped.append(number))
    adopt_orphans()
    die_with_parent(signal.SIGTERM)
    if os.getppid() != agent:  # it died before that call
        return 128 + signal.SIGTERM
    try:
        process = subprocess.Popen(command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", flush=True)
        return _CANNOT_RUN
    while (status := process.poll()) is None and not stopped:
        time.sleep(_POLL_S)
    if not end_orphans(GRACE_S):
        print("some of its processes survive SIGKILL", flush=True)
        status = status or 1
    status = -signal.SIGTERM if status is None else status
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
