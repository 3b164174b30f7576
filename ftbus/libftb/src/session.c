#include "session.h"

#include <inttypes.h>
#include <stdio.h>

#include "host.h"
#include "outbox.h"
#include "stream.h"
#include "zmtp.h"

#define PROTOCOL 1
#define FIRST_PING_S 5.0
#define LEAST_PING_S 0.01
#define MOST_PING_S 3600.0
#define MOST_SILENT_PINGS 3

void session_begin(struct session *session, double now) {
    *session = (struct session){.ping_s = FIRST_PING_S, .ping_due = now + FIRST_PING_S};
}

static void say(struct buffer *out, const char *type) {
    message_end(out, message_begin(out, type, 0));
}

static void say_hello(struct buffer *out) {
    char instance[32];
    snprintf(instance, sizeof instance, "%x-%016" PRIx64, getpid(), host_random());
    size_t message = message_begin(out, "hello", 3);
    pack_count_field(out, "protocol", PROTOCOL);
    pack_text_field(out, "client", text_of("libftb"));
    pack_text_field(out, "instance", text_of(instance));
    message_end(out, message);
}

static void hear_answer(struct session *session, struct value answer, double now) {
    double ping_s = value_at(answer, "ping").real;
    if (!session->answered && ping_s >= LEAST_PING_S && ping_s <= MOST_PING_S) {
        session->ping_s = ping_s;
        session->ping_due = now + ping_s;
    }
    session->answered = true;
}

static const char *give_reason(struct session *session, struct value message) {
    SET_FIELD(session->trouble, value_text_at(message, "reason"));
    return session->trouble;
}

static const char *hear_outcome(struct session *session, struct value message) {
    if (value_at(message, "code").kind != NIL)
        return give_reason(session, message); /* such as a full disk: worth another try */
    outbox_settle(value_at(message, session->to_agent ? "refused" : "receipts"));
    session->batch_id = 0;
    return NULL;
}

const char *session_hear(struct session *session, struct value message, struct buffer *out,
                         double now) {
    struct text type = value_text_at(message, "t");
    uint64_t id = value_at(message, "id").count;
    session->silent_pings = 0;
    bool replies = id == session->batch_id && (text_is(type, "reply") || text_is(type, "error"));
    if (session->batch_id && (replies || text_is(type, "receipts")))
        return hear_outcome(session, message);
    if (id) {
        streams_hear(out, type, message);
    } else if (text_is(type, "node")) {
        hear_answer(session, message, now);
        session->to_agent = true;
        SET_FIELD(session->node, value_text_at(message, "node"));
    } else if (text_is(type, "welcome")) {
        hear_answer(session, message, now);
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
        return give_reason(session, message);
    }
    return NULL;
}

void session_speak(struct session *session, struct buffer *out) {
    if (!session->introduced)
        say_hello(out);
    session->introduced = true;
    if (session->has_broker)
        streams_speak(out, &session->latest_id, session->clock_offset);
    if (session->answered && !session->batch_id && outbox_count()) {
        session->batch_id = ++session->latest_id;
        outbox_send(out, session->batch_id, session->to_agent);
    }
}

/* Pings are counted, not seconds, so that a host that was suspended does not blame the agent. */
const char *session_keep_alive(struct session *session, struct buffer *out, double now) {
    if (now < session->ping_due)
        return NULL;
    session->ping_due = now + session->ping_s;
    if (session->answered)
        say(out, "ping");
    return ++session->silent_pings > MOST_SILENT_PINGS ? "no answer" : NULL;
}

void session_end(struct session *session, struct buffer *out) {
    if (session->introduced)
        say(out, "bye");
    streams_end();
    *session = (struct session){0};
}
