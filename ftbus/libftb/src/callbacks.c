#include "callbacks.h"

#include <stdlib.h>

#include "host.h"
#include "link.h"
#include "stream.h"

#define IDLE_S 3600

/* Apart from its client, which a callback may disconnect. */
struct caller {
    pthread_t thread;
    struct client *client; /* NULL once it is to stop */
    uint64_t subscription; /* whose callback is running */
    bool detached;
};

static _Thread_local struct caller *own;

static void call(struct caller *caller, struct delivery *delivery) {
    /* Chosen afresh, since an earlier callback may have unsubscribed. */
    struct subscription *taker = client_taker(caller->client, delivery, true);
    if (!taker) {
        client_deliver(caller->client, delivery);
        return;
    }
    callback_function *callback = taker->callback;
    void *argument = taker->argument;
    caller->subscription = taker->id;
    host_unlock();
    callback(&delivery->event, argument);
    host_lock();
    free(delivery);
    caller->subscription = 0;
    host_announce();
}

static void *run(void *argument) {
    struct caller *caller = own = argument;
    host_lock();
    while (caller->client) {
        struct backlog *waiting = &caller->client->to_call;
        if (waiting->count == CALLS_AHEAD)
            link_wake();
        if (waiting->count)
            call(caller, (struct delivery *)backlog_take(waiting, NULL, NULL));
        else
            host_wait(host_now() + IDLE_S);
    }
    if (caller->detached)
        free(caller);
    host_unlock();
    return NULL;
}

bool callbacks_start(struct client *client) {
    if (client->caller)
        return true;
    struct caller *caller = calloc(1, sizeof *caller);
    if (!caller || !host_spawn(&caller->thread, "ftb-callbacks", run, caller)) {
        free(caller);
        return false;
    }
    caller->client = client;
    client->caller = caller;
    return true;
}

static struct caller *dismiss(struct client *client) {
    struct caller *caller = client->caller;
    client->caller = NULL;
    if (caller) {
        caller->client = NULL;
        caller->detached = own;
    }
    return caller;
}

void callbacks_stop(struct client *client) {
    struct caller *caller = dismiss(client);
    if (!caller)
        return;
    host_announce();
    if (caller->detached) {
        pthread_detach(caller->thread);
    } else {
        host_join(caller->thread);
        free(caller);
    }
}

void callbacks_abandon(struct client *client) {
    struct caller *caller = dismiss(client);
    if (caller != own)
        free(caller);
}

bool callbacks_are_in(const struct client *client, uint64_t subscription) {
    return client->caller && client->caller != own && client->caller->subscription == subscription;
}
