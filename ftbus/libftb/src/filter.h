/* FTB's subscription strings. They are matched here, against the fields that a C program sees. */
#pragma once

#include "buffer.h"
#include "names.h"

/* An FTB_event_t holds a filter, as in the original: "all" in each field that is left open. */
int filter_parse(const char *string, FTB_event_t *filter);

bool filter_matches(const FTB_event_t *filter, const FTB_receive_event_t *event);

/* Writes one filter in the bus's grammar that passes at least all that any of these match. */
void filter_write_cover(struct buffer *out, const FTB_event_t *const *filters, size_t count);
