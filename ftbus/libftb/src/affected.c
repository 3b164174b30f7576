/* Parses the payloads of MVAPICH2 and Hydra. docs/reference/libftb.md shows each form. */
#include "affected.h"

#include "msgpack.h"

#define MAX_JOB_BYTES 255
#define MAX_RANKS 12000 /* as many as an event has room for */

/* Skips blanks, and then `expected` if it comes next. Returns whether it did. */
static bool skip(const char **next, const char *expected) {
    *next += strspn(*next, " ");
    bool found = strncmp(*next, expected, strlen(expected)) == 0;
    *next += found ? strlen(expected) : 0;
    return found;
}

static bool read_rank(struct text digits, uint64_t *rank) {
    digits = text_trimmed(digits);
    *rank = 0;
    for (size_t i = 0; i < digits.size; i++) {
        if (digits.data[i] < '0' || digits.data[i] > '9' || *rank > INT32_MAX)
            return false;
        *rank = *rank * 10 + (uint64_t)(digits.data[i] - '0');
    }
    return digits.size && *rank <= INT32_MAX;
}

/* Takes the next `N` or `FIRST-LAST` off the list. Returns false if it is malformed. */
static bool next_range(struct text *list, uint64_t *first, uint64_t *last) {
    struct text range = text_split(list, ',');
    if (!read_rank(text_split(&range, '-'), first))
        return false;
    *last = *first;
    return !range.data || (read_rank(range, last) && *first <= *last);
}

/* Returns 0 if the list is malformed or too long, since a part of it would mislead. */
static size_t count_ranks(struct text list) {
    uint64_t first, last, count = 0;
    while (list.data) {
        if (!next_range(&list, &first, &last))
            return 0;
        count += last - first + 1;
    }
    return count <= MAX_RANKS ? count : 0;
}

/* Parses the `JOB:{RANKS}` of MVAPICH2. */
static struct affected in_braces(const char *next) {
    const char *opening = strstr(next, ":{"), *closing = opening ? strchr(opening, '}') : NULL;
    if (!closing)
        return (struct affected){0};
    struct text job = text_trimmed((struct text){next, (size_t)(opening - next)});
    struct text ranks = {opening + 2, (size_t)(closing - opening - 2)};
    if (job.size > MAX_JOB_BYTES || !text_is_readable(job, ""))
        return (struct affected){0};
    return (struct affected){job, ranks, count_ranks(ranks)};
}

struct affected affected_parse(const char *payload) {
    const char *next = payload;
    if (skip(&next, "[") && skip(&next, "id:") && skip(&next, "{"))
        return in_braces(next);
    next = payload;
    if (skip(&next, "pgid:")) {
        next += strspn(next, "0123456789");
        if (skip(&next, "rank:") || skip(&next, "ranks:")) {
            struct text ranks = {next, strcspn(next, " \t\r\n")};
            return (struct affected){.ranks = ranks, .rank_count = count_ranks(ranks)};
        }
    }
    return (struct affected){0};
}

void affected_pack_ranks(struct buffer *out, const struct affected *affected) {
    struct text list = affected->ranks;
    pack_array(out, affected->rank_count);
    for (uint64_t rank, last; list.data && next_range(&list, &rank, &last);)
        while (rank <= last)
            pack_uint(out, rank++);
}
