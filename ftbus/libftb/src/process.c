/* Implements the fork handlers, and the flush at exit. */
#include "process.h"

#include "callbacks.h"
#include "host.h"
#include "identity.h"
#include "link.h"
#include "outbox.h"
#include "stream.h"

#define NO_AGENT_S 2.0
#define SILENT_AGENT_S 5.0
#define MAX_FLUSH_S 30.0

static _Thread_local bool locked_for_fork;
static uint64_t given_up_on; /* the outbox mark of the last flush that timed out */
static int flushing_threads;
static _Atomic pid_t owner; /* differs from getpid() in a child made without the fork handlers */

static void before_fork(void) {
    locked_for_fork = host_lock();
}

static void after_fork_in_parent(void) {
    if (locked_for_fork)
        host_unlock();
}

/* The child keeps its clients, to publish with. Subscriptions and events stay with the parent. */
static void after_fork_in_child(void) {
    if (!locked_for_fork)
        return;
    host_prepare_waits();
    link_abandon();
    outbox_reset();
    identity_reset();
    owner = getpid();
    flushing_threads = 0;
    for (struct client *client = clients; client; client = client->next) {
        callbacks_abandon(client);
        client_unsubscribe_all(client);
        stream_close(client);
        client->dropped = 0;
        client->leaving = false;
    }
    host_unlock();
}

static void prepare(void) {
    host_prepare_waits();
    outbox_reset();
    identity_reset();
    owner = getpid();
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

bool process_enter(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare);
    return host_lock();
}

void process_throttle(void) {
    while (outbox_is_half_full() && link_is_connected() &&
           host_wait(outbox_last_progress() + SILENT_AGENT_S))
        continue;
}

void process_flush(void) {
    uint64_t mark = outbox_mark();
    if (mark <= given_up_on || !outbox_holds_up_to(mark))
        return;
    double began = host_now();
    link_retry_now();
    flushing_threads++;
    while (outbox_holds_up_to(mark)) {
        double progress = outbox_last_progress() > began ? outbox_last_progress() : began;
        double timeout_s = link_is_connected() ? SILENT_AGENT_S : NO_AGENT_S;
        if (host_now() > began + MAX_FLUSH_S || !host_wait(progress + timeout_s)) {
            given_up_on = mark;
            break;
        }
    }
    flushing_threads--;
}

void process_leave_bus(void) {
    if (flushing_threads)
        return; /* the last of them will come here too */
    if (outbox_count()) {
        warn("the bus has not confirmed %zu event(s), which may be lost", outbox_count());
        outbox_reset();
    }
    link_stop();
}

/* Flushes at exit. A destructor runs after the host's own atexit handlers, which may publish. It
 * never runs sooner, since the library is linked with -z nodelete. */
__attribute__((destructor)) static void at_exit(void) {
    if (owner == getpid() && host_lock()) {
        process_flush();
        process_leave_bus();
        host_unlock();
    }
}
