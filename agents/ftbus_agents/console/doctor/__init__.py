"""`ftbus doctor`: checks a host and its way to the bus. It changes nothing.

- `commands.py` works out the host's settings as the daemons would, and prints the results.
- `checks.py` runs every check in order, and itself asks the broker and the node's agent.
- `host.py` has the checks that need no bus.
- `results.py` grades the facts that those two gather, and words the remedies. It has no I/O.
"""
