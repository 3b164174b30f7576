/* How FTB's event handles and the bus's event ids name the same event.
 *
 * A response carries a handle, and its `cause` must be an id, so the id is kept in the
 * location's pid_starttime. An event of libftb's has the original's start time there, and in the
 * eight bytes after its NUL a stamp: a count from a random number. Its id is its pid and stamp.
 * Any other event has pid 0, and its id in place of a start time.
 */
#pragma once

#include "names.h"

typedef char event_id[FTB_MAX_PID_TIME];

/* Call before the first event, and again in a forked child. */
void identity_renew(void);

/* Gives the next event of this process its pid, start time and stamp. */
void identity_issue(FTB_location_id_t *location);

/* How many events this process has issued, and whether one is among the first `count`. */
uint64_t identity_issued(void);
bool identity_is_among_first(const FTB_location_id_t *location, uint64_t count);

/* Empty if the id was too long to keep. */
struct text identity_id(const FTB_location_id_t *location, event_id id);

/* The reverse of identity_id. The pid is 0 for an event that is not libftb's. */
void identity_restore(FTB_location_id_t *location, struct text id, pid_t pid, struct text started);

bool handle_of(const FTB_receive_event_t *event, FTB_event_handle_t *handle);
bool handles_equal(const FTB_event_handle_t *one, const FTB_event_handle_t *other);
