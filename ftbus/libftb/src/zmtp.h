/* A ZeroMQ DEALER on a Unix socket: ZMTP 3.0 with the NULL mechanism. No call blocks.
 *
 * Those that return a string give the reason why the connection is over, or NULL.
 */
#pragma once

#include "msgpack.h"

struct zmtp {
    int socket; /* -1 when closed */
    bool greeted, ready;
    struct buffer in, out;
    size_t taken; /* from the front of `in` */
};

const char *zmtp_open(struct zmtp *zmtp, struct text path);
const char *zmtp_read(struct zmtp *zmtp);
const char *zmtp_write(struct zmtp *zmtp);
void zmtp_close(struct zmtp *zmtp);

/* The next whole frame that has been read, valid until zmtp_read. NIL if there is none. */
const char *zmtp_next(struct zmtp *zmtp, struct value *messages);

/* Starts a frame of one message, whose other `fields` the caller packs before message_end. */
size_t message_begin(struct buffer *out, const char *type, size_t fields);
void message_end(struct buffer *out, size_t begun);
