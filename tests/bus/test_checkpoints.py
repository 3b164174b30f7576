"""When a store begins its write-ahead log anew, which costs the next commit a second sync."""

import shutil
from contextlib import closing

import pytest

from ftbus.broker.backups import back_up
from ftbus.broker.store import Store


@pytest.mark.parametrize(
    ("seconds", "commits_a_second", "is_full", "expected"),
    [(50, 1, False, 0), (70, 1, False, 1), (2, 500, False, 2), (3, 1, True, 3)],
)
def test_only_a_busy_or_full_store_does_so_each_second(
    tmp_path, seconds, commits_a_second, is_full, expected
):
    def restarts():
        with (tmp_path / "store.db-wal").open("rb") as log:
            return int.from_bytes(log.read(16)[12:])  # SQLite's checkpoint sequence number

    with closing(Store(tmp_path / "store.db")) as store:
        store._database.execute("PRAGMA synchronous=OFF")
        state = store.load()

        def commit():
            state.header.clock += 1
            store.commit(state, [])

        store.maintain(0, is_full=False)
        commit()
        before = restarts()
        for second in range(1, seconds + 1):
            for _ in range(commits_a_second):
                commit()
            store.maintain(second, is_full=is_full)
        commit()
        assert restarts() - before == expected


def test_a_backup_has_the_commits_that_are_only_in_the_write_ahead_log(tmp_path):
    (live := tmp_path / "live").mkdir()
    with closing(Store(live / "store.db")) as store:
        store.maintain(0, is_full=False)
        state = store.load()
        state.header.clock = 7
        store.commit(state, [])
        store.maintain(1, is_full=False)
        crashed = shutil.copytree(live, tmp_path / "crashed")
        alone = shutil.copy(live / "store.db", tmp_path / "alone.db")
        sources = live / "store.db", crashed / "store.db", alone
        clocks = [back_up(each, tmp_path / f"{at}.db").clock for at, each in enumerate(sources)]
    assert clocks == [7, 7, 0]
