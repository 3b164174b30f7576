"""The seeds of the simulations. `FTBUS_TEST_SEEDS=500` gives each one the seeds 0 to 499."""

import os


def seeds(usual):
    count = os.environ.get("FTBUS_TEST_SEEDS")
    return range(int(count)) if count else usual
