/* Handles the library's first use, fork and exit, and the waits for the outbox to drain. */
#pragma once

#include <stdbool.h>

/* Sets the library up on first use, and takes the lock as host_lock does. */
bool process_enter(void);

/* These three release the lock. None waits for long on an agent that has stopped taking events. */
void process_throttle(void);  /* waits while the outbox is more than half full */
void process_flush(void);     /* waits until all that was published so far is confirmed */
void process_leave_bus(void); /* drops what is unconfirmed, with a warning, and disconnects */
