/* Keeps one subscription on the bus for each client, wide enough for all its FTB subscriptions.
 *
 * The client's events therefore come once each, and in the log's order. Whenever its subscriptions
 * or the session change, the stream is opened again where it stopped.
 */
#pragma once

#include "client.h"
#include "msgpack.h"

/* Cancels the client's stream. Call it whenever the client's subscriptions have changed. If any are
 * left, streams_send opens a new stream for them where this one stopped. */
void stream_close(struct client *client);

/* Packs the cancellations, subscriptions and credit that are due, for all clients. The bus's
 * time is host_now plus the offset. */
void streams_send(struct buffer *out, uint64_t *latest_id, double clock_offset);

/* Takes a message of the broker's that has a stream's id. */
void streams_receive(struct buffer *out, struct text type, struct value message);

/* Marks all streams as closed, because their session is over. They keep their positions. */
void streams_end(void);
