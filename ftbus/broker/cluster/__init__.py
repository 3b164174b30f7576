"""Several active brokers over one replicated JetStream stream. docs/cluster.md is the manual.

entries ─► batch ─► stream ─► members (once, in order) ─► every broker's machine and store

The CLI imports `settings` for every broker, so that module must not need nats-py.
"""
