/* A client's one subscription on the bus, wide enough for all its FTB subscriptions.
 *
 * So its events come once each and in the log's order. Whenever those subscriptions or the
 * session change, the stream is opened again where it stopped.
 */
#pragma once

#include "msgpack.h"

/* With this many events waiting for its callbacks, a client leaves further ones on the bus. */
#define CALLS_AHEAD 1024

struct client;

struct stream {
    uint64_t id; /* 0 while it is not open */
    char log[256];
    uint64_t position; /* in that log, if there is one */
    size_t owed_bytes;
};

void stream_close(struct stream *stream, bool keep_position);

/* Packs what the broker is due from all streams. The bus's time is host_now plus the offset. */
void streams_speak(struct buffer *out, uint64_t *latest_id, double clock_offset);

/* Takes a message of the broker's that has a stream's id. */
void streams_hear(struct buffer *out, struct text type, struct value message);

/* The session is over, and with it all streams. */
void streams_end(void);
