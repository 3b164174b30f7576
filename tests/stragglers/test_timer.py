"""What counts as work and as a step, on the host's clock and on a chip's."""

import sys
from types import SimpleNamespace

import pytest

from ftbus.workload.steps import StepCounter
from ftbus.workload.stragglers import timer as module
from ftbus.workload.stragglers.timer import StepTimer


@pytest.fixture
def host(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(module, "perf_counter", lambda: clock.now)
    return clock


def collective(timer, clock, work_s, wait_s):
    clock.now += work_s
    with timer:
        clock.now += wait_s


def samples(timer):
    """Those since the timing last began anew."""
    found = list(timer.samples)
    return found[max(at for at, each in enumerate(found) if isinstance(each, int)) + 1 :]


def test_without_progress_each_collective_ends_a_step_and_blocks_may_nest(host):
    timer = StepTimer(StepCounter())
    collective(timer, host, 100, 1)  # the set-up
    host.now += 3
    with timer:
        collective(timer, host, 1, 1)
    assert samples(timer) == [(1, 3, 2)]


def test_with_progress_a_steps_collectives_are_added_up(host):
    timer = StepTimer(steps := StepCounter())
    for _ in range(4):
        collective(timer, host, 1, 10)
        collective(timer, host, 2, 20)
        steps.progress()
    assert samples(timer) == [(1, 3, 30), (2, 3, 30)]


def test_an_error_passes_through(host):
    with pytest.raises(ZeroDivisionError), StepTimer(StepCounter()):
        _ = 1 / 0


class Chip:
    """Stands for `torch_npu.npu`. Its stream has reached `done`, and its queue ends at `now`."""

    def __init__(self):
        self.now, self.done, self.stopped = 0, 0, False
        self.is_initialized, self.is_current_stream_capturing = lambda: True, lambda: False

    def Event(self, enable_timing):
        chip, at = self, self.now

        def record():
            if chip.stopped:
                raise RuntimeError("FORCE STOP")

        def elapsed_time(later):
            assert enable_timing and later.query(), "this would wait for the chip"
            return (later.at - at) * 1000

        return SimpleNamespace(
            at=at, record=record, query=lambda: at <= chip.done, elapsed_time=elapsed_time
        )


def test_on_a_chip_the_times_are_the_chips_and_nothing_waits_for_it(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=(chip := Chip())))
    timer = StepTimer(StepCounter())
    for _ in range(4):
        host.now += 0.5  # the host only launches
        collective(timer, chip, 5, 2)
    assert samples(timer) == []
    chip.done, host.now = 21, host.now + 0.5
    collective(timer, chip, 5, 2)
    assert samples(timer) == [(1, 5, 2), (2, 5, 2)]
    chip.stopped = True
    collective(timer, chip, 5, 2)
    assert len(samples(timer)) == 2
