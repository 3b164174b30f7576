"""This package lets several brokers serve one bus. docs/cluster.md is its manual.

The brokers are a replicated state machine. They share one log, which is a NATS JetStream stream. A
broker never applies its own entries directly: it appends them to the stream, and every broker
applies the stream in order to its own store. So all reach the same state.

server.py        starts a broker, and a new term after each interruption; begin reading here
term.py          one term of service: catch up, join, then append and apply batches in a loop
batches.py       packs a broker's entries into the stream's messages, and reads them back
members.py       decides which batches are applied, and which brokers have failed
stream.py        appends to the stream, and reads it in order with no gap
clock.py         keeps a host with a wrong clock from putting its time in the log
housekeeping.py  takes snapshots now and then, and logs the risks that safety.py finds
snapshots.py     keeps copies of the store in NATS, so that the stream can be trimmed
jetstream.py     makes requests to JetStream; replies.py has the types of its answers
connection.py    connects to one NATS server at a time, and defines the two kinds of failure
settings.py      checks the --jetstream flags

The CLI imports `settings` for every broker, so that module must not need nats-py.
"""
