"""Finds file systems that are full, read-only or hung.

`table.py` picks the mounts that matter. Any call on a hung mount may block for good, so only the
child process of `probe.py` ever touches one. `source.py` starts it, and judges what it answers.
`rules.toml` grades the codes, but for filesystem/read-only, which `kernel/rules.toml` grades.
"""
