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
| `queues`                | QUEUES_CONFIGURED                                  | the scheduler   |

Each step of a job replaces one condition, so no crash can leave half of it done. An attempt is
named `SEQ-N`: the place of the submission in the log, which no later job shares, and a count.
"""

from ftbus import Event
from ftbus_agents.fleet.names import ConditionFamily

JOB = ConditionFamily("job/")
ATTEMPT = ConditionFamily("attempt/")
STOP = ConditionFamily("stop/")
HEARTBEAT = ConditionFamily("heartbeat/")
REQUEST = ConditionFamily("request/")
GRANT = ConditionFamily("grant/")
ORDER = ConditionFamily("order/")
QUEUES = "queues"


def attempt_name(submitted: Event, number: int) -> str:
    return f"{submitted.seq}-{number}"


def attempt_number(attempt: str) -> int:
    return int(attempt.partition("-")[2])


def is_attempt_of(submitted: Event, attempt: str) -> bool:
    """Whether the attempt is this submission's, and not an earlier job's of the same name."""
    seq, _, number = attempt.partition("-")
    return seq == str(submitted.seq) and number.isdecimal()
