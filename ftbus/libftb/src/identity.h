/* Translates between FTB's event handles and the bus's event ids.
 *
 * A response carries the handle of the event that it answers, but its `cause` on the bus must be an
 * id. So the id is kept inside the handle, in the location's pid_starttime.
 *
 * For an event that libftb published, that field has the start time, as in the original. The eight
 * bytes after its NUL hold a stamp, which is a counter that starts at a random number. The event's
 * id is made of the pid and the stamp. Any other event has pid 0, and its id in place of a time.
 */
#pragma once

#include "names.h"

typedef char event_id[FTB_MAX_PID_TIME];

/* Call before the first event, and again in a forked child. */
void identity_reset(void);

/* Gives the next event of this process its pid, start time and stamp. */
void identity_issue(FTB_location_id_t *location);

/* These say how many events this process has issued, and whether an event is one of its first
 * `count`. */
uint64_t identity_issued(void);
bool identity_is_among_first(const FTB_location_id_t *location, uint64_t count);

/* Writes the bus's id of an event into `id`. It is empty if the id was too long to keep. */
struct text identity_id(const FTB_location_id_t *location, event_id id);

/* Does the reverse of identity_id. The pid is 0 for an event that libftb did not publish. */
void identity_restore(FTB_location_id_t *location, struct text id, pid_t pid, struct text started);

/* Fills in an event's handle. Returns false if the event's space is malformed. */
bool handle_of(const FTB_receive_event_t *event, FTB_event_handle_t *handle);
bool handles_equal(const FTB_event_handle_t *one, const FTB_event_handle_t *other);
