"""Sources find what is wrong with the node. The reporter tells the bus and the ranks.

- `reporter.py` is the part that all sources share. It defines `FaultSource` and `Finding`, and
  turns findings into conditions that name the jobs and ranks that are hit.
- `chips.py` is the source for the chips' error codes. It also publishes the chips' inventory.
- `chip_control.py` applies to that source what others publish about the node, such as maintenance.

To add a source, write a module with a class that implements `FaultSource` and calls the
reporter's `report` and `clear`. Then list it in `NodeAgent.make_sources`, in `daemon.py`.
docs/architecture.md has the steps for a new kind of event, and `tests/node/test_extending.py` has
a small example.
"""
