/* Text from callers, which may lack its NUL or not be UTF-8. Nothing here heeds the locale. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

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

/* The text in a char array. */
#define FIELD(array) text_within(array, sizeof(array))

/* Fills a char array with as many whole characters as fit, and then with NULs. */
#define SET_FIELD(array, text) text_copy(array, sizeof(array), text)
void text_copy(char *to, size_t room, struct text from);

/* Ignoring the case of ASCII letters, as all of FTB's comparisons do. */
bool text_same(struct text one, struct text other);
#define SAME_FIELD(one, other) text_same(FIELD(one), FIELD(other))

bool text_is(struct text text, const char *exactly);
bool text_holds(struct text text, const char *any_of);
struct text text_trimmed(struct text text);

/* Takes what comes before the separator off `rest`, whose data is NULL after the last piece. */
struct text text_split(struct text *rest, char separator);

/* Whether it is UTF-8 with no control character but those that are `allowed`. */
bool text_is_readable(struct text text, const char *allowed);

/* Makes a string readable, with a ? for each byte that is not. */
void text_mend(char *string);
