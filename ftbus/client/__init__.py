"""The SDK: how a Python program publishes, subscribes, watches and holds leases.

`bus.py` is the entry point. `blocking.py` wraps it for programs without asyncio, and
`declared.py` for those that declare their events as in FTB. Below it are three layers:

- The features. `publisher.py` sends events until each has its receipt, numbering them in
  `outbox.py` and queueing in `backlog.py` those that nobody waits for. `spool.py` does the same
  for an agent, on disk. `subscription.py` and `watch.py` read, as does `packed.py`, a watch for a
  whole fleet; they share `stream.py`. `lease.py` takes and renews a lease.
- `connection.py` routes the broker's messages to the features, and tells them when a session
  starts or ends, so that each can resume its own work.
- `link.py` keeps one socket open: it connects, says hello, pings, and tries the next address.
"""
