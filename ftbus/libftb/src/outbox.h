/* Holds the process's events from FTB_Publish until the agent or broker has them on disk.
 *
 * One batch is in flight at a time. Events get their numbers as they join a batch, so an event that
 * is dropped earlier leaves no gap, and a batch that is sent again is stored once.
 */
#pragma once

#include "libftb.h"
#include "msgpack.h"

/* Forgets all events, and becomes a new producer. Call before the first event. */
void outbox_reset(void);

/* Queues an event, and drops the least severe if the outbox is full. Returns false without
 * memory. */
bool outbox_add(const FTB_receive_event_t *event);

size_t outbox_count(void);
bool outbox_is_half_full(void);

/* outbox_mark stands for all that has been added so far, and outbox_holds_up_to says whether any
 * of that is still unconfirmed. */
uint64_t outbox_mark(void);
bool outbox_holds_up_to(uint64_t mark);

/* Returns when the latest batch was first sent, by host_now. */
double outbox_last_progress(void);

/* Packs the batch in flight, or else a new one: as a `post` to an agent, or a `publish` to a
 * broker. */
void outbox_send(struct buffer *out, uint64_t request, bool to_agent);

/* Frees the batch, which has been answered. It warns if an item of `refusals` has a `reason`. */
void outbox_acknowledge(struct value refusals);
