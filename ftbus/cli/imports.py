"""Keeps the garbage collector out of a command's start-up."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Hide from the collector all that is imported in the block, which is never garbage.

    Letting it scan those objects, now and at exit, costs a sixth of the start-up time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
