/* As much of MessagePack as the bus uses. The reader copies nothing, and trusts no length. */
#pragma once

#include "buffer.h"
#include "text.h"

void pack_map(struct buffer *out, size_t pairs);
void pack_array(struct buffer *out, size_t items);
void pack_text(struct buffer *out, struct text text);
void pack_bytes(struct buffer *out, const void *data, size_t size);
void pack_uint(struct buffer *out, uint64_t count);

/* These pack a map's key, alone or with its value. */
void pack_key(struct buffer *out, const char *key);
void pack_text_field(struct buffer *out, const char *key, struct text text);
void pack_uint_field(struct buffer *out, const char *key, uint64_t count);
void pack_float_field(struct buffer *out, const char *key, double real);

enum value_kind { NIL, BOOLEAN, UNSIGNED, NEGATIVE, REAL, TEXT, BYTES, ARRAY, MAP };

/* Whatever is absent or malformed reads as NIL, whose numbers are 0 and whose text is empty. */
struct value {
    enum value_kind kind;
    uint64_t count;      /* a BOOLEAN or UNSIGNED, or a NEGATIVE in two's complement */
    double real;         /* a REAL or UNSIGNED */
    const uint8_t *data; /* the contents of the other kinds */
    size_t size;
};

struct value unpack(const uint8_t *data, size_t size);

/* Takes the next item off an array, or the next key or value off a map. */
bool value_next(struct value *container, struct value *item);

/* Looks a key up in a map. */
struct value value_at(struct value map, const char *key);

struct text value_text(struct value value);
struct text value_text_at(struct value map, const char *key);
