/* Payloads on the bus hold only what JSON can, so bytes travel in base64 (RFC 4648). */
#pragma once

#include "text.h"

#define BASE64_SIZE(bytes) (((bytes) + 2) / 3 * 4)

struct text base64_encode(char *to, const char *bytes, size_t size);

/* Stops at the padding, at a character that does not belong, or when `room` is used up. */
void base64_decode(char *to, size_t room, struct text text);
