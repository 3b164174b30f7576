"""A source's thread, apart from the agent that it reports to."""

import threading

from ftbus_agents.host.file import SourcePlan
from ftbus_agents.host.thread import SourceThread
from tests.host.toy import ToySettings, toy_source


def test_a_source_that_wakes_before_stop_has_returned_is_closed_and_not_read_again(tmp_path):
    toy, delivered, closed = toy_source(), threading.Event(), threading.Event()
    toy.close = lambda self: closed.set()

    class Preempted(SourceThread):
        def _wake_up(self):
            super()._wake_up()
            self.join(0.1)  # the woken thread runs first, as it may on a busy host

    plan = SourcePlan("toy", toy, ToySettings(every="1h"), tmp_path, required=True)
    thread = Preempted(plan, None, None, False, lambda *_: delivered.set())
    thread.start()
    assert delivered.wait(10)
    thread.stop()
    assert closed.wait(10)
    assert toy.reads == 1
