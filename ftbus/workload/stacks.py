"""Reads where a guarded program stands, for its answer to a roll call.

No source file is opened, since a file system that has stopped is a common cause of hangs.
"""

import dis
import itertools
import re
import sys
import threading
import traceback
from pathlib import PurePath
from types import FrameType

from ftbus.events.catalog.ranks import FRAME_CHARS, STACK_FRAMES

# Compiled calls in which a healthy rank waits for its peers. On a chip, a collective returns at
# once, and the wait comes where the program next needs a result.
_WAITS = re.compile(
    r"(?i)_?(all_?reduce|all_?gather|reduce_scatter|all_?to_?all|broadcast)\w*"
    r"|barrier|bcast|synchronize|run_backward|item"
)
_COLLECTIVES = ("distributed_c10d.py", "recovery/devices/waits.py")


def main_thread_stack() -> tuple[tuple[str, ...], bool]:
    """Return the main thread's top frames, innermost first, and whether it waits for its peers."""
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    if top is None:
        return (), False
    frames = itertools.islice(traceback.walk_stack(top), STACK_FRAMES)
    waiting = top.f_code.co_filename.endswith(_COLLECTIVES) or _WAITS.fullmatch(_callee(top))
    return tuple(itertools.starmap(_describe, frames)), bool(waiting)


def _describe(frame: FrameType, line: int) -> str:
    # The start of a path may differ from node to node.
    file = "/".join(PurePath(frame.f_code.co_filename).parts[-2:]).lstrip("/")
    text = f"{frame.f_code.co_name} ({file}:{line})"
    return text[:FRAME_CHARS].encode(errors="replace").decode()


def _callee(frame: FrameType) -> str:
    """Return the name of the compiled function that a frame is calling, which has no frame itself.

    It is the last name loaded by an expression that begins where the call does.
    """
    last, names = frame.f_lasti, {}
    start = None
    for each in dis.get_instructions(frame.f_code):
        if each.offset > last:
            break
        start = each.positions and (each.positions.lineno, each.positions.col_offset)
        if each.opname.startswith("LOAD_") and isinstance(each.argval, str):
            names[start] = each.argval
    return names.get(start, "")
