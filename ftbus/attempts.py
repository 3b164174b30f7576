"""Reads the names of job attempts."""


def managers_attempt(attempt: str) -> str:
    """Return the cluster manager's part of an attempt's name.

    Under a launcher that restarts its own ranks, the name is the manager's, a dot, and the
    launcher's count.
    """
    return attempt.partition(".")[0]
