"""The Slurm back end: it holds a node by draining it, and moves a job by requeueing it.

Start at `backend.py`. Only that file and `programs.py` do I/O.

- `backend.py` polls Slurm, and carries out the scheduler's actions.
- `programs.py` runs sinfo, squeue, scontrol and scancel, and `output.py` splits their output into
  rows.
- `config.py` reads the site's settings.
- `nodes.py` reads sinfo's rows and says how to hold a node, `jobs.py` reads squeue's rows, and
  `gres.py` finds the chips of each job.
- `snapshot.py` joins those three into the `Cluster` that the scheduler's core decides on.
"""
