"""A rank's own timing of its steps, on a virtual clock."""

import asyncio
import contextlib
from types import SimpleNamespace

from ftbus.workload import hangs
from ftbus.workload.identity import Identity


async def test_time_for_which_a_job_is_suspended_is_no_part_of_its_step(monkeypatch):
    now, ended_at = 0.0, []

    async def sleep(seconds):
        nonlocal now
        if ended_at or now > 1000:
            raise asyncio.CancelledError
        now += seconds + 250 * (now == 100)

    monkeypatch.setattr(hangs, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(hangs, "asyncio", SimpleNamespace(sleep=sleep, Event=asyncio.Event))
    session = SimpleNamespace(identity=Identity("train"), listeners=[], connected=False)
    stuck = SimpleNamespace(step_mark=lambda: 1)
    watch = hangs.HangDetector(session, None, stuck)
    with contextlib.suppress(asyncio.CancelledError):
        await watch.run(timeout_s=300, end=lambda _: ended_at.append(now))
    assert 550 < ended_at[0] < 555
