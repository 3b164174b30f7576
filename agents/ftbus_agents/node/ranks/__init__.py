"""The agent's dealings with the ranks on its node.

Running ranks, and rank table files (`tables.py`), each say which rank is on which chip. That goes
into `node/bindings.py`, from which a fault learns whom it hits.

A rank under `ftbus run` or a guard connects to the node socket:

- `sessions.py` binds it, tells it of the faults that hit it, and reports its death.
- `boundrank.py` is what the agent keeps on disk of such a rank, and `registry.py` has the rest.
- `exits.py` notices that it has gone, and `stopped.py` acts for it while it is stopped.
- `batches.py` merges the reports of a large job's ranks, and `answers.py` takes those that are not
  a rank's last.
- `signalling.py` sends a wrapped command its SIGTERM, ahead of the wrapper.
- `hints.py` works out its chips for the time before `node/holders.py` shows which it has opened.
- `unkillable.py` pages when a rank leaves processes behind that SIGKILL does not remove.

For the built-in scheduler, the agent also starts the ranks:

- `launcher.py` follows the scheduler's orders, and reports exit statuses.
- `process.py` is one launched rank, which can outlive the agent.
- `remembered.py` keeps the orders on disk, for a scheduler whose store was restored or wiped.
- `unwritable.py` pages, and so keeps work away, while the ranks' files cannot be written.
- `logs.py` sends a launched rank's output to `ftbus job logs`.
"""
