"""The names under which the built-in scheduler keeps its state on the bus. None may change.

| condition               | held open by                                       | written by      |
|-------------------------|----------------------------------------------------|-----------------|
| `job/NAME`              | JOB_SUBMITTED                                      | the user        |
| `attempt/NAME`          | JOB_WAITING or JOB_STARTED                         | the scheduler   |
| `stop/NAME`             | JOB_STOPPING                                       | either of those |
| `heartbeat/NAME`        | JOB_HEARTBEAT                                      | a client        |
| `request/NAME/ATTEMPT`  | CONTAINERS_REQUESTED                               | a client        |
| `grant/NAME/ATTEMPT`    | JOB_WAITING, CONTAINERS_GRANTED or CONTAINERS_LOST | the scheduler   |
| `order/NAME/ATTEMPT`    | RANKS_ORDERED, on each node                        | the scheduler   |
| `ranks/NAME/ATTEMPT`    | RANKS_REPORTED, on each node                       | its agent       |
| `remembered/...`        | ORDER_REMEMBERED, on a node, after a restore       | its agent       |
| `queues`                | QUEUES_CONFIGURED                                  | the scheduler   |

Each step of a job replaces one condition, so no crash can leave half of it done.

An attempt's name, such as `5-4829130002`, has three parts: the place of the submission in the log,
six digits that stand for the log's id, and a count. A restored or wiped log hands out the same
places and counts again, so only the log's digits keep a name from being used twice. The first
release wrote `5-2`. Its commands and clients read any digits there, and nothing else.
"""

import zlib

from ftbus_agents.fleet.names import ConditionFamily

JOB = ConditionFamily("job/")
ATTEMPT = ConditionFamily("attempt/")
STOP = ConditionFamily("stop/")
HEARTBEAT = ConditionFamily("heartbeat/")
REQUEST = ConditionFamily("request/")
GRANT = ConditionFamily("grant/")
ORDER = ConditionFamily("order/")
QUEUES = "queues"


def attempt_name(seq: int, number: int, log_id: str | None) -> str:
    """Name an attempt of the job that was submitted at `seq`, for use in that log."""
    if log_id is None:
        return f"{seq}-{number}"
    return f"{seq}-{100_000 + zlib.crc32(log_id.encode()) % 900_000}{number:04}"


def attempt_number(attempt: str) -> int:
    digits = attempt.partition("-")[2]
    return int(digits[6:] if len(digits) >= 10 else digits)


def is_attempt_of(seq: int, attempt: str) -> bool:
    """Whether the attempt is of the job submitted at `seq`, and not an earlier one of its name."""
    prefix, _, digits = attempt.partition("-")
    return prefix == str(seq) and digits.isdecimal()
