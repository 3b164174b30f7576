/* Lets the library run in another program, the host, without disturbing it.
 *
 * It provides one lock, threads that take none of the host's signals, and warnings that never
 * block. All of the library's state is under that lock. Only host_wait, host_join and the calls
 * that say so release it, and pointers to clients or subscriptions may be stale after them.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* Takes the lock. Returns false if this thread holds it already, which means that a signal
 * handler has interrupted one of our calls. */
bool host_lock(void);
void host_unlock(void);

/* Releases the lock until host_broadcast or the deadline. Returns false, without waiting, if the
 * deadline has passed already. */
bool host_wait(double deadline);
void host_broadcast(void);

/* Call once before any wait, and again in a forked child, whose waiters are gone. */
void host_prepare_waits(void);

/* Starts a thread that takes none of the host's signals. */
bool host_spawn(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);
void host_join(pthread_t thread);

/* Returns seconds on the monotonic clock, which all deadlines use. */
double host_now(void);

double host_unix_time(void);
uint64_t host_random(void);

/* Writes a line to standard error, unless that would block. */
void warn(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define WARN_ONCE(...)                                                                             \
    do {                                                                                           \
        static bool warned;                                                                        \
        if (!warned)                                                                               \
            warn(__VA_ARGS__);                                                                     \
        warned = true;                                                                             \
    } while (0)
