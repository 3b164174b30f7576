/* A queue in order of arrival, which knows what to drop first: the oldest of the least severe. */
#pragma once

#include "names.h"

/* The first member of whatever is queued, which comes from malloc. */
struct entry {
    struct entry *next;
    uint64_t place;
    enum severity severity;
};

struct backlog {
    struct entry *first[SEVERITIES], *last[SEVERITIES];
    size_t count;
    uint64_t added; /* the place of the latest entry */
};

typedef bool entry_test(const struct entry *entry, const void *context);

void backlog_add(struct backlog *backlog, struct entry *entry);

/* Takes out the oldest entry that passes the test, if there is a test. May return NULL. */
struct entry *backlog_take(struct backlog *backlog, entry_test *test, const void *context);

/* Takes out the entry that matters least. There must be one. */
struct entry *backlog_take_least(struct backlog *backlog);

bool backlog_holds_up_to(const struct backlog *backlog, uint64_t place);
void backlog_clear(struct backlog *backlog);
