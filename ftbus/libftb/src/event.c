/* Packs and unpacks events. Whatever the bus has no field for travels in `payload.ftb`. */
#include "event.h"

#include "affected.h"
#include "base64.h"
#include "identity.h"
#include "summary.h"

/* Returns the payload up to its first NUL if that is printable, and else an empty text. */
static struct text text_in(const FTB_receive_event_t *event) {
    struct text text = FIELD(event->event_payload);
    bool readable = event->event_type == EVENT_NORMAL && text_is_readable(text, "\t\r\n");
    return readable ? text : text_of("");
}

/* Returns the id of the event that a response answers, which it writes into `id`. */
static struct text cause_of(const FTB_receive_event_t *event, event_id id) {
    FTB_event_handle_t answered;
    if (event->event_type != EVENT_RESPONSE)
        return text_of("");
    memcpy(&answered, event->event_payload, sizeof answered);
    return identity_id(&answered.location_id, id);
}

static void pack_unless_empty(struct buffer *out, const char *key, struct text text) {
    if (text.size)
        pack_text_field(out, key, text);
}

static void pack_payload(struct buffer *out, const FTB_receive_event_t *event, struct text text) {
    size_t used = sizeof event->event_payload;
    while (used && !event->event_payload[used - 1])
        used--;
    /* Bytes after a NUL may be garbage or may be data. Only the subscriber can tell. */
    char digits[BASE64_SIZE(FTB_MAX_PAYLOAD_DATA)];
    struct text data = base64_encode(digits, event->event_payload, used > text.size ? used : 0);
    struct text job = FIELD(event->client_jobid), severity = FIELD(event->severity);
    bool respelt = !text_is(severity, SEVERITY_NAMES[severity_named(severity)]);
    bool response = event->event_type == EVENT_RESPONSE;

    pack_map(out, 1u + !!text.size);
    pack_unless_empty(out, "text", text);
    pack_key(out, "ftb");
    pack_map(out, 3u + !!job.size + respelt + response + !!data.size);
    pack_uint_field(out, "pid", (uint64_t)event->incoming_src.pid);
    pack_text_field(out, "started", FIELD(event->incoming_src.pid_starttime));
    pack_uint_field(out, "seqnum", event->seqnum);
    pack_unless_empty(out, "jobid", job);
    if (respelt)
        pack_text_field(out, "severity", severity);
    if (response)
        pack_uint_field(out, "type", EVENT_RESPONSE);
    pack_unless_empty(out, "data", data);
}

void event_pack(struct buffer *out, const FTB_receive_event_t *event, double unix_time) {
    char string[FTB_MAX_PAYLOAD_DATA + 1];
    event_id id, answered;
    struct text text = text_in(event), cause = cause_of(event, answered);
    SET_FIELD(string, text);
    struct affected affected = affected_parse(string);
    struct text job = affected.job.size ? affected.job : FIELD(event->client_jobid);
    struct text client = FIELD(event->client_name);
    enum severity severity = severity_named(FIELD(event->severity));

    pack_map(out, 6u + !!client.size + !!job.size + !!cause.size + !!affected.rank_count);
    pack_text_field(out, "id", identity_id(&event->incoming_src, id));
    pack_float_field(out, "time", unix_time);
    pack_text_field(out, "space", FIELD(event->event_space));
    pack_text_field(out, "name", FIELD(event->event_name));
    pack_text_field(out, "severity", text_of(SEVERITY_NAMES[severity]));
    pack_unless_empty(out, "client", client);
    pack_unless_empty(out, "job", job);
    pack_unless_empty(out, "cause", cause);
    if (affected.rank_count) {
        pack_key(out, "ranks");
        affected_pack_ranks(out, &affected);
    }
    pack_key(out, "payload");
    pack_payload(out, event, text);
}

/* Restores the payload and fields of an event that a C program published. */
static void unpack_from_libftb(struct value payload, FTB_receive_event_t *event) {
    struct value ftb = value_at(payload, "ftb");
    struct text text = value_text_at(payload, "text"), severity = value_text_at(ftb, "severity");
    size_t room = sizeof event->event_payload;
    event->seqnum = (uint16_t)value_at(ftb, "seqnum").count;
    SET_FIELD(event->client_jobid, value_text_at(ftb, "jobid"));
    if (text_same(severity, FIELD(event->severity)))
        SET_FIELD(event->severity, severity);
    if (value_at(ftb, "type").count == EVENT_RESPONSE)
        event->event_type = EVENT_RESPONSE;
    memcpy(event->event_payload, text.data, text.size < room ? text.size : room);
    base64_decode(event->event_payload, room, value_text_at(ftb, "data"));
}

void event_unpack(struct value fields, FTB_receive_event_t *event) {
    struct value payload = value_at(fields, "payload"), ftb = value_at(payload, "ftb");
    pid_t pid = (pid_t)value_at(ftb, "pid").count;
    memset(event, 0, sizeof *event);
    SET_FIELD(event->event_space, value_text_at(fields, "space"));
    SET_FIELD(event->event_name, value_text_at(fields, "name"));
    SET_FIELD(event->severity, value_text_at(fields, "severity"));
    SET_FIELD(event->client_name, value_text_at(fields, "client"));
    SET_FIELD(event->incoming_src.hostname, value_text_at(fields, "node"));
    identity_restore(&event->incoming_src, value_text_at(fields, "id"), pid,
                     value_text_at(ftb, "started"));
    event->event_type = EVENT_NORMAL;
    if (pid) {
        unpack_from_libftb(payload, event);
    } else {
        event->seqnum = (uint16_t)value_at(fields, "seq").count;
        SET_FIELD(event->client_jobid, value_text_at(fields, "job"));
        summarize(fields, event->event_payload);
    }
}
