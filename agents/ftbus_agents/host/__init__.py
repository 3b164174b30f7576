"""Watches the rest of a node: its kernel log, sysfs, mounts, BMC, links, and a site's own checks.

A *source* reads one of these, and returns *symptoms*. *Rules* say which symptoms are faults, how
bad they are, and how they close. Nothing here knows the bus: `node/sources/host.py` publishes.

- `source.py` is the interface of a source. Start there. `registry.py` lists the sources.
- `rules.py` defines a rule. The built-in ones are data, in a TOML file beside each source.
- `values.py` has the types of the health file's values, and `programs.py` runs outside programs.
"""
