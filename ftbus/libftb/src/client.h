/* The process's clients, their subscriptions, and which of those gets an event. */
#pragma once

#include "backlog.h"
#include "schema.h"

typedef int callback_function(FTB_receive_event_t *, void *);

struct subscription {
    struct subscription *next;
    uint64_t id;
    FTB_event_t filter;
    callback_function *callback; /* NULL: it is polled */
    void *argument;
    /* Where it begins: after the head of the log, if the broker names that while FTB_Subscribe
     * is still waiting, and otherwise at the time of the call, on the bus's clock. */
    bool awaited, begun;
    uint64_t after;
    double made, since;
    uint64_t issued_before; /* our own earlier events may reach the log later than that */
};

struct delivery {
    struct entry entry;
    uint64_t seq;
    double stored;
    FTB_receive_event_t event;
};

/* How far a client has read the bus's log. stream.c keeps it up to date. */
struct stream {
    uint64_t id;       /* 0 while the stream is not open */
    char log[256];     /* the log's id, or empty before the broker has first answered */
    uint64_t position; /* the last seq that was read in that log */
    size_t owed_bytes; /* received, and not yet given back to the broker as credit */
};

/* All that the library keeps for one FTB_Connect. */
struct client {
    struct client *next;
    FTB_client_handle_t handle;
    FTB_receive_event_t blank; /* what all its events share, and the latest seqnum */
    int style;                 /* FTB_SUBSCRIPTION_POLLING and _NOTIFY, as flags */
    bool leaving;
    struct schema schema;
    struct subscription *subscriptions; /* earliest first */
    struct stream stream;
    struct backlog to_poll, to_call;
    size_t polling_room, dropped;
    struct caller *caller;
};

extern struct client *clients;

/* These two return FTB's codes. */
int client_add(const FTB_client_t *info, FTB_client_handle_t *handle);
int client_find(const FTB_client_handle_t *handle, struct client **client);
void client_remove(struct client *client);

/* Keeps a copy. NULL if there is no memory. */
struct subscription *client_subscribe(struct client *client, const struct subscription *wanted);
struct subscription *client_subscription(const struct client *client, uint64_t id);
void client_unsubscribe(struct client *client, struct subscription *subscription);
void client_unsubscribe_all(struct client *client);

/* The earliest subscription that takes the event, among those with or without a callback. */
struct subscription *client_taker(const struct client *client, const struct delivery *delivery,
                                  bool with_callback);

/* Queues the delivery for a callback, or else for polling, or else frees it. */
void client_deliver(struct client *client, struct delivery *delivery);

bool client_poll(struct client *client, const FTB_event_t *filter, FTB_receive_event_t *event);
