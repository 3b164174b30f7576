/* Fuzz targets for libftb's parsers. FUZZ_TARGET names the one to run.
 *
 * Each aborts if a rule is broken, and describes what it has parsed, for targets.py to judge.
 * With LIBFUZZER, libFuzzer calls it. Otherwise `main` reads inputs from standard input, each after
 * its size in four bytes, and writes each description in the same way.
 */
#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "event.h"
#include "filter.h"
#include "identity.h"
#include "session.h"
#include "zmtp.h"

#define MAX_DEPTH 32
#define ASSERT_TERMINATED(field) assert(memchr(field, 0, sizeof(field)))

/* Copies into a block of exactly that size, so that the sanitizer sees any read past its end. */
static uint8_t *exact_copy(const void *data, size_t size) {
    uint8_t *copy = malloc(size);
    return size ? memcpy(copy, data, size) : copy;
}

static void describe(struct buffer *out, struct value value, int depth) {
    char text[64];
    if (value.kind == REAL)
        snprintf(text, sizeof text, "r%.17g;", value.real != value.real ? 0 : value.real);
    else if (value.kind == NEGATIVE)
        snprintf(text, sizeof text, "i%" PRId64 ";", (int64_t)value.count);
    else
        snprintf(text, sizeof text, "%c%" PRIu64 ";", "nbi??sxam"[value.kind],
                 value.kind == TEXT || value.kind == BYTES ? value.size : value.count);
    buffer_add_text(out, text);
    if (value.kind == TEXT || value.kind == BYTES)
        buffer_add(out, value.data, value.size);
    for (struct value item; depth < MAX_DEPTH && value_next(&value, &item);)
        describe(out, item, depth + 1);
    buffer_add_text(out, ".");
}

static void unpack_as_event(struct value fields) {
    FTB_receive_event_t event;
    event_unpack(fields, &event);
    ASSERT_TERMINATED(event.event_space);
    ASSERT_TERMINATED(event.event_name);
    ASSERT_TERMINATED(event.severity);
    ASSERT_TERMINATED(event.client_jobid);
    ASSERT_TERMINATED(event.client_name);
    ASSERT_TERMINATED(event.incoming_src.hostname);
    ASSERT_TERMINATED(event.incoming_src.pid_starttime);
}

static void fuzz_msgpack(const uint8_t *data, size_t size, struct buffer *out) {
    describe(out, unpack(data, size), 0);
    unpack_as_event(unpack(data, size));
}

/* Reads the bytes as the link does, `step` at a time, and describes each frame and the end. */
static void read_stream(const uint8_t *data, size_t size, size_t step, struct buffer *out) {
    struct zmtp zmtp = {.socket = -1};
    struct session session;
    const char *error = NULL;
    session_begin(&session, 0);
    for (size_t end = 0, start = 0; end < size && !error; start += zmtp.taken) {
        end = size - end < step ? size : end + step;
        free(zmtp.in.data);
        zmtp.in = (struct buffer){.data = exact_copy(data + start, end - start)};
        zmtp.in.size = end - start;
        zmtp.taken = 0;
        struct value messages, message;
        while (!(error = zmtp_next(&zmtp, &messages)) && messages.kind != NIL) {
            describe(out, messages, 0);
            while (value_next(&messages, &message))
                session_receive(&session, message, &zmtp.out, 0);
        }
        assert(zmtp.taken <= zmtp.in.size);
    }
    buffer_add_text(out, error ? "!" : "?");
    session_end(&session, &zmtp.out);
    zmtp_close(&zmtp);
}

static void fuzz_zmtp(const uint8_t *data, size_t size, struct buffer *out) {
    struct buffer in_pieces = {0};
    read_stream(data, size, size, out);
    read_stream(data, size, 1 + size % 7, &in_pieces);
    assert(in_pieces.size == out->size && !memcmp(in_pieces.data, out->data, out->size));
    buffer_free(&in_pieces);
}

/* Describes the filter that the bus would be sent, or "!" if the string is refused. */
static void fuzz_filter(const uint8_t *data, size_t size, struct buffer *out) {
    char *string = strndup((const char *)data, size);
    FTB_event_t filter;
    if (filter_parse(string, &filter)) {
        buffer_add_text(out, "!");
    } else {
        filter_matches(&filter, &(FTB_receive_event_t){.event_space = "a.b", .severity = "info"});
        filter_write_union(out, (const FTB_event_t *[]){&filter, &filter}, 2);
    }
    free(string);
}

/* Publishes the bytes as a payload, which is parsed for a job and ranks, and gets them back. */
static void fuzz_payload(const uint8_t *data, size_t size, struct buffer *out) {
    FTB_receive_event_t sent = {.event_space = "a.b.c", .event_name = "X", .severity = "info",
                                .event_type = EVENT_NORMAL};
    FTB_receive_event_t received;
    identity_reset();
    identity_issue(&sent.incoming_src);
    memcpy(sent.event_payload, data, size < FTB_MAX_PAYLOAD_DATA ? size : FTB_MAX_PAYLOAD_DATA);
    event_pack(out, &sent, 1);
    event_unpack(unpack(out->data, out->size), &received);
    assert(!memcmp(sent.event_payload, received.event_payload, FTB_MAX_PAYLOAD_DATA));
}

static void run_target(const uint8_t *data, size_t size, struct buffer *out) {
    static const struct {
        const char *name;
        void (*run)(const uint8_t *, size_t, struct buffer *);
    } targets[] = {
        {"c-msgpack", fuzz_msgpack},
        {"c-zmtp", fuzz_zmtp},
        {"c-filter", fuzz_filter},
        {"c-payload", fuzz_payload},
    };
    for (size_t i = 0; i < sizeof targets / sizeof *targets; i++)
        if (!strcmp(targets[i].name, getenv("FUZZ_TARGET")))
            targets[i].run(data, size, out);
}

#ifdef LIBFUZZER
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct buffer out = {0};
    run_target(data, size, &out);
    buffer_free(&out);
    return 0;
}
#else
int main(void) {
    for (uint8_t head[4]; fread(head, sizeof head, 1, stdin);) {
        size_t size = get_big_endian(head, sizeof head);
        uint8_t *data = malloc(size);
        struct buffer out = {0};
        run_target(data, fread(data, 1, size, stdin), &out);
        put_big_endian(head, sizeof head, out.size);
        fwrite(head, sizeof head, 1, stdout);
        if (out.size)
            fwrite(out.data, out.size, 1, stdout);
        buffer_free(&out);
        free(data);
    }
    return 0;
}
#endif
