/* FTB's rules for spaces, event names and severities. */
#pragma once

#include "libftb.h"
#include "text.h"

enum severity { INFO, WARNING, ERROR, FATAL, SEVERITIES };

extern const char *const SEVERITY_NAMES[SEVERITIES];

/* Returns SEVERITIES for an unknown name. */
enum severity severity_named(struct text name);

bool is_event_name(struct text name);

/* Fills in region, comp_cat and comp, if the space is well formed. */
bool split_space(struct text space, FTB_client_id_t *parts);
