/* Runs the thread that owns the process's one connection, and connects again whenever it fails. */
#pragma once

#include "text.h"

/* Starts the thread unless it is running, and has it look for work. */
void link_wake(void);

/* Wakes the thread for a new event in the outbox, unless a reply is about to wake it anyway. */
void link_wake_to_send(void);

/* Tries to connect now, and not at the end of the back-off. */
void link_retry_now(void);

/* Says goodbye to the bus and ends the thread. It releases the lock meanwhile. */
void link_stop(void);

/* Forgets the connection in a forked child, which has the socket but not the thread. */
void link_abandon(void);

bool link_is_starting(void); /* its first attempt has had no answer yet, and has not failed */
bool link_is_connected(void);
bool link_expects_broker(void); /* a broker is there, or the first attempt may still find one */

/* Returns the node's name, which is empty until an agent has told us. */
struct text link_node(void);
