"""The wrapper's side of `ftbus run --recover`. ../recovery/ is the program's side.

The decisions are pure:

- `machine.py` is one wrapper's part in a recovery, and the place to start. `inputs.py` and
  `effects.py` have what goes in and comes out.
- `planner.py` is what the coordinator decides from the ranks' reports.

`supervisor.py` feeds the machine, and carries out its effects through the rest:

- `coordinator.py` claims a recovery on the bus, feeds the planner, and closes the recovery.
- `starter.py` ends the command's process, and has a server of ../forks/ start the next.
- `channel.py` has the messages to and from `job.recover`, and `program.py` is the wrapper's end.
- `standby.py` tells a standby when to run the program's set-up, and when to leave.
"""
