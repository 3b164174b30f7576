/* Issues this process's event ids, and builds and compares event handles. */
#include "identity.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "buffer.h"
#include "host.h"

#define STAMP_BYTES 8
#define STAMP_AT (FTB_MAX_PID_TIME - STAMP_BYTES)

static FTB_location_id_t self;
static uint64_t first_stamp, issued;

static uint64_t stamp_of(const FTB_location_id_t *location) {
    return get_big_endian((const uint8_t *)location->pid_starttime + STAMP_AT, STAMP_BYTES);
}

static void set_stamp(FTB_location_id_t *location, uint64_t stamp) {
    put_big_endian((uint8_t *)location->pid_starttime + STAMP_AT, STAMP_BYTES, stamp);
}

void identity_reset(void) {
    self.pid = getpid();
    first_stamp = host_random();
    issued = 0;
    if (self.pid_starttime[0])
        return; /* localtime_r takes a lock, which a forked child may never get */
    /* "%a_%b_%d_%j_%H:%M:%S", but of one length in every locale. */
    struct tm local = {0};
    char numbers[STAMP_AT - 8];
    localtime_r(&(time_t){time(NULL)}, &local);
    strftime(numbers, sizeof numbers, "%d_%j_%H:%M:%S", &local);
    snprintf(self.pid_starttime, STAMP_AT, "%.3s_%.3s_%s",
             &"SunMonTueWedThuFriSat"[3 * local.tm_wday],
             &"JanFebMarAprMayJunJulAugSepOctNovDec"[3 * local.tm_mon], numbers);
}

void identity_issue(FTB_location_id_t *location) {
    *location = self;
    set_stamp(location, first_stamp + issued++);
}

uint64_t identity_issued(void) {
    return issued;
}

bool identity_is_among_first(const FTB_location_id_t *location, uint64_t count) {
    return location->pid == self.pid && stamp_of(location) - first_stamp < count;
}

struct text identity_id(const FTB_location_id_t *location, event_id id) {
    struct text kept = FIELD(location->pid_starttime);
    if (location->pid > 0 && kept.size == STAMP_AT - 1)
        snprintf(id, sizeof(event_id), "%x-%016" PRIx64, location->pid, stamp_of(location));
    else if (!location->pid && kept.size < sizeof(event_id) - 1 && text_is_readable(kept, ""))
        text_copy(id, sizeof(event_id), kept);
    else
        id[0] = '\0';
    return text_of(id);
}

void identity_restore(FTB_location_id_t *location, struct text id, pid_t pid, struct text started) {
    location->pid = pid;
    SET_FIELD(location->pid_starttime, id);
    if (pid) {
        const char *dash = strchr(location->pid_starttime, '-');
        set_stamp(location, dash ? strtoull(dash + 1, NULL, 16) : 0);
        text_copy(location->pid_starttime, STAMP_AT, started);
    }
}

bool handle_of(const FTB_receive_event_t *event, FTB_event_handle_t *handle) {
    memset(handle, 0, sizeof *handle);
    SET_FIELD(handle->event_name, FIELD(event->event_name));
    SET_FIELD(handle->severity, FIELD(event->severity));
    SET_FIELD(handle->client_id.client_name, FIELD(event->client_name));
    handle->client_id.ext = event->client_extension;
    handle->seqnum = event->seqnum;
    handle->location_id = event->incoming_src;
    return split_space(FIELD(event->event_space), &handle->client_id);
}

static bool same_client(const FTB_client_id_t *one, const FTB_client_id_t *other) {
    return SAME_FIELD(one->region, other->region) && SAME_FIELD(one->comp_cat, other->comp_cat) &&
           SAME_FIELD(one->comp, other->comp) && SAME_FIELD(one->client_name, other->client_name) &&
           one->ext == other->ext;
}

static bool same_location(const FTB_location_id_t *one, const FTB_location_id_t *other) {
    if (one->pid != other->pid || !SAME_FIELD(one->pid_starttime, other->pid_starttime))
        return false;
    /* A publisher that has not met its agent yet does not know the name of its node. */
    bool unnamed = !one->hostname[0] != !other->hostname[0];
    return unnamed ? stamp_of(one) == stamp_of(other) : SAME_FIELD(one->hostname, other->hostname);
}

bool handles_equal(const FTB_event_handle_t *one, const FTB_event_handle_t *other) {
    return one->seqnum == other->seqnum && SAME_FIELD(one->event_name, other->event_name) &&
           SAME_FIELD(one->severity, other->severity) &&
           same_client(&one->client_id, &other->client_id) &&
           same_location(&one->location_id, &other->location_id);
}
