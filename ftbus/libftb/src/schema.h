/* The events that a client has declared. ftbus/events/schema.py reads the same grammar. */
#pragma once

#include "names.h"

#define MAX_DECLARED 100

struct schema {
    FTB_event_info_t events[MAX_DECLARED];
    size_t count;
};

const FTB_event_info_t *schema_find(const struct schema *schema, struct text name);

/* These return FTB's codes. After an error, the events before it have been added. */
int schema_add(struct schema *schema, struct text name, struct text severity);
int schema_add_file(struct schema *schema, const char *path, struct text space);
