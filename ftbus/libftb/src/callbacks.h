/* A client's thread for callbacks, which runs them one at a time and without the lock. */
#pragma once

#include "client.h"

/* Starts the thread unless it runs. */
bool callbacks_start(struct client *client);

/* Gives up the lock until a running callback has returned. A callback's own call does not wait,
 * since two that disconnect each other would wait for ever. */
void callbacks_stop(struct client *client);

/* In a forked child. */
void callbacks_abandon(struct client *client);

/* Whether this subscription's callback is running on another thread. */
bool callbacks_are_in(const struct client *client, uint64_t subscription);
