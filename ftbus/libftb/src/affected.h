/* Finds the job and ranks that an event is about, in the payload that an MPI library wrote. */
#pragma once

#include "buffer.h"
#include "text.h"

struct affected {
    struct text job;   /* empty if the payload names none */
    struct text ranks; /* such as 3 or 0-7,12 */
    size_t rank_count;
};

/* Reads `[id: {JOB:{RANKS}}]`, `pgid:G rank:R` or `pgid:G ranks:A-B`. The result points into the
 * payload, which must be printable text. */
struct affected affected_parse(const char *payload);

/* Packs every rank of the list, as an array. */
void affected_pack_ranks(struct buffer *out, const struct affected *affected);
