"""The program's side of recovery in place: `job.recover`, `job.steps` and `job.ddp`.

`ftbus run --recover` (../restart/) says when a rank stops, and when it joins a new process group.
The ranks settle everything about their state among themselves, so no tensor crosses the bus. Only
a program that recovers imports these files, and PyTorch with them.

- `runner.py` obeys the wrapper, and goes from one group to the next. Start here.
- `generation.py` is one call of the training function, in one group.
- `keeper.py` keeps the state restorable from step to step, and restores it. It has the theory.
- `handover.py` decides, purely, from which step a group goes on, and who sends what to whom.
- `state.py` reads and loads the program's objects, and `packing.py` turns those into bytes.
- `snapshots.py` keeps the bytes in shared memory, and `buddies.py` copies them to another rank.
- `ddp.py` is DistributedDataParallel with fixed buckets and our hook.
- `devices/` has all that depends on the back end: interrupt, clean and reconnect.
"""
