"""The broker: a deterministic state machine over a log, and the sessions that feed it.

frames ─► sessions ─► records ─► log ─► machine ─► store (synced) ─► receipts and deliveries
"""
