/* The process's events, from FTB_Publish until they are on a disk. One batch flies at a time.
 *
 * Events get their numbers as they join a batch, so that one dropped before then leaves no gap,
 * and a batch that is sent again is stored once.
 */
#pragma once

#include "libftb.h"
#include "msgpack.h"

/* Forgets all events, and becomes a new producer. Call before the first event. */
void outbox_renew(void);

/* False if there is no memory. When it is full, the least severe event gives way. */
bool outbox_add(const FTB_receive_event_t *event);

size_t outbox_count(void);
bool outbox_is_crowded(void);

/* A mark for all that has been added so far, and whether any of that is still here. */
uint64_t outbox_mark(void);
bool outbox_holds_up_to(uint64_t mark);

/* When a batch last began to fly, by host_now. */
double outbox_moved(void);

/* Packs the batch, or the next one: as a `post` to an agent, or as a `publish` to a broker. */
void outbox_send(struct buffer *out, uint64_t request, bool to_agent);

/* The batch has its answer. `refusals` is an array, of which the items with a `reason` count. */
void outbox_settle(struct value refusals);
