/* Implements the lock, threads, clocks and warnings on pthreads and Linux. */
#include "host.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "text.h"

#define GETRANDOM_NONBLOCK 1

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed;
static _Thread_local volatile sig_atomic_t holding;
static _Thread_local int cancel_state;

bool host_lock(void) {
    if (holding)
        return false;
    holding = true;
    /* A thread that was cancelled in one of our waits would die with the lock. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&lock);
    return true;
}

void host_unlock(void) {
    int state = cancel_state;
    pthread_mutex_unlock(&lock);
    holding = false;
    pthread_setcancelstate(state, &state);
}

void host_prepare_waits(void) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&changed, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool host_wait(double deadline) {
    if (host_now() >= deadline)
        return false;
    time_t seconds = (time_t)deadline;
    struct timespec until = {seconds, (long)((deadline - (double)seconds) * 1e9)};
    pthread_cond_timedwait(&changed, &lock, &until);
    return true;
}

void host_broadcast(void) {
    pthread_cond_broadcast(&changed);
}

bool host_spawn(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    /* A crash in a callback must still reach the host's handler. */
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++)
        sigdelset(&blocked, crashes[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        WARN_ONCE("cannot start a thread: %s", strerror(error));
    else
        pthread_setname_np(*thread, name);
    return !error;
}

void host_join(pthread_t thread) {
    pthread_mutex_unlock(&lock);
    pthread_join(thread, NULL);
    pthread_mutex_lock(&lock);
}

static double read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

double host_now(void) {
    return read_clock(CLOCK_MONOTONIC);
}

double host_unix_time(void) {
    return read_clock(CLOCK_REALTIME);
}

uint64_t host_random(void) {
    uint64_t number = 0;
    if (syscall(SYS_getrandom, &number, sizeof number, GETRANDOM_NONBLOCK) == sizeof number)
        return number;
    return (uint64_t)(host_unix_time() * 1e9) * UINT64_C(0x9E3779B97F4A7C15) + (uint64_t)getpid();
}

/* Writes with SIGPIPE blocked, and discards the signal if this write raised it. */
static void write_without_sigpipe(int descriptor, const char *data, size_t size) {
    sigset_t broken, before, pending;
    sigemptyset(&broken);
    sigaddset(&broken, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken, &before);
    sigpending(&pending);
    if (write(descriptor, data, size) < 0 && errno == EPIPE && !sigismember(&pending, SIGPIPE))
        sigtimedwait(&broken, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void warn(const char *format, ...) {
    char line[512] = "libftb: ";
    size_t size = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + size, sizeof line - size, format, arguments);
    va_end(arguments);
    text_sanitize(line);
    size = strlen(line);
    line[size] = '\n';
    struct pollfd errors = {STDERR_FILENO, POLLOUT, 0};
    if (poll(&errors, 1, 0) == 1 && errors.revents & POLLOUT)
        write_without_sigpipe(STDERR_FILENO, line, size + 1);
}
