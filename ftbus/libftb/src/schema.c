/* Keeps a client's declared events, and parses FTB's schema files. */
#include "schema.h"

#include <errno.h>
#include <fcntl.h>

#include "buffer.h"
#include "host.h"

#define MAX_FILE_BYTES (1024 * 1024)
#define READ_BYTES 4096
#define UTF8_BOM "\xEF\xBB\xBF"

const FTB_event_info_t *schema_find(const struct schema *schema, struct text name) {
    for (size_t i = 0; i < schema->count; i++)
        if (text_same(name, FIELD(schema->events[i].event_name)))
            return &schema->events[i];
    return NULL;
}

int schema_add(struct schema *schema, struct text name, struct text severity) {
    if (!is_event_name(name) || severity_named(severity) == SEVERITIES)
        return FTB_ERR_INVALID_FIELD;
    const FTB_event_info_t *known = schema_find(schema, name);
    if (known) {
        /* The original takes a repeat, and an error from here would fail MPI_Init. */
        if (!text_same(severity, FIELD(known->severity)))
            warn("%s is declared twice; it stays %s", known->event_name, known->severity);
        return FTB_SUCCESS;
    }
    if (schema->count == MAX_DECLARED)
        return FTB_ERR_GENERAL;
    FTB_event_info_t *added = &schema->events[schema->count++];
    SET_FIELD(added->event_name, name);
    SET_FIELD(added->severity, severity);
    return FTB_SUCCESS;
}

struct reader {
    const char *path, *next;
    int line;
};

/* Returns the next word, skipping comments. It is empty at the end of the file. */
static struct text next_token(struct reader *reader) {
    for (;; reader->next++) {
        if (*reader->next == '#')
            reader->next += strcspn(reader->next, "\r\n");
        struct text token = {reader->next, strcspn(reader->next, " \t\r\n\v\f,#")};
        if (token.size || !*reader->next) {
            reader->next += token.size;
            return token;
        }
        reader->line += *reader->next == '\n';
    }
}

/* Warns about the reader's present line, and returns `code`. */
static int warn_at(const struct reader *reader, int code, const char *what, struct text token) {
    warn("%s, line %d: %s%.*s", reader->path, reader->line, what, (int)token.size, token.data);
    return code;
}

static int read_block(struct schema *schema, struct reader *reader, struct text space) {
    if (!text_same(next_token(reader), space))
        return warn_at(reader, FTB_ERR_INVALID_SCHEMA_FILE, "expected the space ", space);
    for (struct text name; !text_is(name = next_token(reader), "end");) {
        struct text severity = next_token(reader);
        if (!severity.size)
            return warn_at(reader, FTB_ERR_INVALID_SCHEMA_FILE, "expected ", text_of("`end`"));
        int code = schema_add(schema, name, severity);
        if (code == FTB_ERR_INVALID_FIELD)
            return warn_at(reader, code, "bad name or severity for the event ", name);
        if (code)
            return warn_at(reader, code, "too many events, from ", name);
    }
    return FTB_SUCCESS;
}

static int read_blocks(struct schema *schema, struct reader *reader, struct text space) {
    bool found = false, straying = false;
    if (strncmp(reader->next, UTF8_BOM, strlen(UTF8_BOM)) == 0)
        reader->next += strlen(UTF8_BOM);
    for (struct text token; (token = next_token(reader)).size;) {
        bool stray = !text_is(token, "start");
        int code = stray ? FTB_SUCCESS : read_block(schema, reader, space);
        if (code)
            return code;
        if (stray && !straying)
            warn_at(reader, FTB_SUCCESS, "ignoring what is outside start and end, from ", token);
        found |= !stray;
        straying = stray;
    }
    return found ? FTB_SUCCESS
                 : warn_at(reader, FTB_ERR_INVALID_SCHEMA_FILE, "expected ", text_of("`start`"));
}

/* Reads the file into `content` as a string. Returns an error, or NULL. */
static const char *read_file(const char *path, struct buffer *content) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (file < 0)
        return strerror(errno);
    char chunk[READ_BYTES];
    ssize_t size = 0;
    while (content->size <= MAX_FILE_BYTES && !content->failed &&
           (size = read(file, chunk, sizeof chunk)) > 0)
        buffer_add(content, chunk, (size_t)size);
    int error = errno;
    close(file);
    buffer_add(content, "", 1);
    if (size < 0 || content->failed)
        return strerror(content->failed ? ENOMEM : error);
    if (size > 0)
        return "it is too large for a schema";
    return strlen((char *)content->data) + 1 < content->size ? "save it as UTF-8 text" : NULL;
}

int schema_add_file(struct schema *schema, const char *path, struct text space) {
    struct buffer content = {0};
    int code = FTB_ERR_INVALID_SCHEMA_FILE;
    const char *error = read_file(path, &content);
    if (error)
        warn("cannot read %s: %s", path, error);
    else
        code = read_blocks(schema, &(struct reader){path, (char *)content.data, 1}, space);
    buffer_free(&content);
    return code;
}
