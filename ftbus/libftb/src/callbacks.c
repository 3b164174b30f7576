/* Implements the callback threads. A callback may make any FTB call, even FTB_Disconnect. */
#include "callbacks.h"

#include <stdlib.h>

#include "host.h"
#include "link.h"

#define IDLE_S 3600

/* The state of one callback thread. It is allocated apart from its client, because a callback
 * may disconnect that client and so free it. */
struct worker {
    pthread_t thread;
    struct client *client; /* NULL once it is to stop */
    uint64_t subscription; /* whose callback is running */
    bool detached;
};

static _Thread_local struct worker *self; /* NULL unless this is a callback thread */

/* Runs the callback for one event, and releases the lock meanwhile. */
static void call(struct worker *worker, struct delivery *delivery) {
    /* Match again, since an earlier callback may have unsubscribed. */
    struct subscription *match = client_match(worker->client, delivery, true);
    if (!match) {
        client_deliver(worker->client, delivery);
        return;
    }
    callback_function *callback = match->callback;
    void *argument = match->argument;
    worker->subscription = match->id;
    host_unlock();
    callback(&delivery->event, argument);
    host_lock();
    free(delivery);
    worker->subscription = 0;
    host_broadcast();
}

static void *run(void *argument) {
    struct worker *worker = self = argument;
    host_lock();
    while (worker->client) {
        struct backlog *waiting = &worker->client->callback_queue;
        if (waiting->count == MAX_QUEUED_CALLBACKS)
            link_wake(); /* there is room again, so the stream can get more credit */
        if (waiting->count)
            call(worker, backlog_take(waiting, NULL, NULL));
        else
            host_wait(host_now() + IDLE_S);
    }
    if (worker->detached)
        free(worker);
    host_unlock();
    return NULL;
}

bool callbacks_start(struct client *client) {
    if (client->worker)
        return true;
    struct worker *worker = calloc(1, sizeof *worker);
    if (!worker || !host_spawn(&worker->thread, "ftb-callbacks", run, worker)) {
        free(worker);
        return false;
    }
    worker->client = client;
    client->worker = worker;
    return true;
}

/* Tells the client's worker to stop, and returns it. If a callback made this call, nobody will
 * join the worker, so it is marked to free itself. */
static struct worker *disown(struct client *client) {
    struct worker *worker = client->worker;
    client->worker = NULL;
    if (worker) {
        worker->client = NULL;
        worker->detached = self;
    }
    return worker;
}

void callbacks_stop(struct client *client) {
    struct worker *worker = disown(client);
    if (!worker)
        return;
    host_broadcast();
    if (worker->detached) {
        pthread_detach(worker->thread);
    } else {
        host_join(worker->thread);
        free(worker);
    }
}

void callbacks_abandon(struct client *client) {
    struct worker *worker = disown(client);
    if (worker != self)
        free(worker);
}

bool callbacks_are_in(const struct client *client, uint64_t subscription) {
    return client->worker && client->worker != self && client->worker->subscription == subscription;
}
