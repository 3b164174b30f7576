import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import ftbus
from tests.support.waiting import PATIENCE_S


@pytest.fixture
def blocking(cluster):
    cluster.broker()
    with ftbus.connect_blocking(cluster.url, timeout=PATIENCE_S) as bus:
        yield bus


def everything(bus):
    with bus.subscribe(start="first", follow=False) as events:
        return list(events)


def test_threads_share_a_blocking_bus(blocking):
    def work(thread):
        return [
            blocking.publish("a.b.c", "X", job=str(thread), payload={"n": n}) for n in range(25)
        ]

    with blocking.subscribe(durable="d") as events, blocking.watch() as watch:
        assert events.get(timeout=0.01) is None
        with ThreadPoolExecutor(8) as pool:
            sent = sorted(
                (event for each in pool.map(work, range(8)) for event in each),
                key=lambda event: event.seq,
            )
        for event in sent:
            assert next(events) == event
            events.ack(event)
        opened = blocking.publish("a.b.c", "X", condition="c")
        assert (watch.get(PATIENCE_S).event, watch.open) == (opened, {opened.key: opened})
    with blocking.subscribe(durable="d") as events:
        assert next(events) == opened


def test_errors_reach_the_caller(blocking, cluster):
    with pytest.raises(ftbus.InvalidInput, match="space"):
        blocking.publish("nonsense", "X")
    with pytest.raises(ftbus.Unreachable):
        ftbus.connect_blocking(f"ipc://{cluster.folder}/none", timeout=0.05)


def test_closing_releases_a_thread_that_is_reading(blocking):
    with blocking.subscribe() as events, ThreadPoolExecutor() as pool:
        reading = pool.submit(next, events)
        blocking.close()
        with pytest.raises(ftbus.BusError, match="closed"):
            reading.result(PATIENCE_S)


def run_script(cluster, script):
    process = cluster.spawn(sys.executable, "-c", textwrap.dedent(script))
    assert process.popen.wait(PATIENCE_S) == 0, process.output
    return process.output


def test_a_forked_child_gets_its_own_connection_and_leaves_its_parents_alone(blocking, cluster):
    output = run_script(
        cluster,
        """
        import ftbus, gc, os, sys
        bus = ftbus.connect_blocking(timeout=60)
        with bus.subscribe() as events:
            bus.publish("a.b.c", "BEFORE")
            if os.fork() == 0:
                bus.publish("a.b.c", "CHILD")
                try:
                    next(events)
                except ftbus.BusError as error:
                    print(error)
                gc.collect()
                sys.exit()
            os.wait()
            bus.publish("a.b.c", "AFTER")
            print(*(next(events).name for _ in range(3)))
        """,
    )
    assert output.splitlines() == [
        "this was opened before a fork; open it again in the child",
        "BEFORE CHILD AFTER",
    ]
    assert len({event.id for event in everything(blocking)}) == 3


def test_fire_and_forget_is_flushed_at_exit(blocking, cluster):
    run_script(
        cluster, "import ftbus; ftbus.connect_blocking(timeout=60).publish_nowait('a.b.c', 'BYE')"
    )
    assert [event.name for event in everything(blocking)] == ["BYE"]


def test_fire_and_forget_works_in_a_signal_handler_and_in_a_worker(blocking, cluster):
    run_script(
        cluster,
        """
        import ftbus, multiprocessing, signal
        bus, handled = ftbus.connect_blocking(timeout=60), []
        worker = multiprocessing.get_context("fork").Process(
            target=bus.publish_nowait, args=("a.b.c", "WORKER"))
        worker.start()
        worker.join()
        signal.signal(signal.SIGALRM, lambda *_: handled.append(bus.publish_nowait("a.b.c", "X")))
        for _ in range(300):
            signal.setitimer(signal.ITIMER_REAL, 0.00005)
            for _ in range(5):
                bus.publish_nowait("a.b.c", "X")
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert handled and all(handled)
        """,
    )
    assert everything(blocking)[0].name == "WORKER"


def test_fire_and_forget_needs_no_bus_yet(cluster):
    with ftbus.connect_blocking(cluster.url, timeout=0) as bus:
        assert bus.publish_nowait("a.b.c", "EARLY")
        cluster.broker()
        with bus.subscribe(start="first") as events:
            assert next(events).name == "EARLY"
