"""Tries a call with each argument wrong in many ways."""

import asyncio
import math
import re
from datetime import timedelta

import ftbus
from tests.support.waiting import PATIENCE_S

WRONG = [
    *(None, 7, -1, 1.5, math.nan, 10**400, 1j),
    *("a\0b", "\udcff", b"\xff", [object()], [[]], {1: 2}, timedelta(seconds=5), object()),
]


async def check_refusals(call, sound, allowed, other_names=None):
    """Check that each wrong value is refused by InvalidInput, with the argument's name.

    `sound` holds the arguments of a good call. `allowed` has each argument to try, with those of
    WRONG that are right for it. `other_names` matches what else a message may call an argument.
    """
    failures = []
    for name, right in allowed.items():
        for value in (each for each in WRONG if each not in right):
            try:
                async with asyncio.timeout(PATIENCE_S):
                    await call(**(sound | {name: value}))
                outcome = "accepted"
            except Exception as error:
                named = re.search(f"{name}|{other_names or name}", str(error), re.IGNORECASE)
                if isinstance(error, ftbus.InvalidInput) and named:
                    continue
                outcome = repr(error)
            failures.append(f"{name}={value!r:.40}: {outcome:.200}")
    assert not failures, "\n".join(failures)
