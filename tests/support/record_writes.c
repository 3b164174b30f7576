/* Preloaded into a process, this logs what it does to the files of one folder, in order.
 *
 * RECORD_FOLDER names the folder, and RECORD_LOG the log. Each entry of the log is a line,
 * "OPERATION NAME OFFSET LENGTH", followed by LENGTH bytes. The folder's own name is ".".
 * These are all the calls by which SQLite changes a database, its journal or its write-ahead log.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static void record(const char *operation, const char *path, long offset, const void *data,
                   size_t length) {
    const char *folder = getenv("RECORD_FOLDER");
    size_t prefix = strlen(folder);
    if (strncmp(path, folder, prefix) != 0 || (path[prefix] != '/' && path[prefix] != '\0')) return;
    FILE *log = fopen(getenv("RECORD_LOG"), "a");
    fprintf(log, "%s %s %ld %zu\n", operation, path[prefix] ? path + prefix + 1 : ".", offset,
            length);
    fwrite(data, 1, length, log);
    fclose(log);
}

static void record_open_file(const char *operation, int descriptor, long offset, const void *data,
                             size_t length) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0) record(operation, path, offset, data, length);
}

ssize_t pwrite64(int descriptor, const void *data, size_t length, off64_t offset) {
    record_open_file("write", descriptor, offset, data, length);
    return REAL(pwrite64)(descriptor, data, length, offset);
}

int ftruncate64(int descriptor, off64_t size) {
    record_open_file("truncate", descriptor, size, "", 0);
    return REAL(ftruncate64)(descriptor, size);
}

int fsync(int descriptor) {
    record_open_file("sync", descriptor, 0, "", 0);
    return REAL(fsync)(descriptor);
}

int fdatasync(int descriptor) {
    record_open_file("sync", descriptor, 0, "", 0);
    return REAL(fdatasync)(descriptor);
}

int unlink(const char *path) {
    record("unlink", path, 0, "", 0);
    return REAL(unlink)(path);
}
