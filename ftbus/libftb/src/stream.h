/* A client's one subscription on the bus, wide enough for all its FTB subscriptions.
 *
 * So its events come once each and in the log's order. Whenever those subscriptions or the
 * session change, the stream is opened again where it stopped.
 */
#pragma once

#include "client.h"
#include "msgpack.h"

/* With this many events waiting for its callbacks, a client leaves further ones on the bus. */
#define CALLS_AHEAD 1024

/* Cancels the client's stream. Call it whenever the client's subscriptions have changed. If any are
 * left, streams_speak opens a new stream for them where this one stopped. */
void stream_close(struct client *client);

/* Packs what the broker is due from all streams. The bus's time is host_now plus the offset. */
void streams_speak(struct buffer *out, uint64_t *latest_id, double clock_offset);

/* Takes a message of the broker's that has a stream's id. */
void streams_hear(struct buffer *out, struct text type, struct value message);

/* The session is over, and with it all streams. */
void streams_end(void);
