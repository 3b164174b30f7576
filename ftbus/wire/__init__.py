"""What goes over a socket, and the sockets themselves, as docs/reference/protocol.md specifies.

The formats, from the outside in:

- `zmtp.py` is ZeroMQ's own framing, for the sockets that do without libzmq.
- `frames.py` packs a list of messages into one ZeroMQ frame, and unpacks it.
- `messages.py` defines each message as a struct.
- `events.py` encodes and checks the events that messages carry, and `payloads.py` their payloads.

The sockets:

- `router.py` is the listening side, for brokers and agents. `unix.py` serves its Unix sockets, and
  `tcp.py` its TCP addresses, with libzmq. `peers.py` limits the connections of both together.
- `transport.py` is the interface of a client's side. `curve.py` implements it with libzmq for
  encrypted TCP, and `plain.py` without libzmq for everything else.
- `reader.py` drives libzmq's sockets from asyncio, and `writer.py` writes to the others.
- `addresses.py` says where to connect, and `credentials.py` with which key.
"""
