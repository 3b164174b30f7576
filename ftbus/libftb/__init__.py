"""libftb, the C library that replaces the Fault Tolerance Backplane's, and its installer.

`install.py` compiles `src/` on the user's machine. `include/libftb.h` is the public interface, and
`src/exports.map` hides every other symbol. Each C module is described in its header, and uses only
modules that are after it in its own row, or in a later row:

    api, process                   FTB's nine functions; first use, fork and exit
    callbacks, link                the threads: one for each client's callbacks, one for the socket
    session, stream, outbox        the bus's protocol: greeting, events in, events out
    client, schema, filter         what the program has connected, declared and subscribed to
    event, affected, summary       conversion between FTB's events and the bus's
    identity, backlog, names       event ids, queues, and FTB's rules for names
    host, zmtp, msgpack, base64    the lock and threads; the wire formats
    buffer, text                   bytes and strings

FTB_Publish packs an event into the outbox and wakes the link's thread, whose session sends it. An
event from the bus goes from the link through the session to a client's stream. It then waits in one
of the client's queues, for FTB_Poll_event or for the callback thread.
"""
