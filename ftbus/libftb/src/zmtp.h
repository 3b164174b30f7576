/* Acts as a ZeroMQ DEALER on a Unix socket: ZMTP 3.0 with the NULL mechanism. No call blocks.
 *
 * A function that returns a string returns the reason why the connection must end, or NULL.
 */
#pragma once

#include "msgpack.h"

struct zmtp {
    int socket;          /* -1 when closed */
    bool greeted, ready; /* the peer's greeting, and its READY command, have come */
    struct buffer in, out;
    size_t taken; /* bytes at the front of `in` that have been parsed */
};

const char *zmtp_open(struct zmtp *zmtp, struct text path);
const char *zmtp_read(struct zmtp *zmtp);
const char *zmtp_write(struct zmtp *zmtp);
void zmtp_close(struct zmtp *zmtp);

/* Unpacks the next whole frame, which stays valid until zmtp_read. It gives NIL if there is
 * none. */
const char *zmtp_next(struct zmtp *zmtp, struct value *messages);

/* Starts a frame of one message, whose other `fields` the caller packs before message_end. */
size_t message_begin(struct buffer *out, const char *type, size_t fields);
void message_end(struct buffer *out, size_t begun);
