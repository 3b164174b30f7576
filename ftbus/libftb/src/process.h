/* The library's life in its process: loading, forking, exiting, and waiting for the outbox. */
#pragma once

#include <stdbool.h>

/* Takes the lock for one of FTB's calls. False in a signal handler that has interrupted another. */
bool process_enter(void);

/* These give up the lock. None waits for long on an agent that has stopped taking events. */
void process_slow_flood(void);
void process_flush(void);
void process_leave_bus(void);
