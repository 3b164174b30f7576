/* What it takes to be a guest in somebody's process: one lock, quiet threads, and safe warnings.
 *
 * All of the library's state is under the one lock. Only host_wait, host_join and the calls that
 * say so give it up, and pointers to clients or subscriptions may be stale after them.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* False if this thread holds the lock already: a signal handler has interrupted a call. */
bool host_lock(void);
void host_unlock(void);

/* Waits for host_announce. False, at once, if host_now has passed the deadline. */
bool host_wait(double deadline);
void host_announce(void);

/* Call once before any wait, and again in a forked child, whose waiters are gone. */
void host_prepare_waits(void);

/* Starts a thread that takes none of the host's signals. */
bool host_spawn(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);
void host_join(pthread_t thread);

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
