/* Writes an event's payload as one line of key=value pairs, with JSON for nested values. */
#include "summary.h"

#include <inttypes.h>
#include <stdio.h>

#define SHORT_PAIR_BYTES 48
#define OMISSION " ..."
#define ROOM (FTB_MAX_PAYLOAD_DATA - sizeof OMISSION)

/* A line under construction. Its size also counts what did not fit. */
struct line {
    char data[ROOM];
    size_t size;
};

static void add(struct line *line, struct text text) {
    if (line->size + text.size <= ROOM)
        memcpy(line->data + line->size, text.data, text.size);
    line->size += text.size;
}

static void add_quoted(struct line *line, struct text text) {
    add(line, text_of("\""));
    for (size_t i = 0; i < text.size && line->size <= ROOM; i++) {
        uint8_t each = (uint8_t)text.data[i];
        char escaped[8];
        if (each < ' ' || each == 0x7F)
            snprintf(escaped, sizeof escaped, "\\u%04x", each);
        else
            snprintf(escaped, sizeof escaped, "%s%c", strchr("\"\\", each) ? "\\" : "", each);
        add(line, text_of(escaped));
    }
    add(line, text_of("\""));
}

static void add_scalar(struct line *line, struct value value) {
    char written[32] = "null";
    if (value.kind == BOOLEAN)
        strcpy(written, value.count ? "true" : "false");
    else if (value.kind == UNSIGNED)
        snprintf(written, sizeof written, "%" PRIu64, value.count);
    else if (value.kind == NEGATIVE)
        snprintf(written, sizeof written, "%" PRId64, (int64_t)value.count);
    else if (value.kind == REAL)
        snprintf(written, sizeof written, "%.15g", value.real);
    char *comma = strchr(written, ','); /* from the host's locale */
    if (comma)
        *comma = '.';
    add(line, text_of(written));
}

/* Each level of nesting adds a bracket, so the line's room also bounds the recursion. */
static void add_json(struct line *line, struct value value) {
    if (value.kind == ARRAY || value.kind == MAP) {
        struct value item;
        add(line, text_of(value.kind == MAP ? "{" : "["));
        for (size_t i = 0; line->size <= ROOM && value_next(&value, &item); i++) {
            add(line, text_of(!i ? "" : value.kind == MAP && i % 2 ? ":" : ","));
            add_json(line, item);
        }
        add(line, text_of(value.kind == MAP ? "}" : "]"));
    } else if (value.kind == TEXT) {
        add_quoted(line, value_text(value));
    } else {
        add_scalar(line, value);
    }
}

static void add_word(struct line *line, struct text text) {
    if (text.size && text_is_readable(text, "") && !text_has_any(text, " \"="))
        add(line, text);
    else
        add_quoted(line, text);
}

/* Adds the pair if it is short and short ones are wanted, or long and long ones are. Returns
 * false if it should have been added and did not fit. */
static bool add_pair(struct line *line, struct text key, struct value value, bool want_short) {
    struct line pair = {.size = 0};
    add_word(&pair, key);
    add(&pair, text_of("="));
    if (value.kind == TEXT)
        add_word(&pair, value_text(value));
    else
        add_json(&pair, value);
    if (value.kind == NIL || (pair.size <= SHORT_PAIR_BYTES) != want_short)
        return true;
    if (line->size + !!line->size + pair.size > ROOM)
        return false;
    add(line, text_of(line->size ? " " : ""));
    add(line, (struct text){pair.data, pair.size});
    return true;
}

static bool add_pairs(struct line *line, struct value fields, bool want_short) {
    static const char *const scope[] = {"job", "attempt", "ranks"};
    struct value payload = value_at(fields, "payload"), key, value;
    bool complete = true;
    while (value_next(&payload, &key) && value_next(&payload, &value))
        complete &= add_pair(line, value_text(key), value, want_short);
    for (size_t i = 0; i < sizeof scope / sizeof *scope; i++)
        complete &= add_pair(line, text_of(scope[i]), value_at(fields, scope[i]), want_short);
    return complete;
}

void summarize(struct value fields, char summary[FTB_MAX_PAYLOAD_DATA]) {
    struct value payload = value_at(fields, "payload"), key, value;
    if (value_next(&payload, &key) && value_next(&payload, &value) && !payload.size &&
        text_is(value_text(key), "text") && value.kind == TEXT) {
        text_copy(summary, FTB_MAX_PAYLOAD_DATA, value_text(value));
        return;
    }
    struct line line = {.size = 0};
    bool complete = add_pairs(&line, fields, true);
    complete &= add_pairs(&line, fields, false);
    text_copy(summary, FTB_MAX_PAYLOAD_DATA, (struct text){line.data, line.size});
    if (!complete)
        strcat(summary, line.size ? OMISSION : &OMISSION[1]);
}
