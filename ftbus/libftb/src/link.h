/* The thread that keeps the process's one connection: it connects, and starts again for ever. */
#pragma once

#include "text.h"

/* Starts the thread unless it runs, and has it look for work. */
void link_wake(void);

/* As link_wake, after an event has joined the outbox. */
void link_wake_to_send(void);

/* Tries again now, rather than at the end of a pause. */
void link_hurry(void);

/* Says goodbye, and ends the thread. Gives up the lock meanwhile. */
void link_stop(void);

/* In a forked child, which has the sockets but not the thread. */
void link_abandon(void);

bool link_is_starting(void); /* its first attempt has had no answer yet, and has not failed */
bool link_is_connected(void);
bool link_expects_broker(void);

/* Empty if no agent has told us. */
struct text link_node(void);
