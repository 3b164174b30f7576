"""Remedies are what the agent does to mend its node, when the repair controller orders it.

All remedies share two modules:

- `executor.py` defines `RemedyHandler`. It takes orders from the bus one at a time, records each
  on disk before anything is done, and publishes its result.
- `record.py` is that record, which makes an order happen at most once. It does no I/O.

The hot reset of a group of chips:

- `reset.py` calls the driver, and turns its outcome into the result.
- `reset_checks.py` decides whether a reset is still safe and needed. It does no I/O, so the
  backtest and the simulations run it too.

The reboot, the power cycle and the burn-in of the whole node:

- `repair.py` carries out their orders, and `repair_checks.py` has their checks, with no I/O.
- `burn_in.py` runs the site's commands, each under `subreaper.py`.
- `abilities.py` says in the inventory which remedies this node has, and which boot it is in.

To add a remedy, write a module with a class that implements `RemedyHandler`. Then list it in
`NodeAgent.make_remedies`, in `daemon.py`. `tests/node/test_extending.py` has a small example.
"""
