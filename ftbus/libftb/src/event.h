/* Converts between FTB's events and the bus's. docs/reference/libftb.md has the mapping. */
#pragma once

#include "libftb.h"
#include "msgpack.h"

enum { EVENT_NORMAL = 1, EVENT_RESPONSE = 2 };

/* Packs an event so that event_unpack gives it back, with the node's name as its host. */
void event_pack(struct buffer *out, const FTB_receive_event_t *event, double unix_time);

void event_unpack(struct value fields, FTB_receive_event_t *event);
