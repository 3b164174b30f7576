/* Encodes and decodes base64, for which libc has no function. */
#include "base64.h"

#include <stdint.h>

static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

struct text base64_encode(char *to, const char *bytes, size_t size) {
    size_t length = 0;
    for (size_t i = 0; i < size; i += 3) {
        uint32_t group = 0;
        for (size_t j = i; j < i + 3; j++)
            group = group << 8 | (j < size ? (uint8_t)bytes[j] : 0);
        for (size_t j = 0; j < 4; j++)
            to[length++] = i + j <= size ? DIGITS[group >> (18 - 6 * j) & 63] : '=';
    }
    return (struct text){to, length};
}

void base64_decode(char *to, size_t room, struct text text) {
    uint32_t group = 0, bits = 0;
    for (size_t i = 0, size = 0; i < text.size && size < room; i++) {
        const char *digit = memchr(DIGITS, text.data[i], 64);
        if (!digit)
            return;
        group = group << 6 | (uint32_t)(digit - DIGITS);
        bits += 6;
        if (bits >= 8) {
            bits -= 8;
            to[size++] = (char)(group >> bits);
        }
    }
}
