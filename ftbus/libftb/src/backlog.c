/* Keeps one linked list for each severity, and restores the order of arrival by entry numbers. */
#include "backlog.h"

#include <stdlib.h>

void backlog_add(struct backlog *backlog, struct entry *entry) {
    struct entry **last = &backlog->last[entry->severity];
    entry->next = NULL;
    entry->order = ++backlog->added;
    *(*last ? &(*last)->next : &backlog->first[entry->severity]) = entry;
    *last = entry;
    backlog->count++;
}

static struct entry *detach(struct backlog *backlog, struct entry *before, struct entry *entry) {
    *(before ? &before->next : &backlog->first[entry->severity]) = entry->next;
    if (!entry->next)
        backlog->last[entry->severity] = before;
    backlog->count--;
    return entry;
}

void *backlog_take(struct backlog *backlog, entry_test *test, const void *context) {
    struct entry *oldest = NULL, *before_oldest = NULL;
    for (enum severity severity = INFO; severity < SEVERITIES; severity++) {
        struct entry *before = NULL, *entry = backlog->first[severity];
        while (entry && test && !test(entry, context))
            before = entry, entry = entry->next;
        if (entry && (!oldest || entry->order < oldest->order))
            before_oldest = before, oldest = entry;
    }
    return oldest ? detach(backlog, before_oldest, oldest) : NULL;
}

void *backlog_evict(struct backlog *backlog) {
    enum severity severity = INFO;
    while (severity < FATAL && !backlog->first[severity])
        severity++;
    return detach(backlog, NULL, backlog->first[severity]);
}

bool backlog_holds_up_to(const struct backlog *backlog, uint64_t order) {
    for (enum severity severity = INFO; severity < SEVERITIES; severity++)
        if (backlog->first[severity] && backlog->first[severity]->order <= order)
            return true;
    return false;
}

void backlog_clear(struct backlog *backlog) {
    while (backlog->count)
        free(backlog_evict(backlog));
}
