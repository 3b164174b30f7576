/* Writes and reads MessagePack by hand, so that libftb needs no library but libc. */
#include "msgpack.h"

enum {
    FIX_MAP = 0x80,
    FIX_ARRAY = 0x90,
    FIX_STR = 0xA0,
    TAG_NIL = 0xC0,
    TAG_FALSE = 0xC2,
    TAG_TRUE = 0xC3,
    BIN_8 = 0xC4,
    BIN_32 = 0xC6,
    FLOAT_32 = 0xCA,
    FLOAT_64 = 0xCB,
    UINT_8 = 0xCC,
    UINT_16 = 0xCD,
    UINT_32 = 0xCE,
    UINT_64 = 0xCF,
    INT_8 = 0xD0,
    INT_64 = 0xD3,
    STR_8 = 0xD9,
    STR_32 = 0xDB,
    ARRAY_16 = 0xDC,
    ARRAY_32 = 0xDD,
    MAP_16 = 0xDE,
    MAP_32 = 0xDF,
    FIX_NEGATIVE = 0xE0,
};

static void pack_head(struct buffer *out, size_t tag, size_t width, uint64_t number) {
    uint8_t head[9] = {(uint8_t)tag};
    put_big_endian(head + 1, width, number);
    buffer_add(out, head, 1 + width);
}

/* Packs a length: inside the `fixed` tag if it is less than `below`, and else after the `wide`
 * tag. */
static void pack_size(struct buffer *out, size_t size, size_t fixed, size_t below, size_t wide) {
    if (size < below)
        pack_head(out, fixed | size, 0, 0);
    else
        pack_head(out, wide, 4, size);
}

void pack_map(struct buffer *out, size_t pairs) {
    pack_size(out, pairs, FIX_MAP, 16, MAP_32);
}

void pack_array(struct buffer *out, size_t items) {
    pack_size(out, items, FIX_ARRAY, 16, ARRAY_32);
}

void pack_text(struct buffer *out, struct text text) {
    pack_size(out, text.size, FIX_STR, 32, STR_32);
    buffer_add(out, text.data, text.size);
}

void pack_bytes(struct buffer *out, const void *data, size_t size) {
    pack_head(out, BIN_32, 4, size);
    buffer_add(out, data, size);
}

void pack_uint(struct buffer *out, uint64_t count) {
    if (count < FIX_MAP)
        pack_head(out, count, 0, 0);
    else if (count <= UINT16_MAX)
        pack_head(out, UINT_16, 2, count);
    else if (count <= UINT32_MAX)
        pack_head(out, UINT_32, 4, count);
    else
        pack_head(out, UINT_64, 8, count);
}

void pack_key(struct buffer *out, const char *key) {
    pack_text(out, text_of(key));
}

void pack_text_field(struct buffer *out, const char *key, struct text text) {
    pack_key(out, key);
    pack_text(out, text);
}

void pack_uint_field(struct buffer *out, const char *key, uint64_t count) {
    pack_key(out, key);
    pack_uint(out, count);
}

void pack_float_field(struct buffer *out, const char *key, double real) {
    uint64_t bits;
    memcpy(&bits, &real, sizeof bits);
    pack_key(out, key);
    pack_head(out, FLOAT_64, 8, bits);
}

/* The start of a value: its kind, and a number that is in the tag or in the `width` bytes after
 * it. */
struct head {
    enum value_kind kind;
    size_t width;
    uint64_t number;
};

static bool read_tag(uint8_t tag, struct head *head) {
    static const struct {
        uint8_t first, last, first_width; /* the width doubles from each tag to the next */
        enum value_kind kind;
    } families[] = {
        {0, FIX_MAP - 1, 0, UNSIGNED},    {FIX_STR, TAG_NIL - 1, 0, TEXT},
        {FIX_MAP, FIX_ARRAY - 1, 0, MAP}, {FIX_ARRAY, FIX_STR - 1, 0, ARRAY},
        {TAG_NIL, TAG_NIL, 0, NIL},       {TAG_FALSE, TAG_TRUE, 0, BOOLEAN},
        {BIN_8, BIN_32, 1, BYTES},        {FLOAT_32, FLOAT_64, 4, REAL},
        {UINT_8, UINT_64, 1, UNSIGNED},   {INT_8, INT_64, 1, NEGATIVE},
        {STR_8, STR_32, 1, TEXT},         {ARRAY_16, ARRAY_32, 2, ARRAY},
        {MAP_16, MAP_32, 2, MAP},         {FIX_NEGATIVE, 0xFF, 0, NEGATIVE},
    };
    for (size_t i = 0; i < sizeof families / sizeof *families; i++) {
        if (tag >= families[i].first && tag <= families[i].last) {
            size_t place = (size_t)(tag - families[i].first), width = families[i].first_width;
            *head = (struct head){families[i].kind, width ? width << place : 0, place};
            return true;
        }
    }
    return false;
}

static bool advance(struct value *input, uint64_t size) {
    if (size > input->size)
        return false;
    input->data += size;
    input->size -= size;
    return true;
}

static bool read_head(struct value *input, struct head *head) {
    const uint8_t *start = input->data;
    if (!input->size || !read_tag(*start, head) || !advance(input, 1 + head->width))
        return false;
    if (head->width)
        head->number = get_big_endian(start + 1, head->width);
    if (head->kind == NEGATIVE) {
        uint64_t sign = UINT64_C(1) << (head->width ? 8 * head->width - 1 : 5);
        if (head->width && !(head->number & sign))
            head->kind = UNSIGNED;
        else
            head->number |= -sign;
    }
    return true;
}

/* Skips a value's contents. It does not recurse, so no depth of nesting can overflow the stack. */
static bool skip_contents(struct value *input, struct head head) {
    for (uint64_t pending = 0;; pending--) {
        if (head.kind == ARRAY || head.kind == MAP)
            pending += head.kind == MAP ? 2 * head.number : head.number;
        else if ((head.kind == TEXT || head.kind == BYTES) && !advance(input, head.number))
            return false;
        if (!pending)
            return true;
        if (!read_head(input, &head))
            return false;
    }
}

static double real_of(struct head head) {
    float narrow;
    double wide;
    memcpy(&narrow, &(uint32_t){(uint32_t)head.number}, sizeof narrow);
    memcpy(&wide, &head.number, sizeof wide);
    return head.width == 4 ? narrow : wide;
}

bool value_next(struct value *container, struct value *item) {
    struct head head;
    *item = (struct value){.kind = NIL};
    if ((container->kind != ARRAY && container->kind != MAP) || !read_head(container, &head))
        return false;
    const uint8_t *contents = container->data;
    if (!skip_contents(container, head))
        return false;
    item->kind = head.kind;
    item->data = contents;
    item->size = (size_t)(container->data - contents);
    if (head.kind == BOOLEAN || head.kind == UNSIGNED || head.kind == NEGATIVE)
        item->count = head.number;
    if (head.kind == UNSIGNED || head.kind == REAL)
        item->real = head.kind == REAL ? real_of(head) : (double)head.number;
    return true;
}

struct value unpack(const uint8_t *data, size_t size) {
    struct value input = {.kind = ARRAY, .data = data, .size = size}, value;
    value_next(&input, &value);
    return value;
}

struct value value_at(struct value map, const char *key) {
    struct value name, value;
    while (map.kind == MAP && value_next(&map, &name) && value_next(&map, &value))
        if (text_is(value_text(name), key))
            return value;
    return (struct value){.kind = NIL};
}

struct text value_text(struct value value) {
    return value.kind == TEXT ? (struct text){(const char *)value.data, value.size} : text_of("");
}

struct text value_text_at(struct value map, const char *key) {
    return value_text(value_at(map, key));
}
