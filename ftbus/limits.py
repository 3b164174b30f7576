"""The stated limits. Clients check them too, so that a refusal needs no round trip."""

EVENT_BYTES = 64 * 1024
PAYLOAD_DEPTH = 16
WORD_CHARS = 63  # of a space, and of an event's name
NAME_CHARS = 255
CONDITION_CHARS = 1024
RANKS = 2**31
RANKS_PER_NODE = 4096  # of one attempt, so that an event which lists them all is within its limit

FILTER_CHARS = 2048
FILTER_TERMS = 10

LEASE_SECONDS = 3600

FILE_BYTES = 2**20  # of settings, queues, policies, schemas, keys and certificates
DATA_FILE_BYTES = 512 * 2**20  # of rank tables, traces, and files of events
DOCUMENT_DEPTH = 100  # of JSON and TOML
NUMBER_DIGITS = 100

FRAME_BYTES = 1024 * 1024
FRAME_MESSAGES = 1024
BATCH_EVENTS = 256
BATCH_BYTES = 256 * 1024
# Events that one producer may have sent and not yet seen acknowledged.
WINDOW_EVENTS = 1024
# Bytes that the broker sends to one subscription or watch ahead of its reader.
CREDIT_BYTES = 256 * 1024

STREAMS_PER_CLIENT = 256
DURABLES_PER_USER = 1024
CONDITIONS_PER_USER = 10_000
CONDITION_BYTES_PER_USER = 16 * 2**20
# A local user may have this much more for each node that it has a condition on, such as a binding.
CONDITIONS_PER_USER_NODE = 64
CONDITION_BYTES_PER_USER_NODE = 64 * 1024
LEASES_PER_USER = 1024
LOCAL_CLIENTS_PER_USER = 256
# A little more, so that the client that is one too many can connect and be told so.
LOCAL_CONNECTIONS_PER_USER = 320

# Of its limit on open files, a daemon keeps this many from its clients, or half if that is less.
RESERVED_FILES = 256
# Bytes that may wait for all of one user's connections to a Unix socket to read them.
UNSENT_BYTES_PER_USER = 128 * 2**20
# Bytes that libzmq may hold of one TCP connection. Whole messages come to about half of it.
TCP_UNREAD_BYTES = 32 * 2**20
