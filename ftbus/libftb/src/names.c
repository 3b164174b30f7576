/* Checks spaces, event names and severities as the original library does. */
#include "names.h"

const char *const SEVERITY_NAMES[SEVERITIES] = {"info", "warning", "error", "fatal"};

enum severity severity_named(struct text name) {
    enum severity severity = INFO;
    while (severity < SEVERITIES && !text_same(name, text_of(SEVERITY_NAMES[severity])))
        severity++;
    return severity;
}

static bool is_word(struct text word) {
    for (size_t i = 0; i < word.size; i++) {
        char each = word.data[i];
        bool letter = (each >= 'a' && each <= 'z') || (each >= 'A' && each <= 'Z');
        if (!letter && !(each >= '0' && each <= '9') && each != '_')
            return false;
    }
    return word.size > 0;
}

bool is_event_name(struct text name) {
    return name.size < FTB_MAX_EVENT_NAME && is_word(name);
}

bool split_space(struct text space, FTB_client_id_t *parts) {
    char *fields[] = {parts->region, parts->comp_cat, parts->comp};
    if (space.size >= FTB_MAX_EVENTSPACE)
        return false;
    for (size_t i = 0; i < 3; i++) {
        struct text part = text_split(&space, '.');
        if (!is_word(part))
            return false;
        text_copy(fields[i], FTB_MAX_EVENTSPACE, part);
    }
    return !space.data;
}
