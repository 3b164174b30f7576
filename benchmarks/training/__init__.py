"""The programs that ../recovery.py runs, as scripts, with the Python that has PyTorch.

`task.py` is the training job that all share. `plain.py` trains it with no recovery of its own, and
each `with_*.py` in one system's way. `prefork.py` starts the peers' processes from one import.
"""
