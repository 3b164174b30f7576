"""The broker: a deterministic state machine over a log, and the client sessions that feed it.

A published event passes through these files, in this order:

- `server.py` owns the socket and the clocks. Each turn of its loop reads frames and commits once.
- `core.py` is the broker with no I/O. It keeps a `session.py` for each client, and routes messages.
- `requests.py` checks a request, and turns it into one of the commands in `records.py`. `keys.py`
  does so for the requests about keys. `own_events.py` makes the events that the broker adds.
- `replica.py` holds records until the log has ordered them, and then commits them.
- `machine.py` applies each record to `state.py`: conditions, leases, cursors and keys.
- `store.py` syncs the new events and the changed state to SQLite. `history.py` manages the events
  there, packed by `blocks.py` and searched through `index.py`.
- `delivery.py` offers the stored events to the subscriptions and watches of `streams.py`. Only
  after that does the publisher get its receipt. `searches.py` spares it repeating a job's replays.

On a timer, `presence.py` reports silent agents and `retention.py` trims old events. Both only
propose records, as a client does. A single broker orders records itself; `cluster/` lets several
agree on the order through NATS JetStream.

`archive.py` keeps a summary of each incident after its events are trimmed, which `archiver.py`
works out from the log.

`backups.py` copies a store, `metrics.py` feeds Prometheus, and `memory.py` runs the state machine
alone, for simulations. Who may publish and read what is decided in `ftbus/access.py`.
"""
