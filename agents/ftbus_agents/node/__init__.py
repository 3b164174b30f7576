"""The node agent: it reports the node's faults, serves its local programs, and carries out orders.

Start at `daemon.py`. It builds every part, gives each what it needs as constructor arguments, and
lists who is told of each kind of change. The parts do the agent's three jobs:

- `sources/` finds faults, and publishes them with the jobs and ranks that they hit.
- `remedies/` carries out the repair controller's orders, such as a reset.
- `ranks/` finds out which rank is on which chip, talks to running ranks, and launches ranks.

They stand on these modules:

- `bindings.py` is the table of ranks and their chips, from which a fault learns whom it hits.
  `holders.py` has the processes that the driver lists on each chip, which that table follows.
  `drains.py` tells an operator's drain of them.
- `busview.py` is what the agent reads from the bus. What it writes goes through the spool
  (`ftbus/client/spool.py`), which keeps events and the agent's notes on disk.
- `conditions.py` keeps the conditions that the agent holds open, and repairs the bus's copy.
- `reloads.py` tells the bus of a file that the agent has refused to reload.
- `socket.py` is the node socket, on which local programs connect. `localclient.py` is one of them.
  `relay.py` carries their sessions to the broker, and `shared.py` serves all the ranks of a job
  from one subscription.

`commands.py` is `ftbus agent`, with its `settings.py` and `metrics.py`. `inject.py` is
`ftbus inject`, with `inject_machine.py`. `machine.py` takes a simulated node through a reboot, and
`boot.py` reads the boot id. Everything runs in one event loop, so no state has a lock.
"""
