/* Handles callers' strings, which may lack a NUL or not be UTF-8. Nothing here uses the locale. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

/* A slice of a string. It owns nothing, and need not end in a NUL. */
struct text {
    const char *data;
    size_t size;
};

static inline struct text text_of(const char *string) {
    return (struct text){string, strlen(string)};
}

static inline struct text text_within(const char *string, size_t most) {
    return (struct text){string, strnlen(string, most)};
}

/* Gives the text in a char array, which may lack its NUL. */
#define FIELD(array) text_within(array, sizeof(array))

/* Fills a char array with as many whole characters as fit, and then with NULs. */
#define SET_FIELD(array, text) text_copy(array, sizeof(array), text)
void text_copy(char *to, size_t room, struct text from);

/* Compares without regard to the case of ASCII letters, as all of FTB's comparisons do. */
bool text_same(struct text one, struct text other);
#define SAME_FIELD(one, other) text_same(FIELD(one), FIELD(other))

bool text_is(struct text text, const char *exactly);
bool text_has_any(struct text text, const char *any_of);
struct text text_trimmed(struct text text);

/* Takes what comes before the separator off `rest`, whose data is NULL after the last piece. */
struct text text_split(struct text *rest, char separator);

/* Says whether the text is UTF-8 with no control characters but those in `allowed`. */
bool text_is_readable(struct text text, const char *allowed);

/* Replaces each byte that is malformed or a control character with a question mark. */
void text_sanitize(char *string);
