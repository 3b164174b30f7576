"""The scheduler: it holds faulty chips, moves the jobs on them, and drains reset groups.

`core/` decides all of that, with no I/O, for any of three back ends.

- `slurm/` and `kubernetes/` work through a cluster manager. Each implements `Backend`, of
  `backend.py`, and `runner.py` calls it to look at the cluster and to carry out the core's
  actions.
- `builtin/` is for sites with no cluster manager. It also queues, places and starts the jobs.
- `driver.py` runs a back end under the scheduler's lease. `commands.py` is `ftbus scheduler`, and
  `metrics.py` has its metrics.

The other files are the user's side of the built-in back end: `job_commands.py` is `ftbus job`, and
`client.py` and `clientjob.py` are the Python client. Both send jobs through `submissions.py`, and
`logs.py` fetches a rank's output. Only the names in `__all__` are public.
"""

from ftbus_agents.scheduler.builtin.reports import Container
from ftbus_agents.scheduler.client import Client
from ftbus_agents.scheduler.clientjob import Job

__all__ = ["Client", "Container", "Job"]
