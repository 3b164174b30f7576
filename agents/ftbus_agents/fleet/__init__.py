"""The read model: what the open conditions on the bus say about nodes and jobs.

Controllers, the agent and the console all read the bus through this package, so they cannot
disagree. Nothing here publishes, and only `reading.py` does I/O.

- `conditions.py` reads one condition, and keeps packed the kinds that every node has.
- `state.py` holds the open conditions. `Fleet.apply` takes in one change, at a cost that does not
  grow with the fleet.
- `indexes.py` keeps values that are derived from the conditions, and works out again only what a
  change has touched.
- `availability.py` answers "may this chip take work, and why not".
- `holds.py` picks out the operators' holds, and gives each hold and pause its id.
- `silences.py` says which faults an operator has silenced, and what is left of them.
- `outages.py` spares the nodes whose fault has a cause outside them, such as a file server.
- `closing.py` says how a fault of a node closes, and with which command.
- `repeats.py` reads the record of a node that keeps failing.
- `blame.py` answers "is this fault the job's own doing".
- `resets.py` has the checks before a reset that both the controller and the node make.
- `repairs.py` says where a node's reboot or burn-in stands, and whether a burn-in is due.
- `names.py` has the names of the conditions that controllers must recognise as their own.
- `selector.py` parses `--only`, and the nodes that an operator's command names.
- `reading.py` reads the bus once, for commands.
- `garbage.py` keeps the garbage collector from walking a large fleet again and again.
"""
