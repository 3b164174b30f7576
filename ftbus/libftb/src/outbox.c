#include "outbox.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "backlog.h"
#include "event.h"
#include "host.h"
#include "zmtp.h"

#define MOST_EVENTS 16384
#define MOST_BYTES (32 * 1024 * 1024)
#define BATCH_EVENTS 256
#define BATCH_BYTES (256 * 1024)

struct parcel {
    struct entry entry;
    size_t size;
    uint8_t body[];
};

static struct {
    char producer[32];
    struct backlog waiting;
    size_t waiting_bytes;
    uint64_t dropped[SEVERITIES];
    struct parcel *flying[BATCH_EVENTS];
    size_t flying_count;
    uint64_t number; /* of the first that flies */
    double moved;
    struct buffer scratch;
} box;

static void free_batch(void) {
    while (box.flying_count)
        free(box.flying[--box.flying_count]);
}

void outbox_renew(void) {
    free_batch();
    backlog_clear(&box.waiting);
    buffer_free(&box.scratch);
    memset(box.dropped, 0, sizeof box.dropped);
    box.waiting_bytes = 0;
    box.number = 1;
    snprintf(box.producer, sizeof box.producer, "%x-%016" PRIx64, getpid(), host_random());
}

/* Queues what has been packed into the scratch buffer. */
static bool enqueue(enum severity severity) {
    struct parcel *parcel = box.scratch.failed ? NULL : malloc(sizeof *parcel + box.scratch.size);
    if (!parcel) {
        buffer_free(&box.scratch);
        return false;
    }
    parcel->entry.severity = severity;
    parcel->size = box.scratch.size;
    memcpy(parcel->body, box.scratch.data, parcel->size);
    box.scratch.size = 0;
    box.waiting_bytes += parcel->size;
    backlog_add(&box.waiting, &parcel->entry);
    return true;
}

bool outbox_add(const FTB_receive_event_t *event) {
    event_pack(&box.scratch, event, host_unix_time());
    if (!enqueue(severity_named(FIELD(event->severity))))
        return false;
    while (box.waiting.count > MOST_EVENTS || box.waiting_bytes > MOST_BYTES) {
        struct parcel *victim = (struct parcel *)backlog_take_least(&box.waiting);
        box.dropped[victim->entry.severity]++;
        box.waiting_bytes -= victim->size;
        free(victim);
        WARN_ONCE("the bus is not taking events; dropping the least severe");
    }
    return true;
}

/* The catalog's EVENTS_DROPPED, as the Python SDK publishes it. */
static void report_losses(void) {
    struct buffer *out = &box.scratch;
    enum severity worst = WARNING;
    size_t kinds = 0;
    for (enum severity each = INFO; each < SEVERITIES; each++) {
        kinds += box.dropped[each] > 0;
        worst = box.dropped[each] && each > worst ? each : worst;
    }
    if (!kinds)
        return;
    char id[64];
    snprintf(id, sizeof id, "%s-%" PRIx64, box.producer, box.waiting.added);
    pack_map(out, 7);
    pack_text_field(out, "id", text_of(id));
    pack_real_field(out, "time", host_unix_time());
    pack_text_field(out, "space", text_of("ftb.bus.ftbus"));
    pack_text_field(out, "name", text_of("EVENTS_DROPPED"));
    pack_text_field(out, "severity", text_of(SEVERITY_NAMES[worst]));
    pack_text_field(out, "client", text_of("libftb"));
    pack_key(out, "payload");
    pack_map(out, 1);
    pack_key(out, "dropped");
    pack_map(out, kinds);
    for (enum severity each = INFO; each < SEVERITIES; each++)
        if (box.dropped[each])
            pack_count_field(out, SEVERITY_NAMES[each], box.dropped[each]);
    if (enqueue(worst))
        memset(box.dropped, 0, sizeof box.dropped);
}

size_t outbox_count(void) {
    return box.waiting.count + box.flying_count;
}

bool outbox_is_crowded(void) {
    return box.waiting.count > MOST_EVENTS / 2 || box.waiting_bytes > MOST_BYTES / 2;
}

uint64_t outbox_mark(void) {
    report_losses();
    return box.waiting.added;
}

bool outbox_holds_up_to(uint64_t mark) {
    return (box.flying_count && box.flying[0]->entry.place <= mark) ||
           backlog_holds_up_to(&box.waiting, mark);
}

double outbox_moved(void) {
    return box.moved;
}

static void fill_batch(void) {
    report_losses();
    size_t size = 0;
    while (box.waiting.count && box.flying_count < BATCH_EVENTS && size < BATCH_BYTES) {
        struct parcel *parcel = (struct parcel *)backlog_take(&box.waiting, NULL, NULL);
        box.flying[box.flying_count++] = parcel;
        size += parcel->size;
    }
    box.waiting_bytes -= size;
    box.moved = host_now();
}

void outbox_send(struct buffer *out, uint64_t request, bool to_agent) {
    if (!box.flying_count)
        fill_batch();
    size_t message = message_begin(out, to_agent ? "post" : "publish", 4);
    pack_text_field(out, "producer", text_of(box.producer));
    pack_count_field(out, "n", box.number);
    pack_count_field(out, to_agent ? "id" : "floor", to_agent ? request : box.number);
    pack_key(out, "events");
    pack_array(out, box.flying_count);
    for (size_t i = 0; i < box.flying_count; i++)
        pack_bytes(out, box.flying[i]->body, box.flying[i]->size);
    message_end(out, message);
}

void outbox_settle(struct value refusals) {
    for (struct value each; value_next(&refusals, &each);) {
        struct text reason = value_text_at(each, "reason");
        if (reason.size)
            WARN_ONCE("the bus refused an event: %.*s", (int)reason.size, reason.data);
    }
    box.number += box.flying_count;
    free_batch();
}
