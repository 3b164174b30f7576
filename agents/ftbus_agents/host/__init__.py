"""Watches the rest of a node: its kernel log, sysfs, mounts, BMC, links, and a site's own checks.

A *source* reads one of these, and returns *symptoms*. *Rules* say which symptoms are faults, how
bad they are, and how they close. Nothing here knows the bus: `node/sources/host.py` publishes.

- `source.py` is the interface of a source. Start there. `registry.py` lists the sources.
- `rules.py` defines a rule. The built-in ones are data, in a TOML file beside each source.
- `engine.py` turns symptoms into faults, and `pacing.py` limits what is published. Both are pure.
- `file.py` reads the health file, with `site_rules.py`, `remedies.py`, `values.py` and `places.py`.
- `thread.py` runs a source, and `local.py` answers its questions. `programs.py` runs outside
  programs for it, and `patterns.py` with `searcher.py` tries the rules' regular expressions.
- `commands.py` is `ftbus health`. For it, `trial.py` runs the sources once, and `scan.py` replays a
  saved file.

The built-in sources are the subpackages. A site adds its own with `checks.py` and `events.py`.
"""
