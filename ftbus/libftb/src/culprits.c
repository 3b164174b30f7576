#include "culprits.h"

#include "msgpack.h"

#define LONGEST_JOB 255
#define MOST_RANKS 12000 /* as many as an event has room for */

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

static bool next_range(struct text *list, uint64_t *first, uint64_t *last) {
    struct text range = text_split(list, ',');
    if (!read_rank(text_split(&range, '-'), first))
        return false;
    *last = *first;
    return !range.data || (read_rank(range, last) && *first <= *last);
}

/* None, if the list is malformed or too long: a part of it would mislead. */
static size_t count_ranks(struct text list) {
    uint64_t first, last, count = 0;
    while (list.data) {
        if (!next_range(&list, &first, &last))
            return 0;
        count += last - first + 1;
    }
    return count <= MOST_RANKS ? count : 0;
}

static struct culprits in_braces(const char *next) {
    const char *opening = strstr(next, ":{"), *closing = opening ? strchr(opening, '}') : NULL;
    if (!closing)
        return (struct culprits){0};
    struct text job = text_trimmed((struct text){next, (size_t)(opening - next)});
    struct text ranks = {opening + 2, (size_t)(closing - opening - 2)};
    if (job.size > LONGEST_JOB || !text_is_readable(job, ""))
        return (struct culprits){0};
    return (struct culprits){job, ranks, count_ranks(ranks)};
}

struct culprits culprits_in(const char *payload) {
    const char *next = payload;
    if (skip(&next, "[") && skip(&next, "id:") && skip(&next, "{"))
        return in_braces(next);
    next = payload;
    if (skip(&next, "pgid:")) {
        next += strspn(next, "0123456789");
        if (skip(&next, "rank:") || skip(&next, "ranks:")) {
            struct text ranks = {next, strcspn(next, " \t\r\n")};
            return (struct culprits){.ranks = ranks, .rank_count = count_ranks(ranks)};
        }
    }
    return (struct culprits){0};
}

void culprits_pack_ranks(struct buffer *out, const struct culprits *culprits) {
    struct text list = culprits->ranks;
    pack_array(out, culprits->rank_count);
    for (uint64_t rank, last; list.data && next_range(&list, &rank, &last);)
        while (rank <= last)
            pack_count(out, rank++);
}
