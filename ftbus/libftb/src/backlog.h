/* A queue in order of arrival that knows what to drop first: the oldest of the least severe. */
#pragma once

#include "names.h"

/* This is the first member of whatever is queued, which must come from malloc. */
struct entry {
    struct entry *next;
    uint64_t order; /* counts arrivals, from 1 */
    enum severity severity;
};

struct backlog {
    struct entry *first[SEVERITIES], *last[SEVERITIES];
    size_t count;
    uint64_t added; /* the `order` of the latest entry */
};

typedef bool entry_test(const struct entry *entry, const void *context);

void backlog_add(struct backlog *backlog, struct entry *entry);

/* Removes the oldest entry that passes the test, or returns NULL. A NULL test passes all. */
void *backlog_take(struct backlog *backlog, entry_test *test, const void *context);

/* Removes the oldest of the least severe entries. The backlog must not be empty. */
void *backlog_evict(struct backlog *backlog);

/* Says whether any entry up to this one in the order of arrival is still queued. */
bool backlog_holds_up_to(const struct backlog *backlog, uint64_t order);

void backlog_clear(struct backlog *backlog);
