/* Opens and cancels the clients' streams, grants credit, and hands events to client.c. */
#include "stream.h"

#include <stdlib.h>

#include "event.h"
#include "filter.h"
#include "host.h"
#include "zmtp.h"

#define CREDIT_BYTES (64 * 1024)

static struct buffer cancellations; /* yet to be sent */

static void cancel(struct buffer *out, uint64_t id) {
    size_t message = message_begin(out, "cancel", 1);
    pack_uint_field(out, "stream", id);
    message_end(out, message);
}

void stream_close(struct client *client) {
    if (client->stream.id)
        cancel(&cancellations, client->stream.id);
    client->stream.id = 0;
    if (!client->subscriptions)
        client->stream.log[0] = '\0';
}

void streams_end(void) {
    for (struct client *client = clients; client; client = client->next)
        client->stream.id = 0;
    buffer_free(&cancellations);
}

static void pack_filter(struct buffer *out, const struct client *client) {
    struct buffer filters = {0}, merged = {0};
    for (const struct subscription *each = client->subscriptions; each; each = each->next)
        buffer_add(&filters, &(const FTB_event_t *){&each->filter}, sizeof(FTB_event_t *));
    filter_write_union(&merged, (void *)filters.data, filters.size / sizeof(FTB_event_t *));
    pack_text_field(out, "filter", (struct text){(char *)merged.data, merged.size});
    out->failed |= filters.failed || merged.failed;
    buffer_free(&filters);
    buffer_free(&merged);
}

static void open_stream(struct buffer *out, struct client *client, uint64_t id, double offset) {
    struct stream *stream = &client->stream;
    /* The offset is always a little low, so a subscription may begin early but never late. */
    for (struct subscription *each = client->subscriptions; each; each = each->next)
        if (!each->begun)
            each->since = each->made + offset;
    stream->id = id;
    stream->owed_credit = 0;
    size_t message = message_begin(out, "subscribe", stream->log[0] ? 4 : 3);
    pack_uint_field(out, "id", id);
    pack_filter(out, client);
    if (stream->log[0]) {
        pack_text_field(out, "log", FIELD(stream->log));
        pack_uint_field(out, "after", stream->position);
    } else {
        pack_float_field(out, "since", client->subscriptions->since);
    }
    message_end(out, message);
}

static void grant_credit(struct buffer *out, struct stream *stream) {
    size_t message = message_begin(out, "credit", 2);
    pack_uint_field(out, "id", stream->id);
    pack_uint_field(out, "bytes", stream->owed_credit);
    message_end(out, message);
    stream->owed_credit = 0;
}

void streams_send(struct buffer *out, uint64_t *latest_id, double clock_offset) {
    buffer_add(out, cancellations.data, cancellations.size);
    out->failed |= cancellations.failed;
    buffer_free(&cancellations);
    for (struct client *client = clients; client; client = client->next) {
        struct stream *stream = &client->stream;
        if (!stream->id && client->subscriptions)
            open_stream(out, client, ++*latest_id, clock_offset);
        if (stream->id && stream->owed_credit >= CREDIT_BYTES &&
            client->callback_queue.count < MAX_QUEUED_CALLBACKS)
            grant_credit(out, stream);
    }
}

/* Takes the broker's confirmation, which fixes where each new subscription begins. */
static void on_subscribed(struct client *client, struct value subscribed) {
    struct text log = value_text_at(subscribed, "log");
    bool same_log = text_is(log, client->stream.log);
    SET_FIELD(client->stream.log, log);
    for (struct subscription *each = client->subscriptions; each; each = each->next) {
        if (!each->begun && each->awaited) {
            each->after = value_at(subscribed, "head").count;
            each->since = 0;
        } else if (!same_log) {
            each->after = 0;
        }
        each->begun = true;
    }
}

static void on_events(struct client *client, struct value events) {
    for (struct value body; value_next(&events, &body);) {
        struct value fields = unpack(body.data, body.size);
        struct delivery *delivery = malloc(sizeof *delivery);
        client->stream.owed_credit += body.size;
        if (!delivery) {
            WARN_ONCE("out of memory; dropping events");
            continue;
        }
        event_unpack(fields, &delivery->event);
        enum severity severity = severity_named(FIELD(delivery->event.severity));
        delivery->entry.severity = severity < SEVERITIES ? severity : FATAL;
        delivery->seq = value_at(fields, "seq").count;
        delivery->stored = value_at(fields, "stored").real;
        client_deliver(client, delivery);
    }
}

void streams_receive(struct buffer *out, struct text type, struct value message) {
    uint64_t id = value_at(message, "id").count;
    struct text reason = value_text_at(message, "reason");
    struct client *client = clients;
    while (client && client->stream.id != id)
        client = client->next;
    if (!client) {
        /* Asked for in an earlier session, and passed on by the agent in this one. */
        if (text_is(type, "subscribed"))
            cancel(out, id);
        return;
    }
    if (text_is(type, "subscribed")) {
        on_subscribed(client, message);
    } else if (text_is(type, "events")) {
        on_events(client, value_at(message, "events"));
    } else if (text_is(type, "gap")) {
        warn("'%s' has missed events: %.*s", client->prototype.client_name, (int)reason.size,
             reason.data);
    } else {
        if (text_is(type, "error"))
            WARN_ONCE("the bus refused a subscription: %.*s", (int)reason.size, reason.data);
        return;
    }
    client->stream.position = value_at(message, "seq").count;
}
