import time

import pytest


@pytest.fixture
def zone(monkeypatch):
    """Sets this process's time zone, by a POSIX rule, which needs no database of zones."""

    def set_zone(rule):
        monkeypatch.setenv("TZ", rule)
        time.tzset()

    yield set_zone
    monkeypatch.undo()
    time.tzset()
