/* Speaks the bus's protocol on one connection, with no I/O of its own.
 *
 * Messages and the time come in as arguments, and messages to send are packed into `out`. A
 * function that returns a string returns the reason why the connection must end, or NULL.
 */
#pragma once

#include "libftb.h"
#include "msgpack.h"

/* What is known about the other end of one connection, and the requests made on it. */
struct session {
    bool sent_hello;
    bool answered; /* by an agent, or by a broker whose own socket this is */
    bool to_agent;
    bool has_broker;
    FTB_hostip_t node;
    double clock_offset; /* the bus's time, less host_now */
    double ping_s, ping_due;
    int silent_pings;
    uint64_t latest_id; /* of requests and streams */
    uint64_t batch_id;  /* 0 unless this connection has carried the outbox's batch */
    char error[256];    /* holds a reason that the other end gave */
};

void session_begin(struct session *session, double now);
const char *session_receive(struct session *session, struct value message, struct buffer *out,
                            double now);
void session_send(struct session *session, struct buffer *out);
const char *session_keep_alive(struct session *session, struct buffer *out, double now);
void session_end(struct session *session, struct buffer *out);
