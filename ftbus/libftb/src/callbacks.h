/* Runs a client's callbacks on a thread of its own, one at a time and without the lock. */
#pragma once

#include "client.h"

/* Starts the client's thread unless it is running. Returns false if that fails. */
bool callbacks_start(struct client *client);

/* Stops the thread, and releases the lock until a running callback has returned. A call from a
 * callback does not wait, since two that disconnect each other would wait for ever. */
void callbacks_stop(struct client *client);

/* Forgets the thread in a forked child, where it does not exist. */
void callbacks_abandon(struct client *client);

/* Says whether this subscription's callback is running on another thread. */
bool callbacks_are_in(const struct client *client, uint64_t subscription);
