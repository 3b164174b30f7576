/* Implements the growable buffer, and the big-endian numbers of MessagePack and ZMTP. */
#include "buffer.h"

#include <stdlib.h>
#include <string.h>

#define MIN_CAPACITY 1024

bool buffer_reserve(struct buffer *buffer, size_t more) {
    if (!buffer->failed && buffer->capacity - buffer->size < more) {
        size_t capacity = buffer->size * 2 + more + MIN_CAPACITY;
        uint8_t *data = realloc(buffer->data, capacity);
        if (data) {
            buffer->data = data;
            buffer->capacity = capacity;
        }
        buffer->failed = !data;
    }
    return !buffer->failed;
}

void buffer_add(struct buffer *buffer, const void *data, size_t size) {
    if (size && buffer_reserve(buffer, size)) {
        memcpy(buffer->data + buffer->size, data, size);
        buffer->size += size;
    }
}

void buffer_add_text(struct buffer *buffer, const char *text) {
    buffer_add(buffer, text, strlen(text));
}

void buffer_drop_front(struct buffer *buffer, size_t size) {
    if (size) {
        buffer->size -= size;
        memmove(buffer->data, buffer->data + size, buffer->size);
    }
}

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}

void put_big_endian(uint8_t *bytes, size_t width, uint64_t number) {
    for (; width; number >>= 8)
        bytes[--width] = (uint8_t)number;
}

uint64_t get_big_endian(const uint8_t *bytes, size_t width) {
    uint64_t number = 0;
    for (size_t i = 0; i < width; i++)
        number = number << 8 | bytes[i];
    return number;
}
