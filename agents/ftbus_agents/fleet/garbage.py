"""Keeps Python's garbage collector from stopping a process that holds a large fleet.

A full collection visits every object, and no thread runs meanwhile: half a second, in a storm on
65,536 nodes. Those objects form no cycles, so they are freed without it. Once a full collection has
taken long, its survivors are therefore frozen, and the next visits only what has come since.
"""

import contextlib
import gc
import time
from collections.abc import Iterator

_LONG_S = 0.03
_began = 0.0


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """Collect nothing while a command reads the fleet once, and makes no garbage to speak of."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_collections_short() -> None:
    if _after_long_collection not in gc.callbacks:
        gc.callbacks.append(_after_long_collection)


def collect_frozen() -> None:
    """Free the frozen objects that are garbage by now, at the price of one long collection.

    A controller's decisions do have cycles, and each lost lease would leave a set of them behind.
    """
    if gc.get_freeze_count():
        gc.unfreeze()
        gc.collect()


def _after_long_collection(phase: str, info: dict[str, int]) -> None:
    global _began
    if info["generation"] < 2:
        return
    if phase == "start":
        _began = time.thread_time()
    elif time.thread_time() - _began > _LONG_S:
        gc.freeze()
