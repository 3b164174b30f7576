"""The decisions that every back end shares, with no I/O and no clock.

`SchedulerPlanner.decide`, in `planner.py`, compares the bus with a cluster manager's view of its
nodes and jobs (`cluster.py`). It returns events to publish, and actions for the back end. An action
is returned only once its intent is on the bus, so a scheduler that is killed forgets nothing.

- `scope.py` finds the nodes and jobs that have changed, which are all that a pass looks at.
- `holds.py` keeps new work off unavailable chips.
- `drains.py` finds the chips and nodes that are to be emptied, and says when they are.
- `reboots.py` holds a node from its reboot until its agent has reported again.
- `reasons.py` finds why a job's attempt cannot stay where it is, and `moves.py` moves it, once.
- `recoveries.py` holds back the move of a job that recovers by itself.
- `swaps.py` has such a job leave chips that are drained, by moving ranks to its standbys.
- `history.py` remembers the events about recent attempts that are not conditions.
- `allocations.py` tells the agents which job is on which chip.
- `warnings.py` reports agents and nodes whose names do not match, and an unreadable manager.
- `silence.py` says which running jobs have a node that is silent.
- `reconcile.py` is what all of them are given to work with.
"""
