"""Sources find what is wrong with the node. The reporter tells the bus and the ranks.

- `reporter.py` is the part that all sources share. It defines `FaultSource` and `Finding`, and
  turns findings into conditions that name the jobs and ranks that are hit.
- `chips.py` is the source for the chips' error codes. It also publishes the chips' inventory.
- `chip_control.py` applies to that source what others publish about the node, such as maintenance.
- `host.py` is the source for the rest of the node. It runs the sources and rules of the package
  `host/`, and `site_events.py` feeds it from the bus. `node_faults.py` publishes its faults,
  `releases.py` closes them on a person's word, and `kills.py` tells a job of an OOM kill.

A new source usually belongs in the package `host/`. docs/architecture.md has the steps.
"""
