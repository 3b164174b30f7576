/* Puts an event that no C program published into FTB's 368 bytes, as a string. */
#pragma once

#include "libftb.h"
#include "msgpack.h"

/* A payload of `text` alone is given as it is. Any other becomes key=value pairs, with the job,
 * attempt and ranks. Short pairs come first, and "..." stands for those that found no room. */
void summarize(struct value fields, char summary[FTB_MAX_PAYLOAD_DATA]);
