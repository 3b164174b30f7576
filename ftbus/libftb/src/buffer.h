/* A growable byte buffer. It remembers running out of memory, so a writer checks once, at the
 * end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct buffer {
    uint8_t *data;
    size_t size, capacity;
    bool failed;
};

/* Makes room for `more` bytes after the present ones. */
bool buffer_reserve(struct buffer *buffer, size_t more);
void buffer_add(struct buffer *buffer, const void *data, size_t size);
void buffer_add_text(struct buffer *buffer, const char *text);
void buffer_drop_front(struct buffer *buffer, size_t size);
void buffer_free(struct buffer *buffer);

void put_big_endian(uint8_t *bytes, size_t width, uint64_t number);
uint64_t get_big_endian(const uint8_t *bytes, size_t width);
