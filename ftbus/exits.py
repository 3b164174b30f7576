"""Names the exit statuses with which ftbus ends a rank, and which the schedulers read."""

HARDWARE_FAULT = 75
EVACUATED = 76
PEER_FAILED = 77
