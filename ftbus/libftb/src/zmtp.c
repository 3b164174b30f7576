/* Implements ZMTP's greeting and framing by hand, so that no rank has to load libzmq. */
#include "zmtp.h"

#include <errno.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define GREETING_BYTES 64
#define MAX_FRAME_BYTES (4 * 1024 * 1024)
#define READ_BYTES (64 * 1024)
#define LONG_SIZE_BYTES 8

enum { LONG_FRAME = 2, COMMAND_FRAME = 4 };

static const uint8_t GREETING[GREETING_BYTES] = {0xFF, [9] = 0x7F, 3, 0, 'N', 'U', 'L', 'L'};
static const char READY[] = "\5READY\13Socket-Type\0\0\0\6DEALER";

const char *zmtp_open(struct zmtp *zmtp, struct text path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!path.size || path.size >= sizeof address.sun_path)
        return "a socket's path has 1 to 107 bytes";
    memcpy(address.sun_path, path.data, path.size);
    if (path.data[0] == '@') /* ZeroMQ's spelling of an abstract address */
        address.sun_path[0] = '\0';
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + path.size);
    zmtp->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (zmtp->socket < 0 || connect(zmtp->socket, (struct sockaddr *)&address, size) < 0)
        return strerror(errno);
    buffer_add(&zmtp->out, GREETING, sizeof GREETING);
    buffer_add(&zmtp->out, (uint8_t[]){COMMAND_FRAME, sizeof READY - 1}, 2);
    buffer_add(&zmtp->out, READY, sizeof READY - 1);
    return NULL;
}

const char *zmtp_read(struct zmtp *zmtp) {
    buffer_drop_front(&zmtp->in, zmtp->taken);
    zmtp->taken = 0;
    if (!buffer_reserve(&zmtp->in, READ_BYTES))
        return strerror(ENOMEM);
    ssize_t size = recv(zmtp->socket, zmtp->in.data + zmtp->in.size, READ_BYTES, 0);
    if (size < 0)
        return errno == EAGAIN || errno == EINTR ? NULL : strerror(errno);
    zmtp->in.size += (size_t)size;
    return size ? NULL : "the connection closed";
}

const char *zmtp_write(struct zmtp *zmtp) {
    if (zmtp->out.failed)
        return strerror(ENOMEM);
    if (!zmtp->out.size)
        return NULL;
    ssize_t size = send(zmtp->socket, zmtp->out.data, zmtp->out.size, MSG_NOSIGNAL);
    if (size < 0)
        return errno == EAGAIN || errno == EINTR ? NULL : strerror(errno);
    buffer_drop_front(&zmtp->out, (size_t)size);
    return NULL;
}

void zmtp_close(struct zmtp *zmtp) {
    if (zmtp->socket >= 0)
        close(zmtp->socket);
    buffer_free(&zmtp->in);
    buffer_free(&zmtp->out);
    *zmtp = (struct zmtp){.socket = -1};
}

static const char *take_greeting(struct zmtp *zmtp) {
    const uint8_t *theirs = zmtp->in.data;
    if (zmtp->in.size < GREETING_BYTES)
        return NULL;
    if (theirs[0] != GREETING[0] || theirs[10] < GREETING[10] || memcmp(theirs + 12, "NULL", 5))
        return "what listens there is not ftbus";
    zmtp->greeted = true;
    zmtp->taken = GREETING_BYTES;
    return NULL;
}

const char *zmtp_next(struct zmtp *zmtp, struct value *messages) {
    const char *error = zmtp->greeted ? NULL : take_greeting(zmtp);
    *messages = (struct value){.kind = NIL};
    while (zmtp->greeted && zmtp->taken < zmtp->in.size) {
        const uint8_t *frame = zmtp->in.data + zmtp->taken;
        size_t left = zmtp->in.size - zmtp->taken;
        size_t head = 1 + (frame[0] & LONG_FRAME ? LONG_SIZE_BYTES : 1);
        uint64_t size = left < head ? 0 : get_big_endian(frame + 1, head - 1);
        if (size > MAX_FRAME_BYTES)
            return "it sent too large a frame";
        if (left < head + size)
            break;
        zmtp->taken += head + size;
        if (!(frame[0] & COMMAND_FRAME)) {
            *messages = unpack(frame + head, size);
            return messages->kind == ARRAY ? NULL : "it sent something unreadable";
        }
        zmtp->ready |= size >= 6 && memcmp(frame + head, READY, 6) == 0;
    }
    return error;
}

size_t message_begin(struct buffer *out, const char *type, size_t fields) {
    buffer_add(out, (uint8_t[1 + LONG_SIZE_BYTES]){LONG_FRAME}, 1 + LONG_SIZE_BYTES);
    size_t begun = out->size;
    pack_array(out, 1);
    pack_map(out, 1 + fields);
    pack_text_field(out, "t", text_of(type));
    return begun;
}

void message_end(struct buffer *out, size_t begun) {
    if (!out->failed)
        put_big_endian(out->data + begun - LONG_SIZE_BYTES, LONG_SIZE_BYTES, out->size - begun);
}
