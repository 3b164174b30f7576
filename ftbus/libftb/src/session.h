/* The bus's protocol over one connection: messages and the time go in, messages come out.
 *
 * Those that return a string give the reason why the connection is over, or NULL.
 */
#pragma once

#include "libftb.h"
#include "msgpack.h"

struct session {
    bool introduced; /* we have said hello */
    bool answered;   /* by an agent, or by a broker whose own socket this is */
    bool to_agent;
    bool has_broker;
    FTB_hostip_t node;
    double clock_offset; /* the bus's time, less host_now */
    double ping_s, ping_due;
    int silent_pings;
    uint64_t latest_id;
    uint64_t batch_id; /* 0 unless this connection has carried the outbox's batch */
    char trouble[256];
};

void session_begin(struct session *session, double now);
const char *session_hear(struct session *session, struct value message, struct buffer *out,
                         double now);
void session_speak(struct session *session, struct buffer *out);
const char *session_keep_alive(struct session *session, struct buffer *out, double now);
void session_end(struct session *session, struct buffer *out);
