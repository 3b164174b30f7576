"""The child process that searches for a site's patterns. It imports nothing of ftbus.

Each line of input is JSON: the patterns, and the lines to search. Each line of output has the
matches, as a line's index, a pattern's index and its groups, and then the patterns that were slow.
"""

import json
import re
import signal
import sys
from typing import Any

# Processor time for one pattern and a few hundred lines. A busy host does not use it up.
_ALLOWED_S = 1.0


def _give_up(*_: object) -> None:
    raise TimeoutError


def _search(patterns: list[str], lines: list[str]) -> tuple[list[Any], list[int]]:
    found: dict[int, Any] = {}
    slow = []
    for index, pattern in enumerate(patterns):
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _ALLOWED_S)
            search = re.compile(pattern).search
            for number, line in enumerate(lines):
                if number not in found and (match := search(line)):
                    found[number] = number, index, match.groupdict()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except TimeoutError:
            slow.append(index)
    return list(found.values()), slow


if __name__ == "__main__":
    signal.signal(signal.SIGVTALRM, _give_up)
    for question in sys.stdin:
        print(json.dumps(_search(*json.loads(question))), flush=True)
