"""What runs beside a rank, and ends it when its job is hit: `ftbus.guard()` and `ftbus run`.

An event reaches a rank through these files, in this order:

- `session.py` binds the rank to its chips, and receives events from the agent. Those from the
  broker come through `reader.py`.
- `rules.py` says whether the rank obeys an event, and what the event means.
- `machine.py` decides what the rank then does. It is a pure state machine, and the place to start.
- `driver.py` feeds that machine, and carries out its effects on the bus. Its two subclasses carry
  out the effects on the program.

The guard is a thread inside the program:

- `guarding.py` is its public API, and `guard_runtime.py` is its driver.
- `recovery/` is `job.recover`, which keeps a PyTorch program's state through a failure.
- `steps.py` counts the program's steps, and stops it at the one that the ranks agree on.
- `stragglers/` times the steps, and names a rank that keeps its peers waiting.

`ftbus run`, the wrapper, is a process around the program:

- `command.py` prepares the command, and `wrapper.py` is the driver.
- `reaper.py` is a process between the wrapper and the command, which can end the command's tree.
- `witness.py` is a process beside the command, which tells if a signal was for the wrapper alone.
- `consent.py` lets the agent send the command its SIGTERM, which is quicker.
- `trainers.py` tells the command's trainers from its shells, launchers and helpers.
- `explain.py` is `--explain`, which says how the command would be bound.
- `restart/` is `--recover`, and `forks/` starts the command anew for it.
- `rendezvous.py` finds the address at which the ranks then meet.

Both use the rest:

- `launch.py` has the settings of a rank, and the variables that hand them down.
- `identity.py` works out the job, attempt and rank from the launchers' variables.
- `chips.py` reads the hints at a rank's chips: its variables, and the device files that it has.
- `launchers.py` reads the rest from their processes, such as whether torchrun is elastic.
- `peers.py` is what ranks settle among themselves, and `hangs.py` detects hangs.
- `stacks.py` reads where a guarded program stands, so that a hang can be traced to a rank.
- `nesting.py` lets a guard talk to a wrapper above it, so that the rank reports only once.
- `processes.py` reads /proc, and ends trees of processes.
"""
