"""Watches network ports, PCIe links and memory controllers through /sys.

`ports.py` and `devices.py` read the files, by way of `files.py`. `judge.py` compares each reading
with the earlier ones, and does no I/O. `source.py` is the source. `rules.toml` grades its codes,
but for the errors that the kernel also logs, which `kernel/rules.toml` grades.
"""
