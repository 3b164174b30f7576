"""Runs the benchmarks that are named, or all: each module here that has a `run`."""

import sys
from importlib import import_module
from pathlib import Path

available = [
    path.stem
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if "\ndef run(" in path.read_text()
]
if unknown := set(sys.argv[1:]) - set(available):
    sys.exit(f"no benchmark named {min(unknown)}; there are {', '.join(available)}")
for name in sys.argv[1:] or available:
    import_module(f"benchmarks.{name}").run()
