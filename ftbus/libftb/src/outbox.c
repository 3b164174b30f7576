/* Implements the outbox as a bounded backlog of packed events, and the batch in flight. */
#include "outbox.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "backlog.h"
#include "event.h"
#include "host.h"
#include "zmtp.h"

#define MAX_EVENTS 16384
#define MAX_BYTES (32 * 1024 * 1024)
#define BATCH_EVENTS 256
#define BATCH_BYTES (256 * 1024)

struct packed_event {
    struct entry entry;
    size_t size;
    uint8_t body[];
};

static struct {
    char producer[32];
    struct backlog waiting;
    size_t waiting_bytes;
    uint64_t dropped[SEVERITIES];
    struct packed_event *batch[BATCH_EVENTS];
    size_t batch_count;
    uint64_t number; /* the producer's number for the batch's first event */
    double progress;
    struct buffer scratch;
} outbox;

static void free_batch(void) {
    while (outbox.batch_count)
        free(outbox.batch[--outbox.batch_count]);
}

void outbox_reset(void) {
    free_batch();
    backlog_clear(&outbox.waiting);
    buffer_free(&outbox.scratch);
    memset(outbox.dropped, 0, sizeof outbox.dropped);
    outbox.waiting_bytes = 0;
    outbox.number = 1;
    snprintf(outbox.producer, sizeof outbox.producer, "%x-%016" PRIx64, getpid(), host_random());
}

/* Queues what has been packed into the scratch buffer. */
static bool enqueue(enum severity severity) {
    struct packed_event *item =
        outbox.scratch.failed ? NULL : malloc(sizeof *item + outbox.scratch.size);
    if (!item) {
        buffer_free(&outbox.scratch);
        return false;
    }
    item->entry.severity = severity;
    item->size = outbox.scratch.size;
    memcpy(item->body, outbox.scratch.data, item->size);
    outbox.scratch.size = 0;
    outbox.waiting_bytes += item->size;
    backlog_add(&outbox.waiting, &item->entry);
    return true;
}

bool outbox_add(const FTB_receive_event_t *event) {
    event_pack(&outbox.scratch, event, host_unix_time());
    if (!enqueue(severity_named(FIELD(event->severity))))
        return false;
    while (outbox.waiting.count > MAX_EVENTS || outbox.waiting_bytes > MAX_BYTES) {
        struct packed_event *victim = backlog_evict(&outbox.waiting);
        outbox.dropped[victim->entry.severity]++;
        outbox.waiting_bytes -= victim->size;
        free(victim);
        WARN_ONCE("the bus is not taking events; dropping the least severe");
    }
    return true;
}

/* Queues an EVENTS_DROPPED, like the Python SDK's, if any event was dropped since the last one. */
static void report_losses(void) {
    struct buffer *out = &outbox.scratch;
    enum severity worst = WARNING;
    size_t kinds = 0;
    for (enum severity each = INFO; each < SEVERITIES; each++) {
        kinds += outbox.dropped[each] > 0;
        worst = outbox.dropped[each] && each > worst ? each : worst;
    }
    if (!kinds)
        return;
    char id[64];
    snprintf(id, sizeof id, "%s-%" PRIx64, outbox.producer, outbox.waiting.added);
    pack_map(out, 7);
    pack_text_field(out, "id", text_of(id));
    pack_float_field(out, "time", host_unix_time());
    pack_text_field(out, "space", text_of("ftb.bus.ftbus"));
    pack_text_field(out, "name", text_of("EVENTS_DROPPED"));
    pack_text_field(out, "severity", text_of(SEVERITY_NAMES[worst]));
    pack_text_field(out, "client", text_of("libftb"));
    pack_key(out, "payload");
    pack_map(out, 1);
    pack_key(out, "dropped");
    pack_map(out, kinds);
    for (enum severity each = INFO; each < SEVERITIES; each++)
        if (outbox.dropped[each])
            pack_uint_field(out, SEVERITY_NAMES[each], outbox.dropped[each]);
    if (enqueue(worst))
        memset(outbox.dropped, 0, sizeof outbox.dropped);
}

size_t outbox_count(void) {
    return outbox.waiting.count + outbox.batch_count;
}

bool outbox_is_half_full(void) {
    return outbox.waiting.count > MAX_EVENTS / 2 || outbox.waiting_bytes > MAX_BYTES / 2;
}

uint64_t outbox_mark(void) {
    report_losses();
    return outbox.waiting.added;
}

bool outbox_holds_up_to(uint64_t mark) {
    return (outbox.batch_count && outbox.batch[0]->entry.order <= mark) ||
           backlog_holds_up_to(&outbox.waiting, mark);
}

double outbox_last_progress(void) {
    return outbox.progress;
}

static void fill_batch(void) {
    report_losses();
    size_t size = 0;
    while (outbox.waiting.count && outbox.batch_count < BATCH_EVENTS && size < BATCH_BYTES) {
        struct packed_event *item = backlog_take(&outbox.waiting, NULL, NULL);
        outbox.batch[outbox.batch_count++] = item;
        size += item->size;
    }
    outbox.waiting_bytes -= size;
    outbox.progress = host_now();
}

void outbox_send(struct buffer *out, uint64_t request, bool to_agent) {
    if (!outbox.batch_count)
        fill_batch();
    size_t message = message_begin(out, to_agent ? "post" : "publish", 4);
    pack_text_field(out, "producer", text_of(outbox.producer));
    pack_uint_field(out, "n", outbox.number);
    pack_uint_field(out, to_agent ? "id" : "floor", to_agent ? request : outbox.number);
    pack_key(out, "events");
    pack_array(out, outbox.batch_count);
    for (size_t i = 0; i < outbox.batch_count; i++)
        pack_bytes(out, outbox.batch[i]->body, outbox.batch[i]->size);
    message_end(out, message);
}

void outbox_acknowledge(struct value refusals) {
    for (struct value each; value_next(&refusals, &each);) {
        struct text reason = value_text_at(each, "reason");
        if (reason.size)
            WARN_ONCE("the bus refused an event: %.*s", (int)reason.size, reason.data);
    }
    outbox.number += outbox.batch_count;
    free_batch();
}
