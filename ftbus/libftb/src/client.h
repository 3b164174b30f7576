/* Keeps the process's clients and their subscriptions, and decides which of those gets an event.
 *
 * Nothing here talks to the bus. Whoever changes a client's subscriptions calls stream_close next.
 */
#pragma once

#include "backlog.h"
#include "schema.h"

/* With this many events waiting for its callbacks, a client leaves further ones on the bus. */
#define MAX_QUEUED_CALLBACKS 1024

typedef int callback_function(FTB_receive_event_t *, void *);

/* All that the library keeps for one FTB_Subscribe. */
struct subscription {
    struct subscription *next;
    uint64_t id;
    FTB_event_t filter;
    callback_function *callback; /* NULL if the subscription is polled */
    void *argument;
    /* If the broker answers while FTB_Subscribe is still waiting, the subscription begins after
     * the log's last event. Otherwise it begins at the time of the call. */
    bool awaited;       /* FTB_Subscribe is waiting for that answer */
    bool begun;         /* the answer has come */
    uint64_t after;     /* it accepts only events with a higher seq */
    double made, since; /* the time of the call, by host_now and on the bus's clock */
    /* This process's earlier events are skipped by count, since they may be stored later. */
    uint64_t issued_before;
};

/* An event from the bus, while it waits for a callback or a poll. */
struct delivery {
    struct entry entry;
    uint64_t seq;
    double stored;
    FTB_receive_event_t event;
};

/* How far a client has read the bus's log. stream.c keeps it up to date. */
struct stream {
    uint64_t id;        /* 0 while the stream is not open */
    char log[256];      /* the log's id, or empty before the broker has first answered */
    uint64_t position;  /* the last seq that was read in that log */
    size_t owed_credit; /* bytes received, and not yet given back to the broker as credit */
};

/* All that the library keeps for one FTB_Connect. */
struct client {
    struct client *next;
    FTB_client_handle_t handle;
    FTB_receive_event_t prototype; /* what all its events share, and the latest seqnum */
    int style;                     /* FTB_SUBSCRIPTION_POLLING and _NOTIFY, as flags */
    bool leaving;                  /* FTB_Disconnect has begun */
    struct schema schema;
    struct subscription *subscriptions; /* earliest first */
    struct stream stream;
    struct backlog poll_queue, callback_queue;
    size_t poll_capacity, dropped;
    struct worker *worker; /* its callback thread, which belongs to callbacks.c */
};

extern struct client *clients;

/* These two return FTB_SUCCESS, or one of FTB's error codes. */
int client_add(const FTB_client_t *info, FTB_client_handle_t *handle);
int client_find(const FTB_client_handle_t *handle, struct client **client);
void client_remove(struct client *client);

/* Adds a copy of `wanted` to the client's subscriptions. Returns NULL if there is no memory. */
struct subscription *client_subscribe(struct client *client, const struct subscription *wanted);
struct subscription *client_subscription(const struct client *client, uint64_t id);
void client_unsubscribe(struct client *client, struct subscription *subscription);
void client_unsubscribe_all(struct client *client);

/* Returns the earliest subscription that accepts the event, among those with a callback or among
 * those without. Returns NULL if there is none. */
struct subscription *client_match(const struct client *client, const struct delivery *delivery,
                                  bool with_callback);

/* Queues the delivery for a callback, or else for polling, or else frees it. */
void client_deliver(struct client *client, struct delivery *delivery);

/* Takes the oldest queued event that matches the filter. Returns false if there is none. */
bool client_poll(struct client *client, const FTB_event_t *filter, FTB_receive_event_t *event);
