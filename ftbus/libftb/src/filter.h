/* Parses FTB's subscription strings, and matches them against the fields that a C program sees. */
#pragma once

#include "buffer.h"
#include "names.h"

/* Parses a subscription string, and returns one of FTB's codes. As in the original, the filter
 * is an FTB_event_t with "all" in each field that the string leaves out. */
int filter_parse(const char *string, FTB_event_t *filter);

bool filter_matches(const FTB_event_t *filter, const FTB_receive_event_t *event);

/* Writes one filter in the bus's grammar that passes at least all that any of these match. */
void filter_write_union(struct buffer *out, const FTB_event_t *const *filters, size_t count);
