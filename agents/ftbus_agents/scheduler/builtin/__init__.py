"""The built-in back end: a whole gang scheduler, for sites with no cluster manager.

Its only state is the open conditions on the bus, which `names.py` lists, so any copy can take over.
Start at `scheduler.py`, which makes one pass in these steps:

- `jobs.py` reads the conditions into a table of jobs, and the scheduler's core decides on holds and
  moves.
- `adoption.py` has the pass to itself after a restore, until the table has all that still runs.
- `lifecycle.py` ends, retries or finishes attempts, and `orders.py` tells the agents which ranks to
  start and stop. `failures.py` finds the first cause of a failure.
- `allocator.py` starts waiting jobs. It asks `accounting.py` what each queue may use, and
  `nodes.py` what is free. `pool.py` reserves nodes for jobs that wait, and `placement.py`, with
  `spread.py`, chooses nodes and chips. `preferences.py` says why they are not the preferred ones.
- `spares.py` counts, places and refills the standbys of a job that recovers, and `roster.py` says
  which of its processes has which rank.

`amount.py` and `layout.py` are value types, and `reports.py` answers users' queries. Only
`queuefile.py`, which reads `--queues FILE`, does I/O. The scheduler's `driver.py` runs the passes.
"""
