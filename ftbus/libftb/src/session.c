/* Implements the greeting, the pings, and the dispatch to the outbox and the streams. */
#include "session.h"

#include <inttypes.h>
#include <stdio.h>

#include "host.h"
#include "outbox.h"
#include "stream.h"
#include "zmtp.h"

#define PROTOCOL 1
#define FIRST_PING_S 5.0
#define MIN_PING_S 0.01
#define MAX_PING_S 3600.0
#define MAX_SILENT_PINGS 3

void session_begin(struct session *session, double now) {
    *session = (struct session){.ping_s = FIRST_PING_S, .ping_due = now + FIRST_PING_S};
}

static void send_empty(struct buffer *out, const char *type) {
    message_end(out, message_begin(out, type, 0));
}

static void send_hello(struct buffer *out) {
    char instance[32];
    snprintf(instance, sizeof instance, "%x-%016" PRIx64, getpid(), host_random());
    size_t message = message_begin(out, "hello", 3);
    pack_uint_field(out, "protocol", PROTOCOL);
    pack_text_field(out, "client", text_of("libftb"));
    pack_text_field(out, "instance", text_of(instance));
    message_end(out, message);
}

/* Takes an agent's `node` or a broker's `welcome`. The first of them sets the ping interval. */
static void on_greeting(struct session *session, struct value answer, double now) {
    double ping_s = value_at(answer, "ping").real;
    if (!session->answered && ping_s >= MIN_PING_S && ping_s <= MAX_PING_S) {
        session->ping_s = ping_s;
        session->ping_due = now + ping_s;
    }
    session->answered = true;
}

static const char *keep_reason(struct session *session, struct value message) {
    SET_FIELD(session->error, value_text_at(message, "reason"));
    return session->error;
}

static const char *on_batch_reply(struct session *session, struct value message) {
    if (value_at(message, "code").kind != NIL)
        return keep_reason(session, message); /* such as a full disk: worth another try */
    outbox_acknowledge(value_at(message, session->to_agent ? "refused" : "receipts"));
    session->batch_id = 0;
    return NULL;
}

const char *session_receive(struct session *session, struct value message, struct buffer *out,
                            double now) {
    struct text type = value_text_at(message, "t");
    uint64_t id = value_at(message, "id").count;
    session->silent_pings = 0;
    bool replies = id == session->batch_id && (text_is(type, "reply") || text_is(type, "error"));
    if (session->batch_id && (replies || text_is(type, "receipts")))
        return on_batch_reply(session, message);
    if (id) {
        streams_receive(out, type, message);
    } else if (text_is(type, "node")) {
        on_greeting(session, message, now);
        session->to_agent = true;
        SET_FIELD(session->node, value_text_at(message, "node"));
    } else if (text_is(type, "welcome")) {
        on_greeting(session, message, now);
        streams_end();
        session->has_broker = true;
        session->clock_offset = value_at(message, "time").real - now;
    } else if (text_is(type, "away")) {
        streams_end();
        session->has_broker = false;
    } else if (text_is(type, "pong")) {
        session->clock_offset = value_at(message, "time").real - now;
    } else if (text_is(type, "stranger")) {
        return "it has dropped this session";
    } else if (text_is(type, "refused")) {
        return keep_reason(session, message);
    }
    return NULL;
}

void session_send(struct session *session, struct buffer *out) {
    if (!session->sent_hello)
        send_hello(out);
    session->sent_hello = true;
    if (session->has_broker)
        streams_send(out, &session->latest_id, session->clock_offset);
    if (session->answered && !session->batch_id && outbox_count()) {
        session->batch_id = ++session->latest_id;
        outbox_send(out, session->batch_id, session->to_agent);
    }
}

/* Counts unanswered pings and not seconds, so that a suspended host does not blame the agent. */
const char *session_keep_alive(struct session *session, struct buffer *out, double now) {
    if (now < session->ping_due)
        return NULL;
    session->ping_due = now + session->ping_s;
    if (session->answered)
        send_empty(out, "ping");
    return ++session->silent_pings > MAX_SILENT_PINGS ? "no answer" : NULL;
}

void session_end(struct session *session, struct buffer *out) {
    if (session->sent_hello)
        send_empty(out, "bye");
    streams_end();
    *session = (struct session){0};
}
