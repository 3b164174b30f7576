"""What recovery needs of a back end: to interrupt a rank, to clean up, and to reconnect.

- `device.py` has those operations, and is itself the device of a job that does not recover.
- `gloo.py` and `hccl.py` implement them.
- `waits.py` and `sockets.py` are how a thread is freed from gloo and from a store.
"""
