/* Implements FTB's filters. The bus only narrows the stream, and the exact match is made here. */
#include "filter.h"

#define MAX_PAIRS 10
#define MAX_TERM_BYTES 400 /* five of these are within the bus's limit for a filter */

enum { SPACE, SEVERITY, NAME, JOB, HOST, CLIENT, KEYS };

static const struct key {
    const char *name, *on_bus;
    size_t offset, size;
} keys[KEYS] = {
    [SPACE] = {"event_space", "space", offsetof(FTB_event_t, region), FTB_MAX_EVENTSPACE},
    [SEVERITY] = {"severity", "severity", offsetof(FTB_event_t, severity), FTB_MAX_SEVERITY},
    [NAME] = {"event_name", "name", offsetof(FTB_event_t, event_name), FTB_MAX_EVENT_NAME},
    /* The publisher's job id need not be the event's job, so the bus cannot select by it. */
    [JOB] = {"jobid", NULL, offsetof(FTB_event_t, client_jobid), FTB_MAX_CLIENT_JOBID},
    [HOST] = {"host_name", "node", offsetof(FTB_event_t, hostname), FTB_MAX_HOST_ADDR},
    [CLIENT] = {"client_name", "client", offsetof(FTB_event_t, client_name), FTB_MAX_CLIENT_NAME},
};

static bool is_wildcard(struct text value) {
    return text_same(value, text_of("all"));
}

static int set_space(FTB_event_t *filter, struct text value) {
    FTB_client_id_t parts;
    if (!split_space(is_wildcard(value) ? text_of("all.all.all") : value, &parts))
        return FTB_ERR_EVENTSPACE_FORMAT;
    SET_FIELD(filter->region, FIELD(parts.region));
    SET_FIELD(filter->comp_cat, FIELD(parts.comp_cat));
    SET_FIELD(filter->comp, FIELD(parts.comp));
    return FTB_SUCCESS;
}

static int set_value(FTB_event_t *filter, size_t key, struct text value) {
    if (key == SPACE)
        return set_space(filter, value);
    if (value.size >= keys[key].size || text_has_any(value, " \t") ||
        (key == SEVERITY && !is_wildcard(value) && severity_named(value) == SEVERITIES))
        return FTB_ERR_FILTER_VALUE;
    char *field = (char *)filter + keys[key].offset;
    text_copy(field, keys[key].size, value);
    text_sanitize(field); /* as publishers' names are */
    return FTB_SUCCESS;
}

static int parse_pair(FTB_event_t *filter, struct text pair, bool given[KEYS]) {
    struct text name = text_trimmed(text_split(&pair, '='));
    struct text value = text_trimmed(text_split(&pair, '='));
    if (!name.size || !value.size)
        return FTB_ERR_SUBSCRIPTION_STR;
    for (size_t key = 0; key < KEYS; key++) {
        if (text_same(name, text_of(keys[key].name))) {
            if (given[key])
                return FTB_ERR_SUBSCRIPTION_STR;
            given[key] = true;
            return set_value(filter, key, value);
        }
    }
    return FTB_ERR_FILTER_ATTR;
}

int filter_parse(const char *string, FTB_event_t *filter) {
    if (!string)
        return FTB_ERR_SUBSCRIPTION_STR;
    size_t pairs = 0;
    for (struct text rest = text_of(string); *string && rest.data; text_split(&rest, ','))
        pairs++;
    if (pairs > MAX_PAIRS)
        return FTB_ERR_SUBSCRIPTION_STR;
    memset(filter, 0, sizeof *filter);
    for (size_t key = 0; key < KEYS; key++)
        set_value(filter, key, text_of("all"));
    bool given[KEYS] = {0};
    int code = FTB_SUCCESS;
    for (struct text rest = text_of(string); pairs-- && !code;)
        code = parse_pair(filter, text_split(&rest, ','), given);
    return code;
}

static bool admits(const char *wanted, struct text value) {
    return is_wildcard(text_of(wanted)) || text_same(text_of(wanted), value);
}

bool filter_matches(const FTB_event_t *filter, const FTB_receive_event_t *event) {
    struct text space = FIELD(event->event_space);
    return admits(filter->region, text_split(&space, '.')) &&
           admits(filter->comp_cat, text_split(&space, '.')) &&
           admits(filter->comp, text_split(&space, '.')) &&
           admits(filter->event_name, FIELD(event->event_name)) &&
           admits(filter->severity, FIELD(event->severity)) &&
           admits(filter->client_jobid, FIELD(event->client_jobid)) &&
           admits(filter->client_name, FIELD(event->client_name)) &&
           admits(filter->hostname, FIELD(event->incoming_src.hostname));
}

/* Writes the filter's value for one key. Returns false if the bus must not narrow by this key. */
static bool write_choice(struct buffer *out, const FTB_event_t *filter, size_t key) {
    const char *value = (const char *)filter + keys[key].offset;
    if (key == SPACE) {
        const char *pieces[] = {filter->region, ".", filter->comp_cat, ".", filter->comp};
        for (size_t i = 0; i < sizeof pieces / sizeof *pieces; i++)
            buffer_add_text(out, pieces[i]);
        return true;
    }
    /* A value that fills its field also matches longer ones, which are cut to fit. */
    struct text text = text_of(value);
    if (is_wildcard(text) || text.size == keys[key].size - 1 || text_has_any(text, "\"\\"))
        return false;
    const char *quote = key == SEVERITY ? "" : "\"";
    buffer_add_text(out, quote);
    buffer_add_text(out, value);
    buffer_add_text(out, quote);
    return true;
}

void filter_write_union(struct buffer *out, const FTB_event_t *const *filters, size_t count) {
    for (size_t key = 0; key < KEYS; key++) {
        if (!keys[key].on_bus)
            continue;
        size_t start = out->size;
        buffer_add_text(out, start ? "," : "");
        buffer_add_text(out, keys[key].on_bus);
        for (size_t i = 0; i < count; i++) {
            buffer_add_text(out, i ? "|" : "=");
            if (!write_choice(out, filters[i], key) || out->size - start > MAX_TERM_BYTES) {
                out->size = start;
                break;
            }
        }
    }
}
