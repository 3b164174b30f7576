/* Implements string slices, and the check for printable UTF-8. */
#include "text.h"

#include <stdint.h>

static bool continues_character(char byte) {
    return (byte & 0xC0) == 0x80;
}

static bool is_among(char byte, const char *set) {
    return byte && strchr(set, byte);
}

static char lower(char byte) {
    return byte >= 'A' && byte <= 'Z' ? (char)(byte - 'A' + 'a') : byte;
}

void text_copy(char *to, size_t room, struct text from) {
    size_t size = from.size < room ? from.size : room - 1;
    while (size && size < from.size && continues_character(from.data[size]))
        size--;
    memcpy(to, from.data, size);
    memset(to + size, 0, room - size);
}

bool text_same(struct text one, struct text other) {
    if (one.size != other.size)
        return false;
    for (size_t i = 0; i < one.size; i++)
        if (lower(one.data[i]) != lower(other.data[i]))
            return false;
    return true;
}

bool text_is(struct text text, const char *exactly) {
    return text.size == strlen(exactly) && memcmp(text.data, exactly, text.size) == 0;
}

bool text_has_any(struct text text, const char *any_of) {
    for (size_t i = 0; i < text.size; i++)
        if (is_among(text.data[i], any_of))
            return true;
    return false;
}

struct text text_trimmed(struct text text) {
    while (text.size && is_among(text.data[0], " \t"))
        text.data++, text.size--;
    while (text.size && is_among(text.data[text.size - 1], " \t"))
        text.size--;
    return text;
}

struct text text_split(struct text *rest, char separator) {
    struct text piece = rest->data ? *rest : text_of("");
    const char *found = memchr(piece.data, separator, piece.size);
    if (found) {
        piece.size = (size_t)(found - piece.data);
        *rest = (struct text){found + 1, rest->size - piece.size - 1};
    } else {
        *rest = (struct text){NULL, 0};
    }
    return piece;
}

/* Returns the first character's size in bytes, or 0 if it is malformed or a control character. */
static size_t character_size(const char *data, size_t left) {
    static const uint32_t least[] = {[2] = 0xA0, [3] = 0x800, [4] = 0x10000};
    uint8_t lead = (uint8_t)data[0];
    if (lead < 0x80)
        return lead >= ' ' && lead != 0x7F;
    size_t size = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
    if (lead < 0xC0 || lead > 0xF4 || size > left)
        return 0;
    uint32_t point = lead & (0x7Fu >> size);
    for (size_t i = 1; i < size; i++) {
        if (!continues_character(data[i]))
            return 0;
        point = point << 6 | (data[i] & 0x3F);
    }
    bool surrogate = point >= 0xD800 && point <= 0xDFFF;
    return point < least[size] || point > 0x10FFFF || surrogate ? 0 : size;
}

bool text_is_readable(struct text text, const char *allowed) {
    for (size_t i = 0, size; i < text.size; i += size ? size : 1) {
        size = character_size(text.data + i, text.size - i);
        if (!size && !is_among(text.data[i], allowed))
            return false;
    }
    return true;
}

void text_sanitize(char *string) {
    for (size_t i = 0, length = strlen(string), size; i < length; i += size ? size : 1) {
        size = character_size(string + i, length - i);
        if (!size)
            string[i] = '?';
    }
}
