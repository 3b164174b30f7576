/* The job and ranks that an MPI library names in its payload. */
#pragma once

#include "buffer.h"
#include "text.h"

struct culprits {
    struct text job;   /* empty if the payload names none */
    struct text ranks; /* such as 3 or 0-7,12 */
    size_t rank_count;
};

/* Reads `[id: {JOB:{RANKS}}]`, `pgid:G rank:R` and `pgid:G ranks:A-B`, from a readable string. */
struct culprits culprits_in(const char *payload);

void culprits_pack_ranks(struct buffer *out, const struct culprits *culprits);
